"""Pictures that FFmpeg reads in part or not at all: HEIC and AVIF, which come in tiles, animated WebP, and a
GIF of one frame, which it takes for a video.

Pillow decodes them into a lossless video in memory, which is then read like any other.
"""

import dataclasses
import io
from typing import IO, Any

import av
import PIL.Image
import PIL.ImageOps

from ..errors import MediaError

MAX_PIXELS = 16_384**2  # of an image, and of all the frames of one of these animations together
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1", b"mif2")
AVIF_BRANDS = (b"avif", b"avis")


@dataclasses.dataclass(frozen=True)
class Converted:
    video: io.BytesIO
    is_still: bool


def convert(file: IO[bytes], name: str) -> Converted | None:
    """Turn such a picture into a video in memory; None for any other kind of file. `name` is for messages."""
    kind = _kind_of(file.read(64))
    if kind is None:
        return None
    file.seek(0)
    try:
        if kind == "HEIF":
            return _as_video(_open_heif(file), 1, name)  # its other images are other photographs
        image = PIL.Image.open(file, formats=[kind])
        if kind == "GIF" and getattr(image, "is_animated", False):
            return None
        return _as_video(image, getattr(image, "n_frames", 1), name)
    except (OSError, ValueError, EOFError, SyntaxError, RuntimeError, PIL.Image.DecompressionBombError) as error:
        raise MediaError(name, f"it does not decode as {kind}: {str(error).strip()}") from error


def _kind_of(head: bytes) -> str | None:
    if head[4:8] == b"ftyp" and head[8:12] in HEIF_BRANDS + AVIF_BRANDS:
        brands = head[8 : int.from_bytes(head[:4])]
        return "AVIF" if any(brand in brands for brand in AVIF_BRANDS) else "HEIF"
    if head.startswith((b"GIF87a", b"GIF89a")):
        return "GIF"
    is_animated_webp = head[8:16] == b"WEBPVP8X" and any(flags & 2 for flags in head[20:21])
    return "WEBP" if is_animated_webp else None


def _open_heif(file: Any) -> PIL.Image.Image:
    import pillow_heif  # slow to import, and rarely needed

    return pillow_heif.HeifImageFile(file)


def _as_video(image: PIL.Image.Image, count: int, name: str) -> Converted:
    if image.width * image.height * count > MAX_PIXELS:
        size = f"{count} frames of {image.width} x {image.height}"
        raise MediaError(name, f"it has {size}; the limit is {MAX_PIXELS:,} pixels in all")
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mov") as writer:
        stream: Any = writer.add_stream("png" if count > 1 else "rawvideo", 1000, {"compression_level": "1"})
        encoder = stream.codec_context
        encoder.pix_fmt = "rgb24"
        encoder.thread_count = 1
        _copy_colour_tags(image, encoder)
        time = 0
        for number in range(count):
            if number:
                image.seek(number)
            frame = av.VideoFrame.from_image(over_white(PIL.ImageOps.exif_transpose(image)))
            frame.pts = time
            if not number:
                encoder.width = frame.width
                encoder.height = frame.height
            (packet,) = stream.encode(frame)
            packet.duration = _shown_for(image)
            time += packet.duration
            writer.mux(packet)
    buffer.seek(0)
    return Converted(buffer, count == 1)


def _copy_colour_tags(image: PIL.Image.Image, encoder: Any) -> None:
    """Cameras save HDR photographs too."""
    tags = image.info.get("nclx_profile")
    if tags:
        encoder.color_primaries = tags["color_primaries"]
        encoder.color_trc = tags["transfer_characteristics"]
        encoder.colorspace = 0  # RGB


def _shown_for(image: PIL.Image.Image) -> int:
    """In milliseconds. Browsers take 10 or less for 100."""
    duration = round(image.info.get("duration") or 0)
    return duration if duration > 10 else 100


def over_white(image: PIL.Image.Image) -> PIL.Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = PIL.Image.new("RGB", image.size, "white")
    image = image.convert("RGBA")
    white.paste(image, mask=image)
    return white
