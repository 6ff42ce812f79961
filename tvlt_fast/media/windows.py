"""Many windows of one segment, from one pass through its picture and its sound."""

import bisect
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
Pass = Callable[[Sequence[Span]], Generator[np.ndarray, None, None]]  # an array for each window, until one fails
Outcomes = Generator[np.ndarray | MediaError, None, None]


@dataclasses.dataclass(frozen=True)
class WindowDecoder:
    segment: OpenSegment
    frame_times: Callable[[Span], list[float]]  # of a window; none if its frames are not wanted
    canvas: Canvas
    sample_rate: int | None  # None if its sound is not wanted

    def decode(self, windows: Sequence[Span]) -> Generator[Content | MediaError, None, None]:
        """Decode windows in rising order. Damage costs only those that it would cost if each were read alone."""
        if len(windows) == 1:
            yield self._alone(windows[0])
            return
        # The two recover apart, so that damaged sound does not send the picture back to its key frame.
        with (
            contextlib.closing(self._pictures(windows)) as pictures,
            contextlib.closing(self._sounds(windows)) as sounds,
        ):
            for frames, waveform in zip(pictures, sounds, strict=True):
                if isinstance(frames, MediaError):
                    yield frames
                else:
                    yield waveform if isinstance(waveform, MediaError) else (frames, waveform)

    def _alone(self, window: Span) -> Content | MediaError:
        """Unlike a pass, this need not open the file a second time for its sound."""
        start, end = window
        times = self.frame_times(window)
        try:
            frames = self.segment.frames(times, self.canvas) if times else stack_frames([], 0, self.canvas)
            return frames, self.segment.waveform(start, end, self.sample_rate) if self.sample_rate else None
        except MediaError as error:
            return error

    def _sounds(self, windows: Sequence[Span]) -> Generator[np.ndarray | MediaError | None, None, None]:
        if rate := self.sample_rate:
            yield from _past_damage(lambda rest: self.segment.stream_waveforms(rest, rate), windows)
        else:
            yield from (None for _window in windows)

    def _pictures(self, windows: Sequence[Span]) -> Outcomes:
        """Two windows in a row that share a key frame and no other frame, and both fail, show that frames which others
        are built on are damaged. All up to the next key frame then fail unread, as each would decode from that one.
        """
        while windows:
            failed: list[float] = []  # the frame times of the first of the latest failures
            with contextlib.closing(_past_damage(self._frames, windows)) as outcomes:
                for done, outcome in enumerate(outcomes, 1):
                    yield outcome
                    times = self.frame_times(windows[done - 1]) if isinstance(outcome, MediaError) else []
                    if failed and times and times[0] <= failed[-1]:
                        continue
                    if failed and times and self.segment.key_frame_by(times[0]) <= failed[0]:
                        break
                    failed = times
                else:
                    return
            after = bisect.bisect(windows, failed[0], lo=done, key=self._key_frame_of)
            yield from itertools.repeat(outcome, after - done)
            windows = windows[after:]

    def _key_frame_of(self, window: Span) -> float:
        return self.segment.key_frame_by(self.frame_times(window)[0])

    def _frames(self, windows: Sequence[Span]) -> Generator[np.ndarray, None, None]:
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


def _past_damage(read: Pass, windows: Sequence[Span]) -> Outcomes:
    """Read the windows in one pass, and after a failure in another."""
    done = 0
    while done < len(windows):
        with contextlib.suppress(MediaError), contextlib.closing(read(windows[done:])) as arrays:
            for array in arrays:
                done += 1
                yield array
            return
        outcome: np.ndarray | MediaError
        try:  # alone, as the pass may have failed on a part that only later windows need
            (outcome,) = read([windows[done]])
        except MediaError as error:
            outcome = error
        done += 1
        yield outcome


def _in_rising_order(frame_times: Iterable[list[float]]) -> Iterator[float]:
    """Merge the times of windows that may overlap. Each window's first is no earlier than that of the one before."""
    waiting: list[float] = []
    for times in frame_times:
        while waiting and waiting[0] < times[0]:
            yield heapq.heappop(waiting)
        for time in times:
            heapq.heappush(waiting, time)
    yield from sorted(waiting)
