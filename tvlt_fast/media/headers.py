"""What a video's headers say and PyAV does not pass on."""

import re
import threading
from typing import Any, NamedTuple

import av

_CROP = re.compile(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.IGNORECASE | re.MULTILINE)
IDR_CODECS = ("h264", "hevc")
_logging_lock = threading.Lock()


class Crop(NamedTuple):
    """Pixels to drop from each side of the stored frame."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


def container_crop(demuxer: Any, stream: Any) -> Crop:
    """Read MP4's clean aperture or Matroska's pixel crop, which PyAV shows only in FFmpeg's description."""
    if not demuxer.format.name.startswith(("mov", "matroska")):
        return Crop()
    with _logging_lock:  # the description is written to the log, whose level is the whole process's
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            description = demuxer.dumps_format()
        finally:
            av.logging.set_level(level)
    own_lines = re.search(rf"^  Stream #0:{stream.index}\b.*\n((?:   .*\n)*)", description, re.MULTILINE)
    found = own_lines and _CROP.search(own_lines[1])
    return Crop(*map(int, found.groups())) if found else Crop()


def has_idr(packet: Any, codec: str) -> bool:
    """Tell whether an H.264 or HEVC packet is an IDR frame. Other key frames may lean on earlier frames."""
    data = bytes(packet)
    first_bytes = _first_bytes_by_lengths(data) or [unit[0] for unit in re.findall(rb"(?s)\0\0\x01(.)", data)]
    return any(byte & 31 == 5 if codec == "h264" else byte >> 1 in (19, 20) for byte in first_bytes)


def looks_whole(packet: Any) -> bool:
    """Check an H.264 or HEVC packet without decoding: its units fill it, and it has no run of zeros."""
    data = bytes(packet)
    has_units = data.startswith((b"\0\0\1", b"\0\0\0\1")) or bool(_first_bytes_by_lengths(data))
    return has_units and bytes(16) not in data


def _first_bytes_by_lengths(data: bytes) -> list[int]:
    """Of each unit, if each has its length before it, as in MP4 and Matroska. Elsewhere it has a start code."""
    found = []
    at = 0
    while at + 4 < len(data):
        found.append(data[at + 4])
        at += 4 + int.from_bytes(data[at : at + 4])
    return found if at == len(data) else []
