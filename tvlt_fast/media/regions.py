"""Boxes painted on a picture, each in a colour that its name decides, so that words can point at them."""

import colorsys
import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw

from ..errors import MediaError
from ..remote import blocks

FILL_ALPHA = 32  # of 255
OUTLINE_SHARE = 2 / 450  # of the picture's shorter side


class Region(NamedTuple):
    """A box to paint, whose sides are shares of the stored picture's width and height."""

    name: str
    left: float
    top: float
    right: float
    bottom: float


def read_regions(path: str, names: Sequence[str]) -> list[Region]:
    """Read JSON with `width`, `height` and `boxes`, as VCR has. Box i is taken if name i is not empty."""
    if not isinstance(names, list | tuple):
        raise MediaError(path, f"its row's drawn_boxes must be a list of names, not {names!r}")
    try:
        with blocks.open_binary(path) as file:
            described = json.load(file)
        size = [float(described["width"]), float(described["height"])] * 2
        if len(described["boxes"]) < len(names):
            raise MediaError(path, f"it has {len(described['boxes'])} boxes, and its row names {len(names)}")
        regions = []
        for name, box in zip(names, described["boxes"], strict=False):
            if name:
                left, top, right, bottom = (float(side) / whole for side, whole in zip(box[:4], size, strict=True))
                if not (left <= right and top <= bottom):
                    raise MediaError(path, f"the box of {name} is not left, top, right, bottom: {box}")
                regions.append(Region(str(name), left, top, right, bottom))
    except OSError as error:
        raise MediaError(path, error.strerror or str(error)) from error
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise MediaError(path, "it must be JSON with width, height and boxes of four numbers") from error
    return regions


def colour_of(name: str) -> tuple[int, ...]:
    """Derive a colour that is neither grey nor near black or white. Trained weights depend on it: keep it."""
    hue, lightness, saturation = (byte / 256 for byte in hashlib.blake2b(name.encode(), digest_size=3).digest())
    shares = colorsys.hls_to_rgb(hue, 0.35 + 0.4 * lightness, 0.6 + 0.4 * saturation)
    return tuple(round(255 * share) for share in shares)


def painted(rgb: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Paint a faint fill and a solid outline on uint8 [height, width, 3]."""
    image = PIL.Image.fromarray(rgb)
    pen = PIL.ImageDraw.Draw(image, "RGBA")
    outline = max(round(OUTLINE_SHARE * min(image.size)), 1)
    last_pixel = np.array(image.size * 2) - 1
    for name, *sides in regions:
        colour = colour_of(name)
        corners = (np.clip(sides, 0, 1) * last_pixel).round().tolist()
        pen.rectangle(corners, (*colour, FILL_ALPHA), (*colour, 255), outline)
    return np.asarray(image)
