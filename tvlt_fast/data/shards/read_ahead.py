"""Asks object storage ahead of time for just those bytes of a stored row that a window needs.

A stored video has its sound in one place and its frames in another, and only its header says where. So a long row takes
two rounds: first its header, and once that has come, the packets.
"""

from ...batch import Needs
from ...media.segment import OpenSegment, Segment
from ...media.sound import Span
from ...remote.blocks import RemoteFile
from .shard_segment import BLOCK_BYTES, SOUND_MARGIN, packets_between

WHOLE_BYTES = 2**21  # a row of up to this size costs less in one request than in three
HEADER_BYTES_A_SECOND = 64  # generous: a packet takes at most 12, and a second has about four packets
MARGIN_BYTES = 2**15  # FFmpeg reads this much at once


def is_fetched_whole(segment: Segment) -> bool:
    assert segment.stored is not None
    return segment.stored.size <= WHOLE_BYTES


def request_header(segment: Segment) -> None:
    """Start fetching the header and the first packet after it, or all of a short row."""
    assert segment.stored is not None
    header = round(HEADER_BYTES_A_SECOND * segment.stored.seconds) + BLOCK_BYTES
    _request(segment, 0, segment.stored.size if is_fetched_whole(segment) else header)


def request_window(segment: Segment, opened: OpenSegment, window: Span, needs: Needs) -> None:
    assert segment.stored is not None
    start, end = window
    packets = []
    if needs.frames and opened.picture.video:
        packets += packets_between(opened.picture.video, start, end)
    if needs.sound and opened.picture.audio:
        seek = start - SOUND_MARGIN - segment.stored.frame_period  # a seek lands on a frame
        packets += packets_between(opened.picture.audio, seek, end + 2 * SOUND_MARGIN)
    runs: list[list[int]] = []
    for position, size in sorted(packets):
        if runs and position - runs[-1][1] < 4 * BLOCK_BYTES:
            runs[-1][1] = position + size
        else:
            runs.append([position, position + size])
    for first, last in runs:
        _request(segment, first, last)


def _request(segment: Segment, start: int, stop: int) -> None:
    """Widen it to the blocks that have checksums, which are read whole."""
    stop += MARGIN_BYTES
    RemoteFile(*segment.place_of(segment.video)).request(start - start % BLOCK_BYTES, stop + -stop % BLOCK_BYTES)
