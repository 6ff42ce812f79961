"""Deals every window of every row out to the workers, in batches that run across files.

A first pass opens each row and reads it at once if its windows fit into the batch, so a short file is opened once.
Of the others it learns the length. A second pass cuts their windows into one consecutive part for each worker, which
keeps its file and its decoders open from batch to batch.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator
from typing import NamedTuple, Self

import numpy as np

from ...batch import Batch, ClipSettings, Needs
from ...errors import MediaError
from ...media.segment import OpenSegment, consecutive_windows
from ...media.sound import Span
from ..shards.shard_index import check_serves
from ..sources.manifest import Manifest
from .batching import stack_clips
from .row_decoder import Decoded, RowDecoder, open_row
from .workers import Workers, still_alive

MIN_SPREAD_BATCH = 2  # windows; fewer are not worth a process


class Failure(NamedTuple):
    row: int
    window: Span | None  # None if the row cannot be opened
    path: str
    reason: str


@dataclasses.dataclass(frozen=True)
class WindowBatch:
    batch: Batch  # each clip has its `row` and its `window`; there may be none
    failures: list[Failure]
    put_off: dict[int, Span]  # the rows that are left for the second pass, with the part of each that decodes
    remaining: int = 0  # the windows still to come, with one for each row that has yet to be opened
    finished: list[int] = dataclasses.field(default_factory=list)  # the rows that have no window still to come

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, batch=self.batch.pin_memory())


Outcomes = Generator[Decoded | Failure, None, None]  # one for each window


@dataclasses.dataclass(frozen=True)
class WindowReader:
    manifest: Manifest
    settings: ClipSettings
    needs: Needs
    batch_size: int
    stride: float | None = None  # seconds from one window's start to the next; by default a window's length
    spread: bool = False  # use smaller batches where full ones would leave workers idle, at the cost of other rounding

    def batches(self, rows: range, workers: int, pin_memory: bool = False) -> Generator[WindowBatch, None, None]:
        """Yield all windows, in no set order. Unless `spread`, which share a batch does not depend on `workers`."""
        check_serves(self.manifest, self.settings)
        unopened = len(rows)
        put_off: dict[int, Span] = {}
        left: collections.Counter[int] = collections.Counter()  # each row's windows, for the second pass
        size = self._size_for(len(rows), workers)
        jobs = [rows[at : at + size] for at in range(0, len(rows), size)]
        decoder = self._decoder(min(workers, len(jobs)))
        read = functools.partial(self._read_short_rows, size=size, decoder=decoder)
        windows = 0  # the sum of `left`
        with contextlib.closing(decoder.workers.map(read, jobs, pin_memory=pin_memory)) as first_pass:
            for job, batch in zip(jobs, first_pass, strict=True):
                put_off |= batch.put_off
                unopened -= len(job)
                for row, span in batch.put_off.items():
                    left[row] = len(self._windows(span))
                    windows += left[row]
                finished = [row for row in job if row not in batch.put_off]
                yield dataclasses.replace(batch, remaining=windows + unopened, finished=finished)
        if not windows:
            return
        with contextlib.closing(self._second_pass(put_off, windows, workers, pin_memory)) as second_pass:
            for batch in second_pass:
                read_rows = [clip.row for clip in batch.batch.clips] + [failure.row for failure in batch.failures]
                left.subtract(read_rows)
                windows -= len(read_rows)
                finished = sorted({row for row in read_rows if not left[row]})
                yield dataclasses.replace(batch, remaining=windows, finished=finished)

    def _size_for(self, count: int, workers: int) -> int:
        if not self.spread or workers < 2:
            return self.batch_size
        return min(max(math.ceil(count / workers), MIN_SPREAD_BATCH), self.batch_size)

    def _windows(self, span: Span) -> list[Span]:
        start, end = span
        return consecutive_windows(start, end, self.settings.window_seconds, self.stride)

    def _read_short_rows(self, rows: range, size: int, decoder: RowDecoder) -> WindowBatch:
        outcomes: list[Decoded | Failure] = []
        put_off: dict[int, Span] = {}
        for row in rows:
            try:
                with decoder.guarded(row), open_row(self.manifest, row) as segment:
                    span = segment.start, segment.end
                    windows = self._windows(span)
                    if len(outcomes) + len(windows) > size:
                        put_off[row] = span
                    else:
                        outcomes += list(_decode(decoder, row, segment, windows))
            except MediaError as error:
                outcomes.append(Failure(row, None, error.path, error.reason))
        return self._batch(outcomes, put_off)

    def _second_pass(
        self, spans: dict[int, Span], count: int, workers: int, pin_memory: bool
    ) -> Generator[WindowBatch, None, None]:
        """The `count` windows of these rows are numbered through. A job is what is left of a part, by those numbers."""
        size = self._size_for(count, workers)
        firsts = np.arange(0, count, size)
        decoder = self._decoder(min(workers, len(firsts)))
        parts = [
            [range(first, min(part[-1] + size, count)) for first in part]
            for part in np.array_split(firsts, max(decoder.workers.count, 1))
        ]
        # Jobs are dealt out in turn, so each worker stays in one part. One that does not must only open a file anew.
        jobs = [job for turn in itertools.zip_longest(*parts) for job in turn if job]
        paused: dict[range, Outcomes] = {}  # in each worker, by the job that goes on with it

        def read(job: range) -> WindowBatch:
            outcomes = paused.pop(job, None) or self._read_part(spans, job, decoder)
            batch = self._batch(list(itertools.islice(outcomes, size)), {})
            paused.clear()
            paused[job[size:]] = outcomes
            return batch

        return decoder.workers.map(read, jobs, pin_memory=pin_memory)

    def _read_part(self, spans: dict[int, Span], numbers: range, decoder: RowDecoder) -> Outcomes:
        first = 0  # the number of the row's first window
        for row, span in spans.items():
            if first >= numbers.stop:
                return
            windows = self._windows(span)
            wanted = windows[max(numbers.start - first, 0) : numbers.stop - first]
            first += len(windows)
            if wanted:
                yield from self._read_long_row(row, wanted, decoder)

    def _read_long_row(self, row: int, windows: list[Span], decoder: RowDecoder) -> Outcomes:
        """The guard against a hang is lifted between windows, as the worker may then wait long for its next job."""
        left = len(windows)
        try:
            with decoder.guarded(row):
                segment = open_row(self.manifest, row)
            with segment, contextlib.closing(_decode(decoder, row, segment, windows)) as outcomes:
                while left:
                    with decoder.guarded(row):
                        outcome = next(outcomes)
                    left -= 1
                    yield outcome
        except MediaError as error:
            yield from [Failure(row, None, error.path, error.reason)] * left

    def _batch(self, outcomes: list[Decoded | Failure], put_off: dict[int, Span]) -> WindowBatch:
        clips = [outcome for outcome in outcomes if isinstance(outcome, Decoded)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        return WindowBatch(stack_clips(clips, [None] * len(clips), self.settings, skipped=[]), failures, put_off)

    def _decoder(self, workers: int) -> RowDecoder:
        return RowDecoder(self.manifest, self.settings, self.needs, Workers(workers))


def _decode(decoder: RowDecoder, row: int, segment: OpenSegment, windows: list[Span]) -> Outcomes:
    with contextlib.closing(decoder.windows(row, segment, windows)) as clips:
        for window, clip in zip(windows, clips, strict=True):
            still_alive()
            yield Failure(row, window, clip.path, clip.reason) if isinstance(clip, MediaError) else clip
