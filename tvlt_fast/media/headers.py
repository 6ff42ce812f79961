"""What a video's headers say and PyAV does not pass on."""

import re
import threading
from typing import Any, NamedTuple

import av

_CROP = re.compile(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.IGNORECASE | re.MULTILINE)
_H264_IDR = 5
_logging_lock = threading.Lock()


class Crop(NamedTuple):
    """Pixels to drop from each side of the stored frame."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


def container_crop(demuxer: Any, stream: Any) -> Crop:
    """MP4's clean aperture or Matroska's pixel crop. PyAV shows it only in FFmpeg's description of the file."""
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


def has_h264_idr(packet: Any) -> bool:
    """Only such a frame is sure to be a clean start. Other key frames may begin a gradual refresh."""
    data = bytes(packet)
    if data.startswith((b"\0\0\1", b"\0\0\0\1")) and re.search(rb"\0\0\x01[\x25\x45\x65]", data):
        return True
    at = 0
    while at + 4 < len(data):  # in MP4 and Matroska, each unit has its length before it
        if data[at + 4] & 31 == _H264_IDR:
            return True
        at += 4 + int.from_bytes(data[at : at + 4])
    return False
