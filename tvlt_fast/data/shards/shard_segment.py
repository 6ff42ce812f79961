"""A row of prepared shards, opened so that only bytes which match their checksums are decoded.

A stored video has a CRC-32 for each block, and a window verifies the header and the blocks that hold its packets.
So a window of an hour's video costs no more than a short clip.
"""

import bisect
import contextlib
import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

import numpy as np

from ...errors import MediaError
from ...media.picture import Canvas
from ...media.segment import OpenSegment, Segment
from ...media.sound import SAMPLE_RATE, Span
from ...remote.blocks import read_part
from ..sources.manifest import Manifest

BLOCK_BYTES = 2**16
SOUND_MARGIN = 0.3  # seconds around a window that its decoder and resampler also read


def block_checksums(file: IO[bytes]) -> list[int]:
    return [zlib.crc32(block) for block in iter(lambda: file.read(BLOCK_BYTES), b"")]


def stored_checksums(manifest: Manifest, row: int) -> np.ndarray | None:
    """Give a stored row's checksums; None for a plain file, and for a row in format version 1."""
    if not manifest.has("shard_crc32"):
        return None
    cell = manifest.table["shard_crc32"][row]
    return cell.values.to_numpy() if cell.is_valid else None


def packets_between(stream: Any, start: float, end: float) -> list[tuple[int, int]]:
    """List the position and size of the packets that play from `start` to `end`, and of one more on either side."""
    entries = stream.index_entries
    ticks = float(1 / stream.time_base)

    def packets_by(time: float) -> int:
        return bisect.bisect(range(len(entries)), time * ticks, key=lambda at: entries[at].timestamp)

    wanted = range(max(packets_by(start) - 2, 0), min(packets_by(end) + 1, len(entries)))
    return [(entries[at].pos, entries[at].size) for at in wanted]


class CheckedSegment(OpenSegment):
    def __init__(self, segment: Segment, checksums: np.ndarray, verify_all: bool = False) -> None:
        assert segment.stored is not None
        self._shard = segment.video
        self._place = segment.stored
        self._checksums = checksums
        self._verified: set[int] = set()
        self._verify([(0, 1)])
        self._verify([(0, self._place.size if verify_all else self._header_size())])
        super().__init__(segment)

    def stream_frames(self, times: Iterable[float], canvas: Canvas) -> Iterator[np.ndarray]:
        return super().stream_frames(map(self._verify_frame, times), canvas)

    def waveform(self, start: float, end: float, rate: int = SAMPLE_RATE) -> np.ndarray | None:
        if self.picture.audio:
            self._verify_sound((start, end))
        return super().waveform(start, end, rate)

    def stream_waveforms(self, windows: Iterable[Span], rate: int) -> Generator[np.ndarray, None, None]:
        return super().stream_waveforms(map(self._verify_sound, windows), rate)

    def _verify_frame(self, time: float) -> float:
        self._verify_packets(self.picture.video, time, time)
        return time

    def _verify_sound(self, window: Span) -> Span:
        start, end = window
        self._verify_packets(self.picture.audio, start - SOUND_MARGIN, end + SOUND_MARGIN)
        return window

    def _header_size(self) -> int:
        """An MP4 box starts with its size. The first names the format, and the second is the index."""
        start = self._read_block(0)
        first = int.from_bytes(start[:4])
        return first + int.from_bytes(start[first : first + 4]) + 16  # and the media box's own header

    def _verify_packets(self, stream: Any, start: float, end: float) -> None:
        self._verify(packets_between(stream, start, end))

    def _verify(self, byte_ranges: Iterable[tuple[int, int]]) -> None:
        blocks: set[int] = set()
        for position, size in byte_ranges:
            last = min(position + size, self._place.size) - 1
            blocks.update(range(position // BLOCK_BYTES, last // BLOCK_BYTES + 1))
        for block in sorted(blocks - self._verified):
            if zlib.crc32(self._read_block(block)) != self._checksums[block]:
                raise self._error("it is damaged; the same `tvlt-fast prepare` repairs it")
        self._verified |= blocks

    def _read_block(self, block: int) -> bytes:
        size = min(BLOCK_BYTES, self._place.size - block * BLOCK_BYTES)
        try:
            data = read_part(self._shard, (self._place.offset, self._place.size), block * BLOCK_BYTES, size)
        except OSError as error:
            raise self._error(error.strerror or str(error)) from error
        if len(data) < size:
            raise self._error("the file has been cut short")
        return data

    def _error(self, reason: str) -> MediaError:
        return MediaError(f"{self._shard} at byte {self._place.offset}", reason)


class IndexedSegment(OpenSegment):
    """A stored row's times and windows, from the index alone. It cannot decode."""

    def __init__(self, manifest: Manifest, row: int) -> None:
        segment = manifest.segment(row)
        assert segment.stored is not None
        self._stored = segment.stored
        self.has_sound = manifest.cell(row, "shard_has_sound")
        self.has_picture = manifest.cell(row, "shard_has_picture") is not False  # older shards have no such column
        self._files = contextlib.ExitStack()
        self.is_still = segment.stored.frame_period == 0
        self.start = segment.start
        self.end = segment.end or segment.stored.seconds
        if manifest.url:  # where a look at the shard would cost as much as the clip
            return
        try:
            size = os.path.getsize(segment.video)
        except OSError as error:
            raise MediaError(segment.video, error.strerror or str(error)) from error
        if size < segment.stored.offset + segment.stored.size:
            raise MediaError(segment.video, "the file has been cut short")
