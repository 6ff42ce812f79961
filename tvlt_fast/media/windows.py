"""Many windows of one segment, from one pass through its picture and its sound."""

import collections
import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import numpy as np

from ..errors import MediaError
from .frames import stack_frames
from .picture import Canvas
from .segment import OpenSegment
from .sound import Span

Content = tuple[np.ndarray, np.ndarray | None]  # a window's frames, uint8 [frames, 3, height, width], and its waveform


@dataclasses.dataclass(frozen=True)
class WindowDecoder:
    segment: OpenSegment
    frame_times: Callable[[Span], list[float]]  # of a window; none if its frames are not wanted
    canvas: Canvas
    sample_rate: int | None  # None if its sound is not wanted

    def decode(self, windows: Sequence[Span]) -> Generator[Content | MediaError, None, None]:
        """For windows in rising order. Damage costs only those that it would cost if each were read alone."""
        done = 0
        while done < len(windows):
            if done < len(windows) - 1:
                with contextlib.suppress(MediaError), contextlib.closing(self._together(windows[done:])) as contents:
                    for content in contents:
                        done += 1
                        yield content
                    return
            yield self._alone(windows[done])  # the pass may have failed on a part that only later windows need
            done += 1

    def _alone(self, window: Span) -> Content | MediaError:
        start, end = window
        times = self.frame_times(window)
        try:
            frames = self.segment.frames(times, self.canvas) if times else stack_frames([], 0, self.canvas)
            return frames, self.segment.waveform(start, end, self.sample_rate) if self.sample_rate else None
        except MediaError as error:
            return error

    def _together(self, windows: Sequence[Span]) -> Generator[Content, None, None]:
        if not self.sample_rate:
            yield from ((frames, None) for frames in self._frames(windows))
            return
        with contextlib.closing(self.segment.stream_waveforms(windows, self.sample_rate)) as waveforms:
            yield from zip(self._frames(windows), waveforms, strict=True)

    def _frames(self, windows: Sequence[Span]) -> Iterator[np.ndarray]:
        """A frame is held from when it is decoded until the windows have moved past it."""
        times, same_times = itertools.tee(_in_rising_order(map(self.frame_times, windows)))
        unread = zip(same_times, self.segment.stream_frames(times, self.canvas), strict=True)
        held: collections.OrderedDict[float, np.ndarray] = collections.OrderedDict()
        for wanted in map(self.frame_times, windows):
            while wanted and wanted[-1] not in held:
                time, picture = next(unread)
                held[time] = picture
            while held and next(iter(held)) < wanted[0]:
                held.popitem(last=False)
            yield stack_frames((held[time] for time in wanted), len(wanted), self.canvas)


def _in_rising_order(frame_times: Iterable[list[float]]) -> Iterator[float]:
    """The times of windows that may overlap. Each window's first is no earlier than that of the one before."""
    waiting: list[float] = []
    for times in frame_times:
        while waiting and waiting[0] < times[0]:
            yield heapq.heappop(waiting)
        for time in times:
            heapq.heappush(waiting, time)
    yield from sorted(waiting)
