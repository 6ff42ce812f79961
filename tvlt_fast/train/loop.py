"""The one training loop. It knows no model and no task."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import files
from ..batch import Batch
from ..data.loader import load_batches
from ..data.manifest import Manifest
from ..data.sampling import share_out
from ..data.shards import check_serves
from ..data.source import open_source, split_for_training
from ..errors import DataError, RunError
from ..ranks import Ranks, joined
from . import checkpoints, run_folder
from .evaluate import score
from .logs import SKIPPED_FILE, Logs, read_rows
from .meter import Meter
from .micro_batch import training_micro_batch
from .recipes import Recipe
from .rows import check_labels
from .step import Stepper

TOLERATED_FILES = 20  # so many may be unreadable however few there are
TELLING_READS = 1000  # a share of fewer could be bad luck

logger = logging.getLogger("tvlt_fast")
Report = Callable[[dict[str, Any]], None]


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: int  # the last one that is saved
    stopped_by: signal.Signals | None = None


def train(
    recipe: Recipe, data: str | os.PathLike, run: str | os.PathLike, report: Report = lambda row: None
) -> Outcome:
    """What `tvlt-fast train` does: start a run, or carry on with it. The leader calls `report` after each step."""
    run, settings = Path(run), recipe.training
    with joined(settings.device) as ranks, contextlib.ExitStack() as held:
        if settings.batch < ranks.count:
            raise RunError(f"batch is {settings.batch}, which leaves some of the {ranks.count} ranks without a clip")
        manifest = open_source(data)
        check_serves(manifest, recipe.clips)

        def claim() -> tuple[Path | None, bool]:
            with run_folder.writing_to(run):
                held.enter_context(files.exclusively(run, "training"))
                return run_folder.claim(run, recipe, manifest.fingerprint()), run_folder.is_finished(run)

        checkpoint, finished = ranks.by_leader(claim)
        if finished:
            logger.warning("%s has already finished its %d steps, and is left as it is", run, settings.steps)
            return Outcome(settings.steps)
        loop = _Loop(recipe, run, ranks, checkpoint, manifest, report)
        held.callback(loop.close)
        return loop.run_steps(held.enter_context(_stop_requests()))


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[signal.Signals]]:
    """SIGTERM and Ctrl-C are noted, for the loop to act on between micro-batches."""
    requests: list[signal.Signals] = []
    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {each: signal.signal(each, lambda number, _: requests.append(signal.Signals(number))) for each in wanted}
    try:
        yield requests
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


class _Loop:
    def __init__(
        self, recipe: Recipe, run: Path, ranks: Ranks, checkpoint: Path | None, manifest: Manifest, report: Report
    ) -> None:
        self.recipe, self.settings, self.run, self.ranks = recipe, recipe.training, run, ranks
        self.report, self.checkpoint = report, checkpoint
        training, validation = split_for_training(manifest, self.settings.validation_share, self.settings.seed)
        self.training_rows = len(training)
        labelled = training if manifest.has("split") else manifest  # a random hold-out could take a whole class
        logger.info("%d rows to train on and %d held out, on %s", len(training), len(validation), ranks.device)
        torch.manual_seed(self.settings.seed)  # every rank builds the same weights
        self.task = recipe.load_task(checkpoint) if checkpoint else recipe.build_task(labelled.all_cells())
        for rows in (training, validation):
            check_labels(self.task, rows, training=True)
        self.validation = validation.sample(self.settings.validation_rows)
        self.micro_batch = training_micro_batch(recipe, self.task, ranks)
        self.stepper = Stepper(self.task, self.settings, ranks)
        self.step = self.saved_step = 0
        if checkpoint:
            self.stepper.load_state(checkpoints.read_optimiser(checkpoint))
            self.step = self.saved_step = checkpoints.read_state(checkpoint)["step"]
            logger.info("Carrying on from step %d", self.step)
        self.logs: Logs | None = None
        self.unreadable: set[str] = ranks.by_leader(self._open_logs)
        self.newly_unreadable: dict[str, str] = {}
        self.reads = self.failed_reads = 0
        self.meter = Meter(self.stepper)
        spans = (span for step in range(self.step, self.settings.steps) for span in self._spans(step))
        workers, seed = ranks.loader_workers(self.settings.workers), self.settings.seed
        self.batches = load_batches(
            training,
            spans,
            recipe.clips,
            self.task.needs,
            seed=seed,
            training=True,
            workers=workers,
            device=ranks.device,
            decoder=self.settings.decoder,
        )

    def close(self) -> None:
        self.batches.close()
        if self.logs:
            self.logs.close()

    def run_steps(self, stop: list[signal.Signals]) -> Outcome:
        # A step's losses are divided by counts over all its clips, so all are decoded before it starts.
        # One more is fetched as each is used, which keeps the workers busy and holds one step's worth.
        ahead: collections.deque[Batch] = collections.deque()
        per_step, first = len(self._spans(0)), self.step + 1
        while self.step < self.settings.steps:
            while len(ahead) < per_step and not stop:
                self._fetch(ahead)
            if self.ranks.any(bool(stop)):  # before any rank enters a pass that needs the others
                return self._stop(stop)
            counts, is_whole = self.stepper.begin(ahead), True
            seeds = np.random.SeedSequence([self.settings.seed, self.step, self.ranks.rank])
            torch.manual_seed(seeds.generate_state(1)[0])  # so that dropout repeats itself in a resumed run
            for _ in range(per_step):
                batch = ahead.popleft()
                self.newly_unreadable |= {path: why for path, why in batch.skipped if path not in self.unreadable}
                self.reads += len(batch.clips) + len(batch.skipped)
                self.failed_reads += len(batch.skipped)
                self.stepper.accumulate(batch, counts)
                self._fetch(ahead)
                if stop and per_step > 1:
                    is_whole = False
                    break
            if self.ranks.any(not is_whole):  # the unfinished step is dropped, and redone on resuming
                return self._stop(stop)
            self.stepper.finish(self.step)
            self.step, self.meter.steps = self.step + 1, self.meter.steps + 1

            saves = self.step % self.settings.save_every == 0 or self.step == self.settings.steps
            row: dict[str, Any] = {"step": self.step}
            if saves or self.step % self.settings.log_every == 0 or self.step == first == 1:
                row |= self._log(counts, validate=saves)
                if saves:
                    self._save(row.get("validation_loss"))
                self.meter.restart()
            if self.ranks.leads:
                self.report(row)
        self._write(lambda _logs: run_folder.finish(self.run, self.checkpoint))  # type: ignore[arg-type]
        return Outcome(self.step)

    def _stop(self, stop: list[signal.Signals]) -> Outcome:
        self._save(None)
        return Outcome(self.step, stop[0] if stop else signal.SIGTERM)

    def _spans(self, step: int) -> list[range]:
        positions = range(step * self.settings.batch, (step + 1) * self.settings.batch)
        return share_out(positions, self.ranks.rank, self.ranks.count, self.micro_batch)

    def _fetch(self, ahead: collections.deque[Batch]) -> None:
        with self.meter.waiting_for_data():
            ahead.extend(itertools.islice(self.batches, 1))

    def _open_logs(self) -> set[str]:
        with run_folder.writing_to(self.run):
            self.logs = Logs(self.run, self.step)
        return {row["file"] for row in read_rows(self.run / SKIPPED_FILE)}

    def _write(self, write: Callable[[Any], object]) -> None:
        def guarded() -> None:
            with run_folder.writing_to(self.run):
                write(self.logs)

        self.ranks.by_leader(guarded)

    def _log(self, counts: torch.Tensor, validate: bool) -> dict[str, Any]:
        bad_steps, streak = map(int, self.stepper.bad_steps.tolist())
        row = {"step": self.step} | self.task.means_of(self.stepper.sums, counts) | self.meter.read()
        if self.step == 1 and (
            idle := [term for term, weight in self.task.weights.items() if weight and term not in row]
        ):
            logger.warning("No clip of the first step counts towards %s; see docs/training.md", " or ".join(idle))
        self._record_unreadable()
        row |= {"learning_rate": self.settings.rate_at(self.step - 1)}
        row |= {"skipped_files": len(self.unreadable), "skipped_steps": bad_steps}
        if validate and len(self.validation):
            scores = score(self.task, self.recipe, self.validation, self.ranks, self.task.validate)
            row |= {f"validation_{name}": value for name, value in scores.metrics.items()}
            row |= {"validation_skipped": len(scores.skipped)}
            self._write(lambda logs: logs.pictures(self.step, scores.pictures))
        self._write(lambda logs: logs.metrics(row))
        if streak >= min(self.settings.max_bad_steps, self.settings.steps):
            raise RunError(
                f"the loss or gradient was not finite in {streak} steps in a row, up to step {self.step}. None of them "
                "changed the weights. Start a new run with a lower --learning-rate, with --init set to this one"
            )
        self._check_unreadable()
        return row

    def _check_unreadable(self) -> None:
        failed, tried = self.ranks.sum_(torch.tensor([self.failed_reads, self.reads])).tolist()
        is_telling = len(self.unreadable) > TOLERATED_FILES and tried >= min(self.training_rows, TELLING_READS)
        if is_telling and failed > self.settings.max_unreadable * tried:
            self._save(None)
            raise DataError(
                f"{len(self.unreadable)} files are unreadable, and {failed / tried:.0%} of the reads have failed; "
                f"{self.run / SKIPPED_FILE} says why. Mend them, or raise --max-unreadable"
            )

    def _record_unreadable(self) -> None:
        reasons = {path: why for part in self.ranks.gather(self.newly_unreadable) for path, why in part.items()}
        for path, why in itertools.islice(reasons.items(), max(TOLERATED_FILES - len(self.unreadable), 0)):
            logger.warning("Skipping %s: %s", path, why)
        self.unreadable |= reasons.keys()
        self.newly_unreadable = {}
        self._write(lambda logs: logs.skipped(self.step, reasons))

    def _save(self, validation_loss: float | None) -> None:
        if self.step == self.saved_step:
            return

        def save(_logs: Logs) -> None:
            state = {"step": self.step, "validation_loss": validation_loss}
            self.checkpoint = checkpoints.save(
                self.run, self.task.model, self.recipe.fields(), self.stepper.state(), state
            )
            checkpoints.prune(self.run, self.settings.keep)

        self._write(save)
        self.saved_step = self.step
