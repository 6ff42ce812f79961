"""From a decoded frame to the model's picture: what a player shows, resized and cropped, in RGB."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
import PIL.Image
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import Interpolation, VideoReformatter

from . import colour
from .container import Container
from .images import over_white
from .regions import Region, painted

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
        """Read a frame's display matrix, which sends (x, y) to (ax + cy, bx + dy); phones turn and mirror by it."""
        # Not `frame.side_data`, whose reference cycle would keep the frame until a garbage collection.
        matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
        if matrix is None:
            return cls()
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, picture: np.ndarray) -> np.ndarray:
        """Turn and mirror a picture of shape [..., height, width]."""
        return np.flip(picture.swapaxes(-1, -2) if self.transposed else picture, self.flipped_axes)

    @property
    def flipped_axes(self) -> tuple[int, ...]:
        """The axes that are reversed, after any transposition."""
        return (-2,) * self.bottom_up + (-1,) * self.right_to_left


def scaled_size(file: Container, frame: Any, canvas: Canvas, orientation: Orientation) -> tuple[int, int]:
    """The stored frame's height and width once its pixels are square and it covers, or fits, the canvas."""
    aspect = frame.width * float(file.video.sample_aspect_ratio or 1) / frame.height
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise file.error(f"its frames are {frame.width} x {frame.height}; the limit is an aspect of {MAX_ASPECT} to 1")
    height, width = (canvas.width, canvas.height) if orientation.transposed else (canvas.height, canvas.width)
    lines = (min if canvas.letterbox else max)(height, width / aspect)
    # The excess is even, so that a crop can be central.
    return max(height + 2 * round((lines - height) / 2), 1), max(width + 2 * round((lines * aspect - width) / 2), 1)


@functools.cache
def _may_be_transparent(pixel_format: str) -> bool:
    described = av.VideoFormat(pixel_format)
    return described.has_palette or any(component.is_alpha for component in described.components)


def is_plain(file: Container, frame: Any) -> bool:
    """Whether scaling and turning are all that it needs."""
    is_mapped = colour.needs_mapping(frame.color_trc, frame.color_primaries)
    return not (is_mapped or any(file.crop) or _may_be_transparent(frame.format.name))


class Framing:
    def __init__(self, file: Container, canvas: Canvas, regions: Sequence[Region] = ()) -> None:
        self._file = file
        self._regions = regions
        self._canvas = canvas
        self._scaler = VideoReformatter()
        self._converter = VideoReformatter()
        self._orientation: Orientation | None = None

    def picture(self, frame: Any) -> np.ndarray:
        """Convert a frame to RGB on the canvas, by its own colour matrix and range, or else limited-range BT.601."""
        self._orientation = self._orientation or Orientation.of(frame)
        transfer = frame.color_trc
        primaries = frame.color_primaries
        is_mapped = colour.needs_mapping(transfer, primaries)
        pixels = "rgb48le" if is_mapped else "rgb24"
        frame = self._cropped(self._opaque(frame), pixels)
        height, width = scaled_size(self._file, frame, self._canvas, self._orientation)
        rgb = self._scaler.reformat(frame, width, height, pixels, interpolation=_FILTER, threads=1).to_ndarray()
        if is_mapped:
            rgb = colour.to_sdr(rgb, transfer, primaries)
        if self._regions:
            rgb = painted(rgb, self._regions)
        upright = self._orientation.apply(rgb.transpose(2, 0, 1))
        lines = upright.shape[1] - self._canvas.height
        columns = upright.shape[2] - self._canvas.width
        if self._canvas.letterbox:
            return np.pad(upright, ((0, 0), (0, -lines), (0, -columns)))
        return upright[:, lines // 2 :, columns // 2 :][:, : self._canvas.height, : self._canvas.width]

    def _unscaled(self, frame: Any, pixels: str) -> np.ndarray:
        return self._converter.reformat(frame, format=pixels, interpolation=_FILTER, threads=1).to_ndarray()

    def _opaque(self, frame: Any) -> Any:
        """Before scaling, which would smear the colours of transparent pixels into their neighbours."""
        if not _may_be_transparent(frame.format.name):
            return frame
        rgba = self._unscaled(frame, "rgba")
        alpha = rgba[..., 3]
        is_padding = self._file.format == "avi" and not alpha.any()  # as screen recorders write 32-bit pixels
        if is_padding or alpha.min() == 255:
            return frame
        return av.VideoFrame.from_image(over_white(PIL.Image.fromarray(rgba)))

    def _cropped(self, frame: Any, pixels: str) -> Any:
        crop = self._file.crop
        if not any(crop):
            return frame
        if crop.left + crop.right >= frame.width or crop.top + crop.bottom >= frame.height:
            raise self._file.error(f"its header crops away the whole of its {frame.width} x {frame.height} frames")
        rows = slice(crop.top, frame.height - crop.bottom)
        columns = slice(crop.left, frame.width - crop.right)
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(self._unscaled(frame, pixels)[rows, columns]), pixels)
