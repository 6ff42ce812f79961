"""The timestamps of an MPEG transport or program stream, read from its PES headers at the speed of the disk.

A clock can jump anywhere and moves all that follows, so no sample of the file rules a jump out. Demuxing it all
takes several times as long as this.
"""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .clock import MAX_STEP_BACK, MAX_STEP_FORWARD

BLOCK = 2**19  # bytes, which stay in the processor's cache
HEADER = 19  # bytes from a start code to the end of the second timestamp
TICKS = 90_000  # a second
WRAP = 2**33
# A video packet starts with 00 00 01 and one of E0 to EF, which no video codec's own data may hold.
START_END, START_END_MASK = 0xE001, 0xF0FF  # its last two bytes, little-endian


def has_one_clock(path: Path) -> bool:
    """False too where that takes a demuxer to tell: with several programmes, few timestamps or MPEG-1's headers."""
    stamps = []
    with _not_as_a_hang(), path.open("rb") as file:
        for offset in range(0, path.stat().st_size, BLOCK):
            file.seek(offset)
            stamps.append(_stamps_in(file.read(BLOCK + HEADER - 1)))
    steps = np.diff(np.concatenate(stamps))
    seconds = ((steps + WRAP // 2) % WRAP - WRAP // 2) / TICKS
    if not len(seconds) or np.median(seconds) > MAX_STEP_BACK:  # a step back could hide between two
        return False
    return bool(seconds.min() >= -MAX_STEP_BACK and seconds.max() <= MAX_STEP_FORWARD)


def _stamps_in(data: bytes) -> np.ndarray:
    """The time of decoding in each whole header of a video packet that has one (ISO/IEC 13818-1, 2.4.3.6)."""
    if len(data) < HEADER:
        return np.zeros(0, np.int64)
    pairs = [np.frombuffer(data, "<u2", (len(data) - HEADER - phase) // 2 + 1, 2 + phase) for phase in (0, 1)]
    found = [2 * np.flatnonzero(own & START_END_MASK == START_END) + phase for phase, own in enumerate(pairs)]
    starts = np.sort(np.concatenate(found))
    headers = np.frombuffer(data, np.uint8)[starts[:, None] + np.arange(HEADER)].astype(np.int64)
    headers = headers[~headers[:, :2].any(1)]
    headers = headers[(headers[:, 6] >> 6 == 2) & (headers[:, 7] >> 7 == 1)]  # MPEG-2's marker, and a time of display
    has_decoding_time = headers[:, 7:8] & 0x40
    fields = np.where(has_decoding_time, headers[:, 14:19], headers[:, 9:14])
    return (fields & [0x0E, 0xFF, 0xFE, 0xFF, 0xFE]) @ [2**30, 2**23, 2**15, 2**8, 1] // 2  # less the marker bits


@contextlib.contextmanager
def _not_as_a_hang() -> Iterator[None]:
    """A loader's worker is ended by an alarm if a decoder holds it for long. A slow disk must not set that off."""
    is_guarded = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    seconds = signal.alarm(0) if is_guarded else 0
    try:
        yield
    finally:
        if seconds:
            signal.alarm(seconds)
