"""A stretch of a video or an image, with its sound, from which windows are cut."""

import contextlib
import dataclasses
import math
from typing import Self

import numpy as np

from .clip import available, frame_times, require_audio, require_video
from .container import Container
from .frames import read_frames
from .sound import read_waveform


@dataclasses.dataclass(frozen=True)
class Segment:
    video: str
    audio: str | None = None  # a separate file on the same clock, used instead of the video's own sound
    start: float = 0.0
    end: float | None = None
    byte_range: tuple[int, int] | None = None  # where the video lies within a shard
    frame_period: float | None = None  # a shard keeps frames this far apart, so windows start on one of them


class OpenSegment:
    """Each file is opened once, for both picture and sound. `start` and `end` bound the part that decodes."""

    def __init__(self, segment: Segment) -> None:
        self._period = segment.frame_period
        with contextlib.ExitStack() as files:
            self.picture = files.enter_context(Container(segment.video, segment.byte_range))
            require_video(self.picture)
            self.sound = self.picture if self.picture.audio else None
            with self.picture.reporting():
                spans = [] if self.picture.is_still else [available(self.picture, segment.start, segment.end, True)]
            if segment.audio:
                self.sound = files.enter_context(Container(segment.audio))
                require_audio(self.sound)
                spans.append(available(self.sound, segment.start, segment.end, True))
            self.start, self.end = min(spans, default=(0.0, 0.0))
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_details: object) -> None:
        self._files.close()

    def window(self, seconds: float, place: float) -> tuple[float, float]:
        """The whole segment if it is short enough; else `place` slides the window from 0, first, to 1, last."""
        slack = max(self.end - self.start - seconds, 0)
        offset = place * slack
        if self._period:
            offset = min(math.floor(place * (slack // self._period + 1)), slack // self._period) * self._period
        return self.start + offset, min(self.start + offset + seconds, self.end)

    def consecutive_windows(self, seconds: float) -> list[tuple[float, float]]:
        count = max(math.ceil((self.end - self.start) / seconds - 1e-3), 1)  # no last window of a few samples
        return [(self.start + i * seconds, min(self.start + (i + 1) * seconds, self.end)) for i in range(count)]

    def frames(self, start: float, end: float, count: int) -> np.ndarray:
        with self.picture.reporting():
            return read_frames(self.picture, frame_times(self.picture, start, end, count))

    def waveform(self, start: float, end: float) -> np.ndarray | None:
        if self.sound is None:
            return None
        with self.sound.reporting():
            return read_waveform(self.sound, start, end)
