"""Choosing an open file's streams, and reading their packets."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from av.stream import Discard, Disposition

BEFORE_START = -1.0


def ever_earlier(time: float) -> Iterator[float]:
    """Yield `time`, then 1, 4, 16 and so on seconds before it. No packet lies below BEFORE_START."""
    yield time
    for power in itertools.count():
        yield time - 4**power


def read_only(demuxer: Any, wanted: Iterable[Any]) -> None:
    """Make the demuxer skip the data of all other streams."""
    indices = {stream.index for stream in wanted}
    for stream in demuxer.streams:
        stream.discard = Discard.default if stream.index in indices else Discard.all


def packets_of(demuxer: Any, streams: list[Any]) -> Iterator[Any]:
    """Yield packets, then an empty one a stream. PyAV's own generator leaks its buffer if it is dropped unclosed."""
    with contextlib.closing(demuxer.demux(streams=[stream.index for stream in streams])) as packets:
        yield from packets


def demux(demuxer: Any, stream: Any) -> Iterator[Any]:
    read_only(demuxer, [stream])
    return (packet for packet in packets_of(demuxer, [stream]) if packet.size)


def tags(stream: Any) -> set[tuple[str, str]]:
    return {(name.lower(), value) for name, value in stream.metadata.items()}


def preferred(streams: Any) -> Any:
    """Pick the stream that a player would: the one flagged as default, else the first."""
    return min(streams, key=lambda stream: not stream.disposition & Disposition.default, default=None)


def after_first_blocks(packets: Iterator[Any], count: int) -> Iterator[Any]:
    """Skip the packets of the first `count` blocks of the file that they come from."""
    blocks = set()
    for packet in packets:
        blocks.add(packet.pos)
        if len(blocks - {None}) > count:
            return itertools.chain([packet], packets)
    return packets
