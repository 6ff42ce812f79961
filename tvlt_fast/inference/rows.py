"""Rows as a task sees them when it scores or predicts: each once, however many ranks share them."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

import pyarrow as pa
import torch
from torch import Tensor

from ..batch import Batch, ClipInfo, Needs
from ..data.loader import load_batches
from ..data.manifest import Manifest
from ..data.sampling import share_out
from ..data.survey import survey
from ..data.tables import ROW
from ..errors import DataError
from ..media.segment import consecutive_windows
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..recipes.runtime import micro_batch_for
from ..tasks import Task

SEED = 0  # the same masks and negatives for every run, so that their scores compare


def check_labels(task: Task, rows: Manifest, training: bool) -> None:
    for row, problem in enumerate(task.check_rows(rows.all_cells(), training)):
        if problem:
            raise DataError(f"{rows.name}, row {rows.cell(row, ROW)}: {problem}")


class Rows:
    """Implements tasks.task.Rows. Frames always come from PyAV, so a score does not depend on the decoder."""

    def __init__(self, task: Task, recipe: Recipe, manifest: Manifest, ranks: Ranks, frames_only: bool = False) -> None:
        self._recipe, self._manifest, self.ranks = recipe, manifest, ranks
        self._needs = Needs(sound=False) if frames_only else task.needs
        self.micro_batch = micro_batch_for(recipe, task, ranks.device)
        self._workers = ranks.loader_workers(recipe.training.workers)
        self._spans = share_out(range(len(manifest)), ranks.rank, ranks.world_size, self.micro_batch)
        self.skipped: list[tuple[str, str]] = []  # for each row that could not be read: its file, and why
        self.first_batch: Batch | None = None

    def clips(self) -> Iterator[Batch]:
        for batch in self._load(self._manifest, self._spans, shuffled=True):
            self.skipped += batch.skipped
            if batch.clips:
                batch = batch.to(self.ranks.device)
                self.first_batch = self.first_batch or batch
                yield batch

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        owners, spans = self._windows()
        table = self._manifest.table.take(pa.array(owners, pa.int64()))
        table = table.drop_columns([name for name in ("start", "end") if self._manifest.has(name)])
        table = table.append_column("start", pa.array([start for start, _ in spans], pa.float64()))
        table = table.append_column("end", pa.array([end or None for _, end in spans], pa.float64()))
        outcomes = self._each_window(dataclasses.replace(self._manifest, table=table), function)
        for row, group in itertools.groupby(zip(owners, spans, outcomes, strict=True), lambda each: each[0]):
            _, times, results = zip(*group, strict=True)
            clips, values = zip(*results, strict=True)
            if failures := [failure for failure, value in results if value is None]:
                self.skipped.append(failures[0])  # not scored on the rest, which may lack what its label is about
                continue
            seconds = torch.tensor([max(end - start, 1e-9) for start, end in times], dtype=torch.float64)
            size = min(each.numel() for each in values)  # a batch pads its rows' choices to its own most
            mean = (seconds[:, None] * torch.stack([each.flatten()[:size] for each in values])).sum(0) / seconds.sum()
            yield dataclasses.replace(clips[0], row=row), mean.float()

    def _windows(self) -> tuple[list[int], list[tuple[float, float]]]:
        """The row that each window is of, and its times."""
        first, owners, spans = self._spans[0].start if self._spans else 0, [], []
        own = dataclasses.replace(self._manifest, table=self._manifest.table.slice(first, sum(map(len, self._spans))))
        for found in sorted(survey(own, self._workers, decode=False), key=lambda each: each.row):
            if found.error:
                self.skipped.append((found.error.path, found.error.reason))
                continue
            windows = consecutive_windows(found.start, found.end, self._recipe.clips.window_seconds)
            owners += [first + found.row] * len(windows)
            spans += windows
        return owners, spans

    def _each_window(self, windows: Manifest, function: Callable[[Batch], Tensor]) -> Iterator[tuple]:
        """In order: a clip and its value, or what was skipped and None."""
        spans = share_out(range(len(windows)), 0, 1, self.micro_batch)
        for span, batch in zip(spans, self._load(windows, spans, shuffled=False), strict=True):
            values = function(batch.to(self.ranks.device)).to("cpu", torch.float64) if batch.clips else torch.empty(0)
            read = {clip.row: (clip, value) for clip, value in zip(batch.clips, values, strict=True)}
            failures = iter(batch.skipped)
            yield from (read.get(window) or (next(failures), None) for window in span)

    def _load(self, manifest: Manifest, spans: Iterable[range], shuffled: bool) -> Generator[Batch, None, None]:
        return load_batches(
            manifest,
            spans := list(spans),
            self._recipe.clips,
            self._needs,
            seed=SEED,
            training=False,
            shuffled=shuffled,
            workers=min(self._workers, len(spans)),
            device=self.ranks.device,
        )
