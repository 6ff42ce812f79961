"""The one training loop. It knows no model and no task.

However it ends, the leader first saves the last whole step. It needs no other rank for that, so a rank that is
stopped or fails simply leaves, and the others find out at their next exchange.
"""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..data.manifest import Manifest
from ..errors import DataError, RunError
from ..inference.evaluate import score
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..tasks import Task
from . import checkpoints, run_folder
from .feed import Feed
from .logs import SKIPPED_FILE, Logs
from .meter import Meter
from .run_folder import RunFolder, Start
from .step import Stepper
from .stopping import StopSignals
from .unreadable import Unreadable

logger = logging.getLogger("tvlt_fast")
Row = dict[str, Any]
Report = Callable[[Row], None]


class Stopped(Exception):
    def __init__(self, step: int, received: signal.Signals) -> None:
        self.step = step
        self.signal = received


class Loop:
    logs: Logs  # the leader's

    def __init__(
        self,
        recipe: Recipe,
        task: Task,
        ranks: Ranks,
        folder: RunFolder,
        start: Start,
        training: Manifest,
        validation: Manifest | None,
    ) -> None:
        self.recipe = recipe
        self.settings = recipe.training
        self.task = task
        self.ranks = ranks
        self.folder = folder
        self.training_rows = len(training)
        self.validation = validation
        self.validation_set = start.validation_set
        self.checkpoint = start.checkpoint
        self.stepper = Stepper(task, self.settings, ranks)
        self.step = 0
        self.owes_validation = False
        if start.checkpoint:
            state = checkpoints.read_state(start.checkpoint)
            self.stepper.load_state(checkpoints.read_optimiser(start.checkpoint))
            self.step = state["step"]
            self.owes_validation = self._saves_at(self.step) and state["validation_loss"] is None
            logger.info("Carrying on from step %d", self.step)
        self.saved_step = self.step
        decoder = ranks.on_main(lambda: folder.settle_decoder(training, ranks))
        self.feed = Feed(task, recipe, training, ranks, self.step, decoder)
        self.meter = Meter(self.stepper)
        self.signals = StopSignals()
        self.unreadable = Unreadable(self._by_leader(self._open_folder))
        if ranks.device.type == "cpu":  # a backward there can take minutes, and only Python code hears a signal
            for parameter in self.stepper.parameters.values():
                parameter.register_post_accumulate_grad_hook(lambda _: self.signals.check())

    def run(self, report: Report) -> None:
        """Raises Stopped after a signal."""
        with self.signals, contextlib.closing(self.feed):
            try:
                self._run_steps(report)
            except BaseException as error:
                self._save_after(error)
                if self.signals.received:  # any error is then its doing: it also ends workers and other ranks
                    raise Stopped(self.step, self.signals.received) from None
                raise

    def _run_steps(self, report: Report) -> None:
        if self.owes_validation:
            self._validate()
            self.meter.restart()
        while self.step < self.settings.steps:
            saves = self._saves_at(self.step + 1)
            logs = saves or (self.step + 1) % self.settings.log_every == 0 or self.step == 0
            counts = self._train_step(logs)
            row: Row = {"step": self.step}
            if logs:
                row |= self._log(counts)
                if saves:
                    self._by_leader(self._save)
                    row |= self._validate()
                self.meter.restart()
            if self.ranks.is_main:
                report(row)
        self._by_leader(lambda: self.folder.publish(self.checkpoint))  # type: ignore[arg-type]

    def _saves_at(self, step: int) -> bool:
        return step % self.settings.save_every == 0 or step == self.settings.steps

    def _train_step(self, logs: bool) -> Tensor:
        """Returns the counts that the step's sums are over, if it `logs`."""
        with self.signals.interruptible():
            with self.meter.waiting_for_data():
                own_counts, batches = self.feed.next_step()
            counts = self.stepper.begin(own_counts)
        seeds = np.random.SeedSequence([self.settings.seed, self.step, self.ranks.rank])
        torch.manual_seed(seeds.generate_state(1)[0])  # so that dropout repeats itself in a resumed run
        recounts = logs and self.feed.counts_from_headers
        decoded_counts = self.task.count_terms([])

        def noted_batches() -> Iterator[Batch]:
            for batch in self.meter.waiting_for(batches):
                self.signals.check()
                self.unreadable.note(batch)
                if recounts:
                    decoded_counts.add_(self.task.count_terms([batch]))
                yield batch

        with self._until_the_ranks_meet():
            self.stepper.accumulate(noted_batches(), counts)
        self.stepper.finish(self.step)
        self.step += 1
        self.meter.steps += 1
        return self.ranks.sum_(decoded_counts) if recounts else counts

    @contextlib.contextmanager
    def _until_the_ranks_meet(self) -> Iterator[None]:
        """A GPU waits for ever in an exchange that another rank has left, and then cannot be saved from.
        So the hosts first agree that none will leave. A contrastive task's exchanges begin in its passes.
        """
        if self.task.contrasts_clips and self.ranks.world_size > 1:
            self.ranks.barrier()
            yield
            return
        with self.signals.interruptible():
            yield
            self.ranks.barrier()  # the long wait, for the slowest rank
        self.ranks.barrier()

    def _log(self, counts: Tensor) -> Row:
        bad_steps, streak = map(int, self.stepper.bad_steps.tolist())
        row = {"step": self.step} | self.task.means_of(self.stepper.sums, counts) | self.meter.read()
        idle = [term for term, weight in self.task.loss_weights.items() if weight and term not in row]
        if self.step == 1 and idle:
            logger.warning("No clip of the first step counts towards %s; see docs/training.md", " or ".join(idle))
        reasons = self.unreadable.take_new(self.ranks)
        row |= {"learning_rate": self.settings.get_lr(self.step - 1)}
        row |= {"skipped_files": len(self.unreadable.files), "skipped_steps": bad_steps}

        def write() -> None:
            self.logs.skipped(self.step, reasons)
            self.logs.metrics(row)

        self._by_leader(write)
        if streak >= min(self.settings.max_bad_steps, self.settings.steps):
            raise RunError(
                f"the loss or gradient was not finite in {streak} steps in a row, up to step {self.step}. None of them "
                "changed the weights. Start a new run with a lower --learning-rate, with --init set to this one"
            )
        if share := self.unreadable.excess(self.ranks, self.training_rows, self.settings.max_unreadable):
            raise DataError(
                f"{len(self.unreadable.files)} files are unreadable, and {share:.0%} of the reads have failed; "
                f"{self.folder.run / SKIPPED_FILE} says why. Mend them, or raise --max-unreadable"
            )
        return row

    def _validate(self) -> Row:
        """Of the checkpoint that has just been saved. If this is cut short, the resumed run does it again."""
        if self.validation is None:
            return {}
        with self.signals.interruptible():
            scores = score(self.task, self.recipe, self.validation, self.ranks, self.task.validate)
        row: Row = {f"validation_{name}": value for name, value in scores.metrics.items()}
        row["validation_skipped"] = len(scores.skipped)

        def write() -> None:
            assert self.checkpoint is not None
            self.logs.metrics({"step": self.step} | row)
            self.logs.pictures(self.step, scores.pictures)
            outcome = {"validation_loss": row.get("validation_loss"), "validation_set": self.validation_set}
            checkpoints.write_state(self.checkpoint, checkpoints.read_state(self.checkpoint) | outcome)
            checkpoints.prune(self.folder.run, self.settings.keep)

        self._by_leader(write)
        return row

    def _open_folder(self) -> set[str]:
        self.folder.commit()
        self.logs = Logs(self.folder.run, self.step)
        return self.logs.unreadable

    def _save(self) -> None:
        state = {"step": self.step, "validation_loss": None}
        fields = self.recipe.fields()
        with contextlib.suppress(OSError):  # the weights matter more
            self.logs.flush()
        self.checkpoint = checkpoints.save(self.folder.run, self.task.model, fields, self.stepper.state(), state)
        self.saved_step = self.step
        self.folder.unpublish(self.step)
        checkpoints.prune(self.folder.run, self.settings.keep)

    def _save_after(self, error: BaseException) -> None:
        if not self.ranks.is_main:
            if self.ranks.device.type == "cuda":  # the leader's last update waits for this GPU's gradients
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize(self.ranks.device)
            return
        if self.step > self.saved_step:
            try:
                if self.stepper.is_updating:
                    raise RunError("the error came in the middle of an update")
                self.stepper.abandon()
                with run_folder.writing_to(self.folder.run):
                    self._save()
                    self.logs.skipped(self.step, self.unreadable.take_new(Ranks(self.ranks.device)))
            except Exception as failure:
                if self.signals.received:
                    raise
                if str(failure) != str(error):
                    logger.warning("Saving step %d failed: %s", self.step, failure)
        if self.saved_step and not self.signals.received:
            logger.warning("The run is saved up to step %d", self.saved_step)

    def _by_leader(self, write: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            with run_folder.writing_to(self.folder.run):
                return write()

        return self.ranks.on_main(guarded)
