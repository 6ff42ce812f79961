"""A folder of numbered images, read as a video."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..errors import MediaError
from .container import Container
from .frames import read_frames
from .picture import Canvas
from .regions import Region

_FRAME_NAME = re.compile(r"(?!\.).*?(\d{1,15})\D*\.(?:jpe?g|png)", re.IGNORECASE)
ROUNDING = 1e-6  # seconds; a frame due exactly at a wanted time must still count


class FrameFolder:
    """Plays images as a video. The last number in a name counts the frames; in a gap, the one before stays."""

    truncation = None  # no header promises a length

    def __init__(self, path: str, rate: float) -> None:
        self.name = path
        self._rate = rate
        try:
            matches = filter(None, map(_FRAME_NAME.fullmatch, os.listdir(path)))
        except OSError as error:
            raise self.error(error.strerror or str(error)) from error
        frames = sorted((int(match[1]), match[0]) for match in matches)
        if not frames:
            raise self.error("it holds no numbered JPEG or PNG frames")
        for (number, name), (next_number, next_name) in itertools.pairwise(frames):
            if number == next_number:
                raise self.error(f"{name} and {next_name} are both frame {number}")
        self._names = [name for _number, name in frames]
        self._times = (np.array([number for number, _name in frames]) - frames[0][0]) / rate

    @property
    def duration(self) -> float:
        return float(self._times[-1]) + 1 / self._rate

    def error(self, reason: str) -> MediaError:
        return MediaError(self.name, reason)

    def path_of(self, place: int) -> str:
        return os.path.join(self.name, self._names[place])

    def stream_frames(self, times: Iterable[float], canvas: Canvas, regions: Sequence[Region]) -> Iterator[np.ndarray]:
        """Yield the frame at each time, opening only the images that are shown."""
        shown = (int(self._times.searchsorted(time + ROUNDING)) - 1 for time in times)
        for place, repeats in itertools.groupby(shown):
            with Container(self.path_of(place)) as image:
                if not image.is_still:
                    raise image.error("it is not a still image")
                (picture,) = read_frames(image, [0.0], canvas, regions)
            yield from (picture for _repeat in repeats)
