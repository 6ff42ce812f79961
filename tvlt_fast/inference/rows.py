"""Rows as a task sees them when it scores or predicts: each once, however many ranks share them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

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
PAGE_ROWS = 16_384  # whose means are held until all are known, to be given in the manifest's order

Progress = Callable[[int, int], None]  # is told how many windows are done, and how many are known to remain


def check_labels(task: Task, rows: Manifest, training: bool) -> None:
    checked, same_rows = itertools.tee(distinct_cells(rows))
    for problem, cells in zip(task.check_rows(checked, training), same_rows, strict=False):  # a task may check none
        if problem:
            raise DataError(f"{rows.name}, row {cells[ROW]}: {problem}")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How rows are read, where that departs from what the task was trained on."""

    each_window: bool = False  # `averaged` then gives every window by itself
    stride: float | None = None  # seconds between the starts of windows
    needs: Needs | None = None  # in place of the task's
    spread: bool = False  # a few files over all workers. Scores do without, so as not to depend on their number.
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
        self.skipped: list[tuple[str, str]] = []  # for each row or window that could not be read: its file, and why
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
            self.skipped += batch.skipped
            if batch.clips:
                batch = batch.to(self.ranks.device)
                self.first_batch = self.first_batch or batch
                yield batch

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        """Each clip's `window` is the span that its value is of."""
        own = range(self._shares[0].start, self._shares[-1].stop) if self._shares else range(0)
        for first in range(0, len(own), PAGE_ROWS):
            page = own[first : first + PAGE_ROWS]
            yield from self._singly(page, function) if self._reading.each_window else self._means(page, function)

    def _singly(self, rows: range, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        failures: list[Failure] = []
        for clip, value in self._windows(rows, function, failures):
            yield clip, value.float()
        for failure in _in_order(failures):
            self.skipped.append((failure.path, self._when(failure) + failure.reason))

    def _when(self, failure: Failure) -> str:
        if failure.window is None:
            return ""
        start, end = (self._manifest.source_time(failure.row, time) for time in failure.window)
        return f"from {start:.2f} to {end:.2f} s, "

    def _means(self, rows: range, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        failures: list[Failure] = []
        means: dict[int, _Mean] = {}
        for clip, value in self._windows(rows, function, failures):
            mean = _Mean.of(clip, value)
            means[clip.row] = means[clip.row].plus(mean) if clip.row in means else mean
        first_failures = {failure.row: failure for failure in reversed(_in_order(failures))}
        for row in rows:
            if row in first_failures:  # not scored on the rest, which may lack what its label is about
                self.skipped.append((first_failures[row].path, first_failures[row].reason))
            else:
                yield means[row].clip, means[row].value.float()

    def _windows(
        self, rows: range, function: Callable[[Batch], Tensor], failures: list[Failure]
    ) -> Iterator[tuple[ClipInfo, Tensor]]:
        """Adds what cannot be read to `failures`."""
        reading = self._reading
        device = self.ranks.device
        reader = WindowReader(
            self._manifest, self._settings, self._needs, self.micro_batch, stride=reading.stride, spread=reading.spread
        )
        with contextlib.closing(reader.batches(rows, self._workers, pin_memory=device.type == "cuda")) as batches:
            for read in batches:
                failures += read.failures
                if read.batch.clips:
                    values = function(read.batch.to(device)).cpu()
                    yield from zip(read.batch.clips, values.reshape(len(values), -1), strict=True)
                self._done += len(read.batch.clips) + len(read.failures)
                if reading.progress:
                    reading.progress(self._done, read.remaining + self._shares[-1].stop - rows.stop)


def _in_order(failures: list[Failure]) -> list[Failure]:
    return sorted(dict.fromkeys(failures), key=lambda failure: (failure.row, failure.window or ()))


@dataclasses.dataclass(frozen=True)
class _Mean:
    """Over some of a row's windows, in any order, weighted by duration."""

    clip: ClipInfo  # with a window that spans them all
    seconds: float
    value: Tensor

    @classmethod
    def of(cls, clip: ClipInfo, value: Tensor) -> "_Mean":
        start, end = clip.window
        return cls(clip, end - start, value.double())

    def plus(self, other: "_Mean") -> "_Mean":
        seconds = self.seconds + other.seconds
        size = min(len(self.value), len(other.value))  # a batch pads its rows' choices to its own most
        value = (self.seconds * self.value[:size] + other.seconds * other.value[:size]) / seconds
        edges = *self.clip.window, *other.clip.window
        first = min(self.clip, other.clip, key=lambda clip: clip.window)
        return _Mean(dataclasses.replace(first, window=(min(edges), max(edges))), seconds, value)
