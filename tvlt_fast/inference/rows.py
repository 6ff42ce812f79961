"""Rows as a task sees them when it scores or predicts: each once, however many ranks share them."""

import collections
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..batch import Batch, ClipInfo, Needs
from ..data.loading.loader import load_batches
from ..data.loading.sampling import share_out
from ..data.loading.windows import Failure, WindowReader
from ..data.sources.fingerprint import distinct_cells
from ..data.sources.manifest import Manifest
from ..data.sources.tables import ROW
from ..errors import DataError
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..recipes.runtime import micro_batch_for
from ..tasks import Task

SEED = 0  # the same masks and negatives for every run, so that their scores compare
PAGE_ROWS = 4096  # whose values a score holds until all are known, to take them in the manifest's order
NOT_A_NUMBER = "the model's output for it is NaN or infinite; in half precision, try --precision fp32"

logger = logging.getLogger("tvlt_fast")

Progress = Callable[[int, int], None]  # is told how many windows are done, and how many are known to remain
Skip = tuple[str, str]  # a row or a window that could not be read: its file, and why


def check_labels(task: Task, rows: Manifest, training: bool) -> None:
    checked, same_rows = itertools.tee(distinct_cells(rows))
    for problem, cells in zip(task.check_rows(checked, training), same_rows, strict=False):  # a task may check none
        if problem:
            raise DataError(f"{rows.name}, row {cells[ROW]}: {problem}")


def halved(micro_batch: int) -> int:
    logger.warning("The GPU's memory ran out on %d clips at once; taking %d", micro_batch, micro_batch // 2)
    return micro_batch // 2


@dataclasses.dataclass(frozen=True)
class Reading:
    """How rows are read, where that departs from what the task was trained on."""

    each_window: bool = False  # `averaged` then gives every window by itself
    stride: float | None = None  # seconds between the starts of windows
    needs: Needs | None = None  # in place of the task's
    # For answers rather than a score: rows come as they are finished, an output of NaN is skipped, and a few files
    # are spread over all workers, which makes the last digits depend on their number.
    new_files: bool = False
    progress: Progress | None = None


AS_TRAINED = Reading()
FRAMES_ONLY = Needs(sound=False)


class Rows:
    """Implements tasks.task.Rows. Frames always come from PyAV, so a score does not depend on the decoder."""

    def __init__(
        self, task: Task, recipe: Recipe, manifest: Manifest, ranks: Ranks, reading: Reading = AS_TRAINED
    ) -> None:
        self.ranks = ranks
        self.micro_batch = micro_batch_for(recipe, task, ranks.device)
        self.failures: dict[int, list[Skip]] = {}  # of `averaged`, by row
        self._unread: list[Skip] = []  # of `clips`
        self.first_batch: Batch | None = None
        self._done = 0  # windows
        self._settings = recipe.clips
        self._manifest = manifest
        self._reading = reading
        self._needs = reading.needs or task.needs
        self._workers = ranks.loader_workers(recipe.training.workers)
        self._shares = share_out(range(len(manifest)), ranks.rank, ranks.world_size, self.micro_batch)

    def clips(self) -> Iterator[Batch]:
        batches = load_batches(
            self._manifest,
            self._shares,
            self._settings,
            self._needs,
            seed=SEED,
            training=False,
            workers=min(self._workers, len(self._shares)),
            device=self.ranks.device,
        )
        for batch in batches:
            self._unread += batch.skipped
            if batch.clips:
                batch = batch.to(self.ranks.device)
                self.first_batch = self.first_batch or batch
                yield batch

    @property
    def skipped(self) -> list[Skip]:
        return self._unread + [skip for row in sorted(self.failures) for skip in self.failures[row]]

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        """Give each row's mean of `function`, or each window's value. A clip's `window` is the span of its value."""
        own = range(self._shares[0].start, self._shares[-1].stop) if self._shares else range(0)
        for first in range(0, len(own), PAGE_ROWS):
            values = self._values(own[first : first + PAGE_ROWS], function)
            yield from values if self._reading.new_files else sorted(values, key=lambda pair: pair[0].row)

    def _values(self, rows: range, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        """Give each row's values as soon as all its windows have been read."""
        reading = self._reading
        reader = WindowReader(
            self._manifest,
            self._settings,
            self._needs,
            self.micro_batch,
            stride=reading.stride,
            spread=reading.new_files,
        )
        values: dict[int, list[tuple[ClipInfo, Tensor]]] = collections.defaultdict(list)
        failures: dict[int, list[Failure]] = collections.defaultdict(list)
        pin_memory = self.ranks.device.type == "cuda"
        with contextlib.closing(reader.batches(rows, self._workers, pin_memory=pin_memory)) as batches:
            for read in batches:
                for failure in read.failures:
                    failures[failure.row].append(failure)
                for clip, value in self._apply(function, read.batch):
                    if reading.new_files and not value.max().isfinite():  # only the largest, as -inf pads choices
                        path = self._manifest.segment(clip.row).video
                        failures[clip.row].append(Failure(clip.row, clip.window, path, NOT_A_NUMBER))
                    else:
                        values[clip.row].append((clip, value))
                for row in read.finished:
                    yield from self._of_row(row, values.pop(row, []), failures.pop(row, []))
                self._done += len(read.batch.clips) + len(read.failures)
                if reading.progress:
                    reading.progress(self._done, read.remaining + self._shares[-1].stop - rows.stop)

    def _apply(self, function: Callable[[Batch], Tensor], batch: Batch) -> Iterator[tuple[ClipInfo, Tensor]]:
        """If the GPU's memory runs out, halve the micro-batch for good, and take the batch in pieces."""
        places = range(len(batch.clips))
        while places:
            piece = batch.subset(places[: self.micro_batch])
            try:
                values = function(piece.to(self.ranks.device)).cpu().float()
            except torch.OutOfMemoryError:
                if len(piece.clips) == 1:
                    raise
                self.micro_batch = halved(len(piece.clips))
                continue
            yield from zip(piece.clips, values.reshape(len(values), -1), strict=True)
            places = places[len(values) :]

    def _of_row(
        self, row: int, values: list[tuple[ClipInfo, Tensor]], failures: list[Failure]
    ) -> list[tuple[ClipInfo, Tensor]]:
        values = sorted(values, key=lambda pair: pair[0].window)
        failures = sorted(dict.fromkeys(failures), key=lambda failure: failure.window or ())
        if self._reading.each_window:
            if failures:
                self.failures[row] = [(failure.path, self._when(failure) + failure.reason) for failure in failures]
            return values
        if failures:  # not scored on the rest, which may lack what its label is about
            self.failures[row] = [(failures[0].path, failures[0].reason)]
            return []
        return [mean_by_duration(values)]

    def _when(self, failure: Failure) -> str:
        if failure.window is None:
            return ""
        start, end = (self._manifest.source_time(failure.row, time) for time in failure.window)
        return f"from {start:.2f} to {end:.2f} s, "


def mean_by_duration(windows: list[tuple[ClipInfo, Tensor]]) -> tuple[ClipInfo, Tensor]:
    """Average a row's windows, which are in order of time, into one that spans them all."""
    if len(windows) == 1:
        return windows[0]
    clips, values = zip(*windows, strict=True)
    size = min(map(len, values))  # a batch pads its rows' choices to its own most
    seconds = [clip.window[1] - clip.window[0] for clip in clips]
    total = torch.zeros(size, dtype=torch.float64)
    for weight, value in zip(seconds, values, strict=True):
        total += weight * value[:size].double()
    span = clips[0].window[0], clips[-1].window[1]
    return dataclasses.replace(clips[0], window=span), (total / sum(seconds)).float()
