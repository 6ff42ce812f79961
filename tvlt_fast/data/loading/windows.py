"""Every window of every row, in batches that run across files.

A first pass opens each row and reads it at once if its windows fit into the batch, so a short file is opened once.
Of the others it learns the length. A second pass cuts their windows into one consecutive part for each worker, which
keeps its file and its decoders open from batch to batch.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator
from typing import NamedTuple, Self

import numpy as np

from ...batch import Batch, ClipInfo, ClipSettings, Needs
from ...errors import MediaError
from ...media.segment import OpenSegment, consecutive_windows
from ...media.sound import Span
from ...media.windows import WindowDecoder
from ..shards.shard_index import check_serves
from ..sources.manifest import Manifest
from .decoders import canvas_of
from .reader import Decoded, check_needs, frame_times_of, open_row, row_text, stack_clips
from .text import with_text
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
        """In no particular order, but which windows share a batch does not depend on `workers`, unless `spread`."""
        check_serves(self.manifest, self.settings)
        unopened = len(rows)
        put_off: dict[int, Span] = {}
        windows = 0  # that are left for the second pass
        size = self._size_for(len(rows), workers)
        jobs = [rows[at : at + size] for at in range(0, len(rows), size)]
        pool = Workers(min(workers, len(jobs)))
        first_pass = pool.map(lambda job: self._read_short_rows(job, size, pool), jobs, pin_memory=pin_memory)
        with contextlib.closing(first_pass):
            for batch in first_pass:
                put_off |= batch.put_off
                unopened = max(unopened - size, 0)
                windows += sum(len(self._windows(span)) for span in batch.put_off.values())
                yield dataclasses.replace(batch, remaining=windows + unopened)
        if not windows:
            return
        with contextlib.closing(self._second_pass(put_off, windows, workers, pin_memory)) as second_pass:
            for batch in second_pass:
                windows -= len(batch.batch.clips) + len(batch.failures)
                yield dataclasses.replace(batch, remaining=windows)

    def _size_for(self, count: int, workers: int) -> int:
        if not self.spread or workers < 2:
            return self.batch_size
        return min(max(math.ceil(count / workers), MIN_SPREAD_BATCH), self.batch_size)

    def _windows(self, span: Span) -> list[Span]:
        start, end = span
        return consecutive_windows(start, end, self.settings.window_seconds, self.stride)

    def _read_short_rows(self, rows: range, size: int, pool: Workers) -> WindowBatch:
        outcomes: list[Decoded | Failure] = []
        put_off: dict[int, Span] = {}
        for row in rows:
            try:
                with pool.reading(row, self.manifest.segment(row).video), self._open(row) as segment:
                    span = segment.start, segment.end
                    windows = self._windows(span)
                    if len(outcomes) + len(windows) > size:
                        put_off[row] = span
                    else:
                        outcomes += list(self._decode(row, segment, windows))
            except MediaError as error:
                outcomes.append(Failure(row, None, error.path, error.reason))
        return self._batch(outcomes, put_off)

    def _second_pass(
        self, spans: dict[int, Span], count: int, workers: int, pin_memory: bool
    ) -> Generator[WindowBatch, None, None]:
        """The `count` windows of these rows are numbered through. A job is what is left of a part, by those numbers."""
        size = self._size_for(count, workers)
        firsts = np.arange(0, count, size)
        pool = Workers(min(workers, len(firsts)))
        parts = [
            [range(first, min(part[-1] + size, count)) for first in part]
            for part in np.array_split(firsts, max(pool.count, 1))
        ]
        # Jobs are dealt out in turn, so each worker stays in one part. One that does not must only open a file anew.
        jobs = [job for turn in itertools.zip_longest(*parts) for job in turn if job]
        paused: dict[range, Outcomes] = {}  # in each worker, by the job that goes on with it

        def read(job: range) -> WindowBatch:
            outcomes = paused.pop(job, None) or self._read_part(spans, job, pool)
            batch = self._batch(list(itertools.islice(outcomes, size)), {})
            paused.clear()
            paused[job[size:]] = outcomes
            return batch

        return pool.map(read, jobs, pin_memory=pin_memory)

    def _read_part(self, spans: dict[int, Span], numbers: range, pool: Workers) -> Outcomes:
        first = 0  # the number of the row's first window
        for row, span in spans.items():
            if first >= numbers.stop:
                return
            windows = self._windows(span)
            wanted = windows[max(numbers.start - first, 0) : numbers.stop - first]
            first += len(windows)
            if wanted:
                yield from self._read_long_row(row, wanted, pool)

    def _read_long_row(self, row: int, windows: list[Span], pool: Workers) -> Outcomes:
        """The guard against a hang is lifted between windows, as the worker may then wait long for its next job."""
        guarded = functools.partial(pool.reading, row, self.manifest.segment(row).video)
        left = len(windows)
        try:
            with guarded():
                segment = self._open(row)
            with segment, contextlib.closing(self._decode(row, segment, windows)) as outcomes:
                while left:
                    with guarded():
                        outcome = next(outcomes)
                    left -= 1
                    yield outcome
        except MediaError as error:
            yield from [Failure(row, None, error.path, error.reason)] * left

    def _batch(self, outcomes: list[Decoded | Failure], put_off: dict[int, Span]) -> WindowBatch:
        clips = [outcome for outcome in outcomes if isinstance(outcome, Decoded)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        return WindowBatch(stack_clips(clips, [None] * len(clips), self.settings, skipped=[]), failures, put_off)

    def _open(self, row: int) -> OpenSegment:
        return open_row(self.manifest, row)

    def _decode(self, row: int, segment: OpenSegment, windows: list[Span]) -> Outcomes:
        has_sound = self.needs.sound and segment.sound is not None
        check_needs(self.needs, segment.has_picture, has_sound, self.manifest.segment(row).video)
        row_info = ClipInfo(row, seed=row, samples=0, cells=self.manifest.cells(row))
        text = cues = None
        if self.needs.text_columns:
            text, cues = row_text(self.manifest, row_info, self.needs, training=False)
        frame_times = functools.partial(self._frame_times, segment)
        sample_rate = self.settings.sample_rate if has_sound else None
        decoder = WindowDecoder(segment, frame_times, canvas_of(self.settings), sample_rate)
        with contextlib.closing(decoder.decode(windows)) as contents:
            for window, content in zip(windows, contents, strict=True):
                still_alive()
                if isinstance(content, MediaError):
                    yield Failure(row, window, content.path, content.reason)
                    continue
                frames, waveform = content
                samples = 0 if waveform is None else len(waveform)
                info = dataclasses.replace(row_info, samples=samples, window=window)
                if self.needs.text_columns:
                    info = with_text(info, text, cues, window, window)
                yield Decoded(info, frames, waveform, None)

    def _frame_times(self, segment: OpenSegment, window: Span) -> list[float]:
        start, end = window
        return frame_times_of(segment, start, end, self.settings) if self.needs.frames else []
