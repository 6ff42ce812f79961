"""Clocks that restart or jump, as in recordings that were joined byte by byte or taken from a broadcast.

The rules are the ffmpeg program's: a step back of over 0.1 s, or forward of over 10 s, is a new clock, and what
follows is played straight after what came before.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from .demuxing import packets_of

MAX_STEP_BACK = 0.1  # seconds
MAX_STEP_FORWARD = 10.0
SMALL_FILE = 2**19  # bytes, below which to read it all is as quick as to probe it
FIRST_PROBE = 2**16
PROBE_RATIO = 1.4  # a restart is then nearer to the probe after it than the start of the file is to the probe before


@dataclasses.dataclass
class ClockRun:
    """Consecutive packets of one stream that are on one clock. Times are that clock's, in seconds."""

    first_byte: int
    last_byte: int
    start: float
    end: float
    is_after_gap: bool = False
    key_frames: list[tuple[float, int]] = dataclasses.field(default_factory=list)  # each one's time and byte
    shift: float = 0.0  # what puts it on the first span's clock

    def shared_bytes(self, other: "ClockRun") -> int:
        """Count the bytes that the two share; negative if they lie apart."""
        return min(self.last_byte, other.last_byte) - max(self.first_byte, other.first_byte)


class Splices:
    """Puts every packet of a file with several clocks on the first of them."""

    def __init__(self, spans: dict[int, list[ClockRun]], main: int) -> None:
        self._spans = spans
        self._key_frames = [(time + span.shift, byte) for span in spans[main] for time, byte in span.key_frames]
        self.end = spans[main][-1].end + spans[main][-1].shift

    def byte_before(self, time: float) -> int:
        """Where to read from, so as to meet a key frame at or before `time`."""
        earlier = bisect.bisect(self._key_frames, (time, math.inf))
        return self._key_frames[earlier - 1][1] if earlier > 1 else 0

    def restamped(self, stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
        spans = self._spans.get(stream.index)
        ticks_a_second = float(1 / stream.time_base)
        span = None
        for packet in packets:
            if spans and packet.pos is not None:  # only the first packet of a block has a place
                place = bisect.bisect(spans, packet.pos, key=lambda span: span.first_byte)
                span = spans[max(place - 1, 0)]
            if span is None:
                continue
            shift = round(span.shift * ticks_a_second)
            if packet.pts is not None:
                packet.pts = min(packet.pts, round(span.end * ticks_a_second) - (packet.duration or 0)) + shift
            if packet.dts is not None:
                packet.dts += shift
            yield packet


def find_splices(demuxer: Any, streams: list[Any], may_jump: bool) -> Splices | None:
    """Read the whole file to find its clocks; None if it has one. The first of `streams` sets the pace.

    It moves the demuxer. Unless its clock `may_jump`, a step forward is only a pause.
    """
    main = streams[0]
    demuxer.seek(0, unsupported_byte_offset=True)
    spans = _read_spans(demuxer, streams)
    leading = spans.get(main.index, [])
    following = [span for index, own in spans.items() if index != main.index for span in own]
    for before, span in itertools.pairwise(leading):
        is_pause = span.is_after_gap and (
            not may_jump or any(_plays_through(sound, before, span) for sound in following)
        )
        span.shift = before.shift if is_pause else before.shift + before.end - span.start
    if not any(span.shift for span in leading):
        return None
    for span in following:
        span.shift = max(leading, key=span.shared_bytes).shift
    return Splices(spans, main.index)


def _plays_through(sound: ClockRun, before: ClockRun, after: ClockRun) -> bool:
    """The picture then only stood still, and the clock went on."""
    is_there = sound.first_byte < after.first_byte and sound.last_byte > before.last_byte
    return is_there and sound.start < (before.end + after.start) / 2 < sound.end


def never_restarts(demuxer: Any, stream: Any, size: int) -> bool:
    """Tell whether time rises through the file, at a few dozen places. False if it is too small to tell."""
    if size < SMALL_FILE:
        return False
    growing = (round(FIRST_PROBE * PROBE_RATIO**power) for power in itertools.count())
    places = [0, *itertools.takewhile(lambda byte: byte < size, growing)]
    places += [size - (size >> power) for power in range(2, 12, 2)]
    probes = sorted(set(filter(None, (_probe(demuxer, stream, byte) for byte in places))))
    steps = [time - last_time for (_, last_time), (_, time) in itertools.pairwise(probes)]
    return len(steps) >= 4 and min(steps) >= -MAX_STEP_BACK


def _probe(demuxer: Any, stream: Any, byte: int) -> tuple[int, float] | None:
    """The place and time of the first packet from `byte` on."""
    demuxer.seek(byte, unsupported_byte_offset=True)
    for packet in packets_of(demuxer, [stream]):
        if packet.pos is not None and packet.dts is not None:
            return packet.pos, float(packet.dts * stream.time_base)
    return None


def _read_spans(demuxer: Any, streams: list[Any]) -> dict[int, list[ClockRun]]:
    spans: dict[int, list[ClockRun]] = {}
    tick = {stream.index: float(stream.time_base) for stream in streams}
    last_due: dict[int, float] = {}
    delay: dict[int, float] = {}  # from the decoding of a span's first packet to its display
    # A program stream leaves out most display times. FFmpeg takes them from later packets, even across a join.
    is_guessed = demuxer.format.name == "mpeg"
    for packet in packets_of(demuxer, streams):
        if packet.dts is None:
            continue
        index = packet.stream_index
        due = packet.dts * tick[index]
        shown = due if packet.pts is None else packet.pts * tick[index]
        length = (packet.duration or 0) * tick[index]
        step = due - last_due.get(index, math.inf)
        is_gap = step > MAX_STEP_FORWARD + 2 * length
        if packet.pos is not None and (is_gap or step < -MAX_STEP_BACK):
            spans.setdefault(index, []).append(ClockRun(packet.pos, packet.pos, shown, shown, is_gap))
            delay[index] = shown - due
        if index not in spans:
            continue
        last_due[index] = due
        span = spans[index][-1]
        span.start = min(span.start, shown)
        span.end = max(span.end, (due + delay[index] if is_guessed else shown) + length)
        if packet.pos is not None:
            span.last_byte = packet.pos
            if packet.is_keyframe and index == streams[0].index:
                span.key_frames.append((shown, packet.pos))
    return spans
