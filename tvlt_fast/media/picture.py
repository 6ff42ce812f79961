"""From a decoded frame to the model's picture: upright, with square pixels, resized and cropped, in RGB."""

import dataclasses
from typing import Any

import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import Interpolation, VideoReformatter

from .container import Container

MAX_ASPECT = 64
# swscale widens its bicubic filter when shrinking, so this is antialiased.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclasses.dataclass(frozen=True)
class Canvas:
    height: int = 224
    width: int = 224
    letterbox: bool = False  # show the whole frame, with black below or to its right, instead of its centre


SQUARE = Canvas()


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


def scaled_size(file: Container, frame: Any, canvas: Canvas, orientation: Orientation) -> tuple[int, int]:
    """The stored frame's height and width once its pixels are square and it covers, or fits, the canvas."""
    aspect = frame.width * float(file.video.sample_aspect_ratio or 1) / frame.height
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise file.error(f"its frames are {frame.width} x {frame.height}; the limit is an aspect of {MAX_ASPECT} to 1")
    height, width = (canvas.width, canvas.height) if orientation.transposed else (canvas.height, canvas.width)
    lines = (min if canvas.letterbox else max)(height, width / aspect)
    # The excess is even, so that a crop can be central.
    return max(height + 2 * round((lines - height) / 2), 1), max(width + 2 * round((lines * aspect - width) / 2), 1)


class Framing:
    def __init__(self, file: Container, canvas: Canvas) -> None:
        self._file, self._canvas, self._scaler = file, canvas, VideoReformatter()
        self._orientation: Orientation | None = None

    def picture(self, frame: Any) -> np.ndarray:
        """The frame's own colour matrix and range are honoured; untagged video is limited-range BT.601."""
        self._orientation = self._orientation or Orientation.of(frame)
        height, width = scaled_size(self._file, frame, self._canvas, self._orientation)
        rgb = self._scaler.reformat(frame, width, height, "rgb24", interpolation=_FILTER, threads=1).to_ndarray()
        upright = self._orientation.apply(rgb.transpose(2, 0, 1))
        lines, columns = upright.shape[1] - self._canvas.height, upright.shape[2] - self._canvas.width
        if self._canvas.letterbox:
            return np.pad(upright, ((0, 0), (0, -lines), (0, -columns)))
        return upright[:, lines // 2 :, columns // 2 :][:, : self._canvas.height, : self._canvas.width]
