"""The one training loop: what happens when. It knows no model and no task.

However it ends, the last whole step is saved first.
"""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..data.sources.manifest import Manifest
from ..errors import DataError, RunError
from ..inference.evaluate import score
from ..recipes.recipe import Recipe
from ..runs import checkpoints
from ..runs.logs import SKIPPED_FILE
from ..runs.run_folder import RunFolder, Start
from .feed import Feed
from .meter import Meter
from .process import seed_generators
from .recorder import Recorder, Row
from .step import Trainer
from .stopping import StopSignals

# A step whose headers foretold a count wrongly by more than this share, which is bf16's own rounding, is done again.
# With none, nearly every large step would be.
COUNT_TOLERANCE = 2**-8

logger = logging.getLogger("tvlt_fast")
Report = Callable[[Row], None]


class Stopped(Exception):
    def __init__(self, step: int, received: signal.Signals) -> None:
        self.step = step
        self.signal = received


class Loop:
    def __init__(
        self,
        recipe: Recipe,
        trainer: Trainer,
        folder: RunFolder,
        start: Start,
        training: Manifest,
        validation: Manifest | None,
    ) -> None:
        self.recipe = recipe
        self.settings = recipe.training
        self.trainer = trainer
        self.task = trainer.task
        self.ranks = trainer.ranks
        self.training_rows = len(training)
        self.validation = validation
        self.step = 0
        self.owes_validation = False
        if start.checkpoint:
            state = checkpoints.read_state(start.checkpoint)
            trainer.load_state(checkpoints.read_optimizer(start.checkpoint))
            self.step = state["step"]
            self.owes_validation = self._saves_at(self.step) and state["validation_loss"] is None
            logger.info("Carrying on from step %d", self.step)
        decoder = self.ranks.on_main(lambda: folder.settle_decoder(training, self.ranks))
        self.feed = Feed(self.task, recipe, training, self.ranks, self.step, decoder)
        self.meter = Meter(trainer)
        self.signals = StopSignals()
        self.recorder = Recorder(recipe, trainer, folder, start, self.step)

    def run(self, report: Report) -> None:
        """Raises Stopped after a signal."""
        backwards = self.signals.checking_in_backward(self.trainer.parameters.values())
        with self.signals, backwards, contextlib.closing(self.feed):
            try:
                self._run_steps(report)
            except BaseException as error:
                self.recorder.save_after(error, self.step, by_signal=bool(self.signals.received))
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
            counts = self._cached_gradients() if self.feed.caches_gradients else self._accumulated_gradients()
            self.trainer.finish(self.step)
            self.step += 1
            self.meter.steps += 1
            row: Row = {"step": self.step, "steps": self.settings.steps, "metric": self.task.evaluator.metric}
            if logs:
                row |= self._log(counts)
                if saves:
                    self.recorder.save(self.step)
                    row |= self._validate()
                self.meter.restart()
            if self.ranks.is_main:
                report(row)
        self.recorder.publish()

    def _saves_at(self, step: int) -> bool:
        return step % self.settings.save_every == 0 or step == self.settings.steps

    def _accumulated_gradients(self) -> Tensor:
        """Returns the counts that the step's sums are over."""
        with self.signals.interruptible(), self.meter.waiting_for_data():
            own_counts, batches = self.feed.next_step()
        if not self.feed.counts_from_headers:
            return self._accumulate(own_counts, self._noted(batches))
        decoded_counts = self.task.count_terms([])

        def counted() -> Iterator[Batch]:
            for batch in self._noted(batches):
                decoded_counts.add_(self.task.count_terms([batch]))
                yield batch

        foretold = self._accumulate(own_counts, counted())
        counts = self.ranks.sum_(decoded_counts.clone())
        if not torch.allclose(foretold, counts, rtol=COUNT_TOLERANCE, atol=0):
            self.trainer.abandon()
            with contextlib.closing(self.feed.read_again(self.step)) as again:
                self._accumulate(decoded_counts, self._waiting_for(again))
        return counts

    def _accumulate(self, own_counts: Tensor, batches: Iterator[Batch]) -> Tensor:
        """Returns all ranks' counts."""
        with self.signals.interruptible():
            counts = self.trainer.begin(own_counts)
        self._seed_step()
        with self._until_the_ranks_meet(exchanges=self.task.contrasts_clips):
            self.trainer.accumulate(batches, counts)
        return counts

    def _cached_gradients(self) -> Tensor:
        """Returns the counts that the step's sums are over."""
        with self.signals.interruptible():
            with self.meter.waiting_for_data():
                first, second = self.feed.next_step_twice()
            self._seed_step()
            cache = self.trainer.cache_features(self._noted(first))
            counts = self.trainer.begin(cache.counts)
        with self._until_the_ranks_meet(exchanges=True):
            self.trainer.contrast(cache, counts)
        with self._until_the_ranks_meet(exchanges=False):
            self.trainer.replay(cache, self._waiting_for(second), counts)
        return counts

    def _seed_step(self) -> None:
        """So that dropout repeats in a resumed run."""
        seeds = np.random.SeedSequence([self.settings.seed, self.step, self.ranks.rank])
        seed_generators(int(seeds.generate_state(1)[0]), self.ranks.device)

    def _waiting_for(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in self.meter.waiting_for(batches):
            self.signals.check()
            yield batch

    def _noted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """For a step's first read."""
        for batch in self._waiting_for(batches):
            self.recorder.unreadable.note(batch)
            yield batch

    @contextlib.contextmanager
    def _until_the_ranks_meet(self, exchanges: bool) -> Iterator[None]:
        """A GPU waits for ever in an exchange that another rank has left, and then cannot be saved from.
        So the hosts first agree that none will leave: before work that `exchanges`, and else after it.
        """
        if exchanges and self.ranks.world_size > 1:
            self.ranks.barrier()
            yield
            return
        with self.signals.interruptible():
            yield
            self.ranks.barrier()  # the long wait, for the slowest rank
        self.ranks.barrier()

    def _log(self, counts: Tensor) -> Row:
        bad_steps, streak = map(int, self.trainer.bad_steps.tolist())
        row: Row = {"step": self.step} | self.task.means_of(self.trainer.sums, counts)
        idle = [term for term, weight in self.task.loss_weights.items() if weight and term not in row]
        if self.step == 1 and idle:
            logger.warning("No clip of the first step counts towards %s; see docs/training.md", " or ".join(idle))
        row |= self.meter.read()
        row["epoch"] = self.step * self.settings.batch / self.training_rows
        row["learning_rate"] = self.settings.get_lr(self.step - 1)
        row["grad_norm"] = self.trainer.grad_norm.item()
        skipped = self.recorder.unreadable.take_new(self.ranks)
        row["skipped_files"] = len(self.recorder.unreadable.files)
        row["skipped_steps"] = bad_steps
        self.recorder.log(row, skipped)
        self._stop_if_failing(streak)
        return row

    def _stop_if_failing(self, streak: int) -> None:
        if streak >= min(self.settings.max_bad_steps, self.settings.steps):
            raise RunError(
                f"the loss or gradient was not finite in {streak} steps in a row, up to step {self.step}. None of them "
                "changed the weights. Start a new run with a lower --learning-rate, with --init set to this one"
            )
        unreadable = self.recorder.unreadable
        if share := unreadable.excess(self.ranks, self.training_rows, self.settings.max_unreadable):
            raise DataError(
                f"{len(unreadable.files)} files are unreadable, and {share:.0%} of the reads have failed; "
                f"{self.recorder.run / SKIPPED_FILE} says why. Mend them, or raise --max-unreadable"
            )

    def _validate(self) -> Row:
        """Of the checkpoint that has just been saved. If this is cut short, the resumed run does it again."""
        if self.validation is None:
            return {}
        with self.signals.interruptible():
            scores = score(self.task, self.recipe, self.validation, self.ranks, self.task.validate)
        row: Row = {f"validation_{name}": value for name, value in scores.metrics.items()}
        row["validation_skipped"] = len(scores.skipped)
        self.recorder.log_validation(self.step, row, scores.pictures)
        return row
