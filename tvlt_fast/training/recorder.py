"""All that a running loop writes to its folder. Every rank calls it; the main one writes, and all hear of an error."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import RunError
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..runs import checkpoints
from ..runs.logs import Logs
from ..runs.run_folder import RunFolder, Start, writing_to
from .step import Trainer
from .unreadable import Unreadable

logger = logging.getLogger("tvlt_fast")
Row = dict[str, Any]


class Recorder:
    _logs: Logs  # the main rank's

    def __init__(self, recipe: Recipe, trainer: Trainer, folder: RunFolder, start: Start, step: int) -> None:
        self._recipe = recipe
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._folder = folder
        self._validation_set = start.validation_set
        self._checkpoint = start.checkpoint
        self._saved_step = step
        self.run = folder.run

        def open_folder() -> set[str]:
            folder.commit()
            self._logs = Logs(self.run, step)
            return self._logs.unreadable

        self.unreadable = Unreadable(self._on_main(open_folder))

    def log(self, row: Row, skipped: dict[str, str]) -> None:
        def write() -> None:
            self._logs.skipped(row["step"], skipped)
            self._logs.metrics(row)

        self._on_main(write)

    def save(self, step: int) -> None:
        self._on_main(lambda: self._save(step))

    def log_validation(self, step: int, row: Row, pictures: dict[str, Tensor]) -> None:
        """Of the latest checkpoint, which may thereby become the best."""
        metric = self._trainer.task.evaluator.metric
        outcome = {"validation_loss": row.get("validation_loss"), "validation_set": self._validation_set}
        if metric != "loss" and f"validation_{metric}" in row:
            outcome["validation_metric"] = row[f"validation_{metric}"]

        def write() -> None:
            assert self._checkpoint is not None
            self._logs.metrics({"step": step} | row)
            self._logs.pictures(step, pictures)
            checkpoints.write_state(self._checkpoint, checkpoints.read_state(self._checkpoint) | outcome)
            checkpoints.prune(self.run, self._recipe.training.keep)

        self._on_main(write)

    def publish(self) -> None:
        self._on_main(lambda: self._folder.publish(self._checkpoint))  # type: ignore[arg-type]

    def save_after(self, error: BaseException, step: int, by_signal: bool) -> None:
        """This needs no other rank, so one that is stopped or fails simply leaves."""
        device = self._ranks.device
        if not self._ranks.is_main:
            if device.type == "cuda":  # the main rank's last update waits for this GPU's gradients
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize(device)
            return
        if step > self._saved_step:
            try:
                if self._trainer.is_updating:
                    raise RunError("the error came in the middle of an update")
                self._trainer.abandon()
                with writing_to(self.run):
                    self._save(step)
                    self._logs.skipped(step, self.unreadable.take_new(Ranks(device)))
            except Exception as failure:
                if by_signal:
                    raise
                if str(failure) != str(error):
                    logger.warning("Saving step %d failed: %s", step, failure)
        if self._saved_step and not by_signal:
            logger.warning("The run is saved up to step %d", self._saved_step)

    def _save(self, step: int) -> None:
        with contextlib.suppress(OSError):  # the weights matter more
            self._logs.flush()
        model = self._trainer.task.model
        state = {"step": step, "validation_loss": None}
        self._checkpoint = checkpoints.save(self.run, model, self._recipe.fields(), self._trainer.state(), state)
        self._saved_step = step
        self._folder.unpublish(step)
        checkpoints.prune(self.run, self._recipe.training.keep)

    def _on_main(self, write: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            with writing_to(self.run):
                return write()

        return self._ranks.on_main(guarded)
