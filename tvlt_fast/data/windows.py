"""Every window of every row, in batches that run across files.

A first pass opens each row and reads it at once if its windows fit into the batch, so a short file is opened once.
Of the others it learns the length, and a second pass deals their windows out in order, a batch to each job.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, Self

from ..batch import Batch, ClipInfo, ClipSettings, Needs
from ..errors import MediaError
from ..media.segment import OpenSegment, consecutive_windows
from ..media.windows import Span, frames_of_windows, group_windows, sound_of_window
from .decoders import canvas_of
from .manifest import Manifest
from .reader import Decoded, check_sound, frame_times_of, open_row, row_text, stack_clips
from .shards import check_serves
from .text import with_text
from .workers import Workers, still_alive

MIN_SPREAD_BATCH = 2  # windows; fewer are not worth a process
GUARDED_SECONDS = 12  # of video, for each of which a worker gets its usual time before it counts as hung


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


Job = dict[int, list[Span] | None]  # by row, the windows to read; None in the first pass


@dataclasses.dataclass(frozen=True)
class WindowReader:
    manifest: Manifest
    settings: ClipSettings
    needs: Needs
    batch_size: int
    stride: float | None = None  # seconds from one window's start to the next; by default a window's length
    allow_audio_files: bool = False  # a file with sound and no picture then gives clips with no frames
    spread: bool = False  # use smaller batches where full ones would leave workers idle, at the cost of other rounding

    def batches(self, rows: range, workers: int, pin_memory: bool = False) -> Generator[WindowBatch, None, None]:
        """Each row's windows come in order of time, but a long row comes after the short ones."""
        check_serves(self.manifest, self.settings)
        size = self._size_for(len(rows), workers)
        first_pass = [dict.fromkeys(rows[at : at + size]) for at in range(0, len(rows), size)]
        put_off: dict[int, Span] = {}
        windows = 0  # in the second pass
        with contextlib.closing(self._run(first_pass, len(first_pass), size, workers, pin_memory)) as batches:
            for number, batch in enumerate(batches, 1):
                put_off |= batch.put_off
                windows += sum(len(self._windows(span)) for span in batch.put_off.values())
                yield dataclasses.replace(batch, remaining=windows + len(rows[number * size :]))
        if not windows:
            return
        size = self._size_for(windows, workers)
        second_pass = self._second_pass(put_off, size)
        with contextlib.closing(
            self._run(second_pass, math.ceil(windows / size), size, workers, pin_memory)
        ) as batches:
            for number, batch in enumerate(batches, 1):
                yield dataclasses.replace(batch, remaining=max(windows - number * size, 0))

    def _size_for(self, count: int, workers: int) -> int:
        if not self.spread or workers < 2:
            return self.batch_size
        return min(max(math.ceil(count / workers), MIN_SPREAD_BATCH), self.batch_size)

    def _run(
        self, jobs: Iterable[Job], count: int, size: int, max_workers: int, pin_memory: bool
    ) -> Generator[WindowBatch, None, None]:
        """`count` jobs, each of at most `size` windows."""
        workers = Workers(min(max_workers, count))
        return workers.map(lambda job: self._read(job, size, workers), jobs, pin_memory=pin_memory)

    def _windows(self, span: Span) -> list[Span]:
        start, end = span
        return consecutive_windows(start, end, self.settings.window_seconds, self.stride)

    def _second_pass(self, spans: dict[int, Span], size: int) -> Iterator[Job]:
        windows = ((row, window) for row, span in spans.items() for window in self._windows(span))
        while True:
            job: dict[int, list[Span]] = {}
            for row, window in itertools.islice(windows, size):
                job.setdefault(row, []).append(window)
            if not job:
                return
            yield dict(job)

    def _read(self, job: Job, size: int, workers: Workers) -> WindowBatch:
        clips: list[Decoded] = []
        failures: list[Failure] = []
        put_off: dict[int, Span] = {}
        for row, windows in job.items():
            path = self.manifest.segment(row).video
            try:
                with workers.reading(row, path), self._open(row) as segment:
                    span = segment.start, segment.end
                    windows = windows or self._windows(span)
                    if len(clips) + len(windows) > size:
                        put_off[row] = span
                        continue
                    for outcome in self._decode(row, segment, windows):
                        if isinstance(outcome, Failure):
                            failures.append(outcome)
                        else:
                            clips.append(outcome)
            except MediaError as error:
                failures.append(Failure(row, None, error.path, error.reason))
        batch = stack_clips(clips, [None] * len(clips), self.settings, skipped=[])
        return WindowBatch(batch, failures, put_off)

    def _open(self, row: int) -> OpenSegment:
        needs_no_picture = self.needs.sound and (self.allow_audio_files or not self.needs.frames)
        return open_row(self.manifest, row, allow_audio_file=needs_no_picture)

    def _decode(self, row: int, segment: OpenSegment, windows: list[Span]) -> Iterator[Decoded | Failure]:
        has_sound = self.needs.sound and segment.sound is not None
        check_sound(self.needs, has_sound, self.manifest.segment(row).video)
        row_info = ClipInfo(row, seed=row, samples=0, cells=self.manifest.cells(row))
        text = cues = None
        if self.needs.text_columns:
            text, cues = row_text(self.manifest, row_info, self.needs, training=False)
        for group in group_windows(windows):
            seconds = group[-1][1] - group[0][0]
            still_alive(1 + int(seconds / GUARDED_SECONDS))
            times = [self._frame_times(segment, window) for window in group]
            for window, frames in zip(group, frames_of_windows(segment, times, canvas_of(self.settings)), strict=True):
                try:
                    if isinstance(frames, MediaError):
                        raise frames
                    waveform = sound_of_window(segment, window, self.settings.sample_rate) if has_sound else None
                except MediaError as error:
                    yield Failure(row, window, error.path, error.reason)
                    continue
                samples = 0 if waveform is None else len(waveform)
                info = dataclasses.replace(row_info, samples=samples, window=window)
                if self.needs.text_columns:
                    info = with_text(info, text, cues, window, window)
                yield Decoded(info, frames, waveform, None)

    def _frame_times(self, segment: OpenSegment, window: Span) -> list[float]:
        start, end = window
        return frame_times_of(segment, start, end, self.settings) if self.needs.frames else []
