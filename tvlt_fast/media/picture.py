"""From a decoded frame to the model's picture: upright, square pixels, centre square, 224 x 224 RGB."""

import dataclasses
from typing import Any

import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import Interpolation, VideoReformatter

from .container import Container

SIZE = 224
MAX_ASPECT = 64
# swscale widens its bicubic filter when shrinking, so this is antialiased.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclasses.dataclass(frozen=True)
class Orientation:
    transposed: bool = False
    right_to_left: bool = False
    bottom_up: bool = False

    @classmethod
    def of(cls, frame: Any) -> "Orientation":
        """The display matrix sends (x, y) to (ax + cy, bx + dy); phones use it to turn and to mirror."""
        # Not `frame.side_data`, whose reference cycle would keep the frame until a garbage collection.
        matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
        if matrix is None:
            return cls()
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, picture: np.ndarray) -> np.ndarray:
        """For [..., height, width]."""
        picture = picture.swapaxes(-1, -2) if self.transposed else picture
        return picture[..., :: -1 if self.bottom_up else 1, :: -1 if self.right_to_left else 1]


def scaled_size(file: Container, width: int, height: int) -> tuple[int, int]:
    """The stored frame's size once its pixels are square and its short side is 224; even, to crop centrally."""
    aspect = width * float(file.video.sample_aspect_ratio or 1) / height
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise file.error(f"its frames are {width} x {height}; the limit is an aspect of {MAX_ASPECT} to 1")
    return 2 * round(SIZE * max(aspect, 1) / 2), 2 * round(SIZE * max(1 / aspect, 1) / 2)


class Framing:
    def __init__(self, file: Container) -> None:
        self._file, self._scaler = file, VideoReformatter()
        self._orientation: Orientation | None = None

    def picture(self, frame: Any) -> np.ndarray:
        """The frame's own colour matrix and range are honoured; untagged video is limited-range BT.601."""
        self._orientation = self._orientation or Orientation.of(frame)
        width, height = scaled_size(self._file, frame.width, frame.height)
        rgb = self._scaler.reformat(frame, width, height, "rgb24", interpolation=_FILTER, threads=1).to_ndarray()
        top, left = (height - SIZE) // 2, (width - SIZE) // 2
        return self._orientation.apply(rgb[top : top + SIZE, left : left + SIZE].transpose(2, 0, 1))
