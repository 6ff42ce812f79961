"""Tells whether the files that a row was prepared from have been replaced since."""

import contextlib
import os
import zlib

from ...errors import MediaError
from ...media.segment import Member, OpenSegment
from ...remote.blocks import read_part, size_of
from ..sources.manifest import Manifest

BLOCK_BYTES = 2**16
BLOCKS = 16  # spread over a larger file. Its dates would not do: they change whenever the data is copied.


def source_checksum(manifest: Manifest, row: int, with_captions: bool) -> int | None:
    """Sum up the sizes and a sample of the bytes of a row's files. None if one is missing."""
    segment = manifest.segment(row)
    checksum = 0
    try:
        captions = manifest.caption_file(row) if with_captions else None
        for path in filter(None, (segment.video, segment.audio, segment.boxes_file, captions)):
            checksum = zlib.crc32(_sample_of(path, segment.members.get(path)), checksum)
    except (OSError, MediaError):
        return None
    return checksum


def is_replaced(manifest: Manifest, entry: dict) -> bool:
    """Tell whether a row's source has changed. One that is gone or does not open has not: the clip is all there is."""
    row = entry["row"]
    segment = manifest.segment(row)
    if entry["source_crc32"] is not None:
        now = source_checksum(manifest, row, with_captions=entry["source_has_captions"])
        differs = now not in (None, entry["source_crc32"])
    else:  # 0.2.0 stored only the size, and 0.1.0 nothing
        differs = os.path.isfile(segment.video) and entry["source_size"] not in (None, os.path.getsize(segment.video))
    if differs:
        with contextlib.suppress(MediaError), OpenSegment(segment):
            return True
    return False


def _sample_of(path: str, member: Member | None) -> bytes:
    if os.path.isdir(path):  # of frames
        with os.scandir(path) as frames:
            return repr(sorted((frame.name, frame.stat().st_size) for frame in frames)).encode()
    member = member or Member(path, 0, size_of(path))
    size = member.size
    step = max((size - BLOCK_BYTES) / (BLOCKS - 1), BLOCK_BYTES)
    places = [place for number in range(BLOCKS) if (place := round(number * step)) < size]
    blocks = [read_part(member.archive, (member.offset, size), at, min(BLOCK_BYTES, size - at)) for at in places]
    return b"".join([str(size).encode(), *blocks])
