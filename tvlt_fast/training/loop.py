"""The training loop: it calls `Trainer.train_step`, and logs, saves and validates around it.

It knows no model and no task. However it ends, the last whole step is saved first.
"""

import contextlib
import gc
import logging
import math
import signal
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import DataError, OutOfMemory, RunError
from ..inference.evaluate import Scores
from ..runs import checkpoints
from ..runs.logs import SKIPPED_FILE
from ..runs.writer import Row, RunWriter
from . import verdict
from .feed import Feed
from .meter import Meter
from .micro_batch import halved_micro_batch
from .step import Trainer
from .validation import Validator

FINAL_BAD_STEPS = 2  # a run that ends on so many non-finite steps has failed; one could be a bad clip

logger = logging.getLogger("tvlt_fast")
Report = Callable[[Row], None]


class Stopped(Exception):
    def __init__(self, step: int, received: signal.Signals) -> None:
        self.step = step
        self.signal = received


class Loop:
    def __init__(self, trainer: Trainer, feed: Feed, validator: Validator, writer: RunWriter) -> None:
        self.trainer = trainer
        self.feed = feed
        self.validator = validator
        self.writer = writer
        self.settings = trainer.settings
        self.task = trainer.task
        self.ranks = trainer.ranks
        self.signals = trainer.signals
        self.meter = Meter(trainer, feed)
        self.validator.fit_beside(feed.micro_batch)
        self.step = writer.saved_step
        self.scores: Scores | None = None  # of the latest validation; in the end, of the final weights

    def run(self, report: Report) -> None:
        """Train to the end of the run. Raises Stopped after a signal."""
        backwards = self.signals.checking_in_backward(self.trainer.parameters.values())
        with self.signals, backwards, contextlib.closing(self.feed):
            try:
                self._train(report)
                self._finish()
            except BaseException as error:
                self._save_after(error)
                if self.signals.received:  # any error is then its doing: it also ends workers and other ranks
                    raise Stopped(self.step, self.signals.received) from None
                raise

    def _train(self, report: Report) -> None:
        if self._validation_was_cut_short():
            self._validate()
            self.meter.restart()
        while self.step < self.settings.steps and not self._is_out_of_patience():
            counts = self._train_step()
            self.step += 1
            self.meter.steps += 1
            row: Row = {"step": self.step, "steps": self.settings.steps, "metric": self.task.evaluator.metric}
            if self._saves_now() or self.step % self.settings.log_every == 0 or self.step == 1:
                row |= self._log(counts)
                if self._saves_now():
                    self.writer.save(self.step, self.task.model, self.trainer.state())
                    row |= self._validate()
                self.meter.restart()
            if self.ranks.is_main:
                report(row)

    def _train_step(self) -> Tensor:
        """Take the step, in smaller micro-batches if it does not fit. Returns the counts that its sums are over."""
        while True:
            with self.signals.interruptible():
                batches, estimated_counts = self.feed.read_step(self.step)
            try:
                return self.trainer.train_step(self.step, batches, estimated_counts)
            except OutOfMemory:
                smaller = halved_micro_batch(self.feed.micro_batch, self.task, self.settings, self.ranks)
            gc.collect()  # the error's frames hold the activations
            torch.cuda.empty_cache()
            self.feed.restart(self.step, smaller)
            self.validator.fit_beside(smaller)

    def _saves_now(self) -> bool:
        return self.step % self.settings.save_every == 0 or self.step == self.settings.steps

    def _is_out_of_patience(self) -> bool:
        return 0 < self.settings.patience <= self.writer.standing.validations_since

    def _log(self, counts: Tensor) -> Row:
        row: Row = {"step": self.step} | self.task.means_of(self.trainer.sums, counts)
        idle = [term for term, weight in self.task.loss_weights.items() if weight and term not in row]
        if self.step == 1 and idle:
            logger.warning("No clip of the first step counts towards %s; see docs/training.md", " or ".join(idle))
        row |= self.meter.read()
        row["epoch"] = self.step * self.settings.batch / len(self.feed.rows)
        row["learning_rate"] = self.settings.get_lr(self.step - 1)
        row["grad_norm"] = self.trainer.grad_norm.item()
        if self.trainer.loss_scale:
            row["loss_scale"] = self.trainer.loss_scale.value.item()
        skipped = self.feed.unreadable.take_new(self.ranks)
        row["skipped_files"] = len(self.feed.unreadable.files)
        row["skipped_steps"] = int(self.trainer.bad_steps[0])
        self.writer.log(row, skipped)
        self._stop_if_diverged(self.settings.max_bad_steps)
        self._stop_if_unreadable()
        return row | {"chance": self.task.chance}

    def _validation_was_cut_short(self) -> bool:
        if self.step == 0 or not self._saves_now():
            return False
        return self.ranks.on_main(lambda: checkpoints.read_state(self.writer.checkpoint)["validation_loss"] is None)

    def _validate(self) -> Row:
        """Score the checkpoint that has just been saved."""
        if not self.validator.has_rows:
            return {}
        with self.signals.interruptible():
            self.scores = self.validator.score()
        row: Row = {f"validation_{name}": value for name, value in self.scores.metrics.items()}
        row["validation_skipped"] = len(self.scores.skipped)
        score = self.validator.comparable(self.scores, self.writer.validation_set)
        self.writer.log_validation(row, self.scores.pictures, score)
        if self.writer.standing.best and self.writer.standing.key != score.validation_key:
            logger.warning(
                "Step %d is not compared with the best so far: it was scored on other rows (%d could not be read), "
                "or in other micro-batches",
                self.step,
                len(self.scores.skipped),
            )
        return row | {"validation_chance": self.scores.chance}

    def _finish(self) -> None:
        """Publish the final weights, if they work. With `patience`, they are the best ones."""
        final = self.writer.checkpoint
        if self.settings.patience and self.writer.standing.best:
            final = self.writer.standing.best
            verdict.say_why_stopped(self.step, self.settings, final)
        else:
            self._stop_if_diverged(min(FINAL_BAD_STEPS, self.settings.steps))
        if final != self.writer.checkpoint:
            checkpoints.load_weights(self.task.model, final)
            self.scores = None
        with self.signals.interruptible():
            self.scores = self.scores or self.validator.score_final()
        if self.scores and not math.isfinite(self.scores.metrics.get("loss", 0)):
            raise self._divergence(f"the weights of step {self.step} give a loss that is not finite")
        self.writer.publish(final)
        if self.scores:
            verdict.announce(self.scores, self.task, self.settings)

    def _stop_if_diverged(self, limit: int) -> None:
        streak = int(self.trainer.bad_steps[1])
        if streak >= limit:
            raise self._divergence(f"the loss or gradient was not finite in {streak} steps in a row, up to {self.step}")

    def _divergence(self, symptom: str) -> RunError:
        advice = "Start a new run with a lower --learning-rate"
        if self.trainer.loss_scale:
            advice += " or --precision fp32"
        if self.writer.standing.best:  # which had a finite loss, as the latest weights may not
            advice += f"; it can start from --init {self.writer.standing.best}"
        return RunError(f"training has diverged: {symptom}. {advice}")

    def _stop_if_unreadable(self) -> None:
        unreadable = self.feed.unreadable
        if share := unreadable.excess(self.ranks, len(self.feed.rows), self.settings.max_unreadable):
            raise DataError(
                f"{len(unreadable.files)} files are unreadable, and {share:.0%} of the reads have failed; "
                f"{self.writer.run / SKIPPED_FILE} says why. Fix them, or raise --max-unreadable"
            )

    def _save_after(self, error: BaseException) -> None:
        """Save the last whole step. This needs no other rank, so one that is stopped or fails simply leaves."""
        if not self.ranks.is_main:
            if self.ranks.device.type == "cuda":  # the main rank's last update waits for this GPU's gradients
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize(self.ranks.device)
            return
        if self.step > self.writer.saved_step:
            try:
                if self.trainer.is_updating:
                    raise RunError("the error came in the middle of an update")
                self.writer.save_alone(self.step, self.task.model, self.trainer.state(), self.feed.unreadable.new)
            except Exception as failure:
                if self.signals.received:
                    raise
                if str(failure) != str(error):
                    logger.warning("Saving step %d failed: %s", self.step, failure)
        if self.writer.saved_step and not self.signals.received:
            logger.warning("The run is saved up to step %d", self.writer.saved_step)
