"""All that a running loop writes to its folder. Every rank calls it; the main one writes, and all hear of an error."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from ..models.base import Model
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from . import best, checkpoints, run_folder
from .logs import Logs, unreadable_files
from .start import RunStarter, Start
from .tracking.tracker import leave_pictures

Result = TypeVar("Result")
Row = dict[str, Any]


class RunWriter:
    _logs: Logs  # the main rank's

    def __init__(self, starter: RunStarter, start: Start, recipe: Recipe, ranks: Ranks, step: int) -> None:
        self.run = starter.run
        self.saved_step = step
        self.validation_set = start.validation_set
        self._recipe = recipe
        self._ranks = ranks

        def open_folder() -> tuple[set[str], best.Standing]:
            starter.commit()
            self._logs = Logs(self.run, step)
            return unreadable_files(self.run), best.read_standing(self.run, self.validation_set)

        self.unreadable_files, self.standing = self._on_main(open_folder)

    @property
    def checkpoint(self) -> Path:
        """The latest one."""
        return checkpoints.folder_of(self.run, self.saved_step)

    def log(self, row: Row, skipped: dict[str, str]) -> None:
        def write() -> None:
            self._logs.skipped(row["step"], skipped)
            self._logs.metrics(row)

        self._on_main(write)

    def save(self, step: int, model: Model, trainer_state: dict[str, Tensor]) -> None:
        self._on_main(lambda: self.save_alone(step, model, trainer_state, {}))
        self.saved_step = step

    def save_alone(self, step: int, model: Model, trainer_state: dict[str, Tensor], skipped: dict[str, str]) -> None:
        """Write a checkpoint from the main rank, without the others, which may have left."""
        with run_folder.writing_to(self.run):
            with contextlib.suppress(OSError):  # the weights matter more
                self._logs.skipped(step, skipped)
                self._logs.flush()
            state = {"step": step, "validation_loss": None}
            checkpoints.save(self.run, model, self._recipe.fields(), trainer_state, state)
            self.saved_step = step
            ending = run_folder.read_ending(self.run)
            if ending and ending.step < step:  # the run has been extended, so its final weights are out of date
                run_folder.unpublish(self.run)
            best.prune(self.run, self._recipe.training.keep)

    def log_validation(self, row: Row, pictures: dict[str, Tensor], score: best.Score) -> None:
        """Record the validation of the latest checkpoint, which may thereby become the best."""

        def write() -> best.Standing:
            self._logs.metrics({"step": self.saved_step} | row)
            self._logs.pictures(self.saved_step, pictures)
            if self._recipe.training.tracker != "none":
                leave_pictures(self.run, self.saved_step, pictures)
            best.record_score(self.run, self.checkpoint, score)
            best.prune(self.run, self._recipe.training.keep)
            return best.read_standing(self.run, self.validation_set)

        self.standing = self._on_main(write)

    def publish(self, checkpoint: Path) -> None:
        """Finish the run, with this checkpoint's weights at its top."""
        settings = self._recipe.training
        ending = run_folder.Ending(settings.steps, self.saved_step, settings.patience)
        self._on_main(lambda: run_folder.publish(self.run, checkpoint, ending))

    def _on_main(self, write: Callable[[], Result]) -> Result:
        def guarded() -> Result:
            with run_folder.writing_to(self.run):
                return write()

        return self._ranks.on_main(guarded)
