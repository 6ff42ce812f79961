"""A stretch of a video or an image, with its sound, from which windows are cut."""

import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from .clip import available, frame_times, require_audio, require_video
from .container import Container
from .frame_folder import FrameFolder
from .frames import key_frame_by, stack_frames, stream_frames
from .picture import SQUARE, Canvas
from .regions import Region, read_regions
from .sound import SAMPLE_RATE, Span, read_waveform, stream_waveforms

MAX_HOURS = 24


@dataclasses.dataclass(frozen=True)
class ShardEntry:
    """How a prepared video lies in its shard."""

    offset: int
    size: int
    seconds: float
    frame_period: float  # only frames this far apart were kept; 0 for an image
    gain: float  # what its sound was multiplied by, to fit 16 bits


@dataclasses.dataclass(frozen=True)
class Member:
    """Where a file lies inside another, such as a tar."""

    archive: str
    offset: int
    size: int


@dataclasses.dataclass(frozen=True)
class Segment:
    video: str  # or an image, or a sound with no picture
    audio: str | None = None  # a separate file on the same clock, used instead of the video's own sound
    start: float = 0.0
    end: float | None = None
    stored: ShardEntry | None = None
    frame_rate: float | None = None  # given if `video` is a folder of frames
    boxes_file: str | None = None
    drawn_boxes: Sequence[str] = ()  # a name for each of that file's boxes; those with an empty one are not painted
    members: Mapping[str, Member] = dataclasses.field(default_factory=dict)  # by name, if `video` or `audio` is one

    def place_of(self, path: str) -> tuple[str, tuple[int, int] | None]:
        """Give the file that holds `video` or `audio`, and the offset and size if it holds others too."""
        if member := self.members.get(path):
            return member.archive, (member.offset, member.size)
        return path, (self.stored.offset, self.stored.size) if self.stored else None

    def open(self, path: str) -> Container:
        return Container(*self.place_of(path), path if path in self.members else "", self.stored is not None)

    def files(self) -> list[str]:
        """List the files on disk that its picture and its sound come from."""
        paths = filter(None, (self.video, self.audio))
        return [self.members[path].archive if path in self.members else path for path in paths]


class OpenSegment:
    """A segment's files, each opened once for picture and sound. `start` and `end` bound what decodes."""

    has_picture = True
    folder: FrameFolder | None = None  # `picture` is then its first frame
    regions: Sequence[Region] = ()

    def __init__(self, segment: Segment) -> None:
        self._stored = stored = segment.stored
        if segment.frame_rate:
            self.folder = FrameFolder(segment.video, segment.frame_rate)
        if segment.boxes_file:
            self.regions = read_regions(segment.boxes_file, segment.drawn_boxes)
        with contextlib.ExitStack() as files:
            path = self.folder.path_of(0) if self.folder else segment.video
            self.picture = files.enter_context(segment.open(path))
            if self.picture.audio and not self.picture.video:
                self.has_picture = False
            else:
                require_video(self.picture)
            self.is_still = stored.frame_period == 0 if stored else self.picture.is_still and not self.folder
            self.sound = self.picture if self.picture.audio else None
            spans = []
            if stored:
                spans.append((segment.start, segment.end or stored.seconds))
            elif not self.is_still:
                spans.append(available(self.folder or self.picture, segment.start, segment.end, True))
            if segment.audio:
                self.sound = files.enter_context(segment.open(segment.audio))
                require_audio(self.sound)
                spans.append(available(self.sound, segment.start, segment.end, True))
            self.has_sound = self.sound is not None
            self.start, self.end = min(spans, default=(0.0, 0.0))
            hours = (self.end - self.start) / 3600
            if hours > MAX_HOURS:
                advice = "give its rows a start and an end"
                raise self.picture.error(f"it is {hours:.1f} hours long; the limit is {MAX_HOURS} hours, so {advice}")
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_details: object) -> None:
        self._files.close()

    def window(self, seconds: float, place: float) -> tuple[float, float]:
        """Cut a window, which `place` slides from 0, first, to 1, last. A short segment is taken whole."""
        slack = max(self.end - self.start - seconds, 0)
        offset = place * slack
        period = self._frame_period
        if period:  # start on a frame that was kept
            offset = min(math.floor(place * (slack // period + 1)), slack // period) * period
        return self.start + offset, min(self.start + offset + seconds, self.end)

    def frame_times(self, start: float, end: float, count: int) -> list[float]:
        if not self.has_picture:
            return []
        times = [0.0] if self.is_still else frame_times(start, end, count)
        # From a shard, the nearest frame that was kept, not the last one before.
        return [time + self._frame_period / 2 for time in times]

    @property
    def _frame_period(self) -> float:
        return self._stored.frame_period if self._stored and self.has_picture else 0.0

    def key_frame_by(self, time: float) -> float:
        """Find the time of the key frame that the frame at `time` is decoded from."""
        if self.folder or self.is_still:
            return time
        with self.picture.reporting():
            return key_frame_by(self.picture, time)

    def frames(self, times: list[float], canvas: Canvas = SQUARE) -> np.ndarray:
        return stack_frames(self.stream_frames(times, canvas), len(times), canvas)

    def waveform(self, start: float, end: float, rate: int = SAMPLE_RATE) -> np.ndarray | None:
        if self.sound is None:
            return None
        with self.sound.reporting():
            return self._at_full_level(read_waveform(self.sound, start, end, rate))

    def stream_frames(self, times: Iterable[float], canvas: Canvas) -> Iterator[np.ndarray]:
        """Yield `frames` one at a time. Until the last is taken, only `stream_waveforms` may read the segment."""
        if self.folder:
            yield from self.folder.stream_frames(times, canvas, self.regions)
            return
        with self.picture.reporting():
            yield from stream_frames(self.picture, times, canvas, self.regions)

    def stream_waveforms(self, windows: Iterable[Span], rate: int) -> Generator[np.ndarray, None, None]:
        """Yield `waveform` of each window. The segment must have sound."""
        assert self.sound is not None
        with self.sound.reopened() as file:  # the frames are read at another place
            yield from map(self._at_full_level, stream_waveforms(file, windows, rate))

    def _at_full_level(self, waveform: np.ndarray) -> np.ndarray:
        return waveform / self._stored.gain if self._stored and self._stored.gain != 1 else waveform


def consecutive_windows(start: float, end: float, seconds: float, stride: float | None = None) -> list[Span]:
    """Begin a window every `stride` seconds until one reaches the end and is cut. By default they touch."""
    stride = stride or seconds
    length = end - start - 1e-3 * seconds  # no last window of a few samples
    until_end_is_reached = 1 + math.ceil((length - seconds) / stride)
    count = max(min(until_end_is_reached, math.ceil(length / stride)), 1)
    starts = (start + number * stride for number in range(count))
    return [(first, min(first + seconds, end)) for first in starts]
