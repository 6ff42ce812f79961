"""Which frame is on screen at a time, and decoding as little as possible to get it."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .container import Container
from .picture import SQUARE, Canvas, Framing

SEEK_GAP = 10.0  # seconds between two wanted frames beyond which a seek beats reading on
STRETCH = 60.0  # the most seconds of packets held in memory at once


@dataclasses.dataclass(frozen=True)
class Run:
    """Packets in decoding order from a key frame on, and the timestamp of the frame shown at each wanted time."""

    packets: list[Any]
    shown: list[int]


def read_frames(file: Container, times: Sequence[float], canvas: Canvas = SQUARE) -> np.ndarray:
    """uint8 [len(times), 3, height, width], for times in rising order."""
    framing, pictures = Framing(file, canvas), []
    for frame, repeats in itertools.groupby(_frames_at(file, times)):
        if frame.is_corrupt:
            raise file.error("a frame is damaged")
        pictures += [framing.picture(frame)] * len(list(repeats))
    return np.stack(pictures)


def _frames_at(file: Container, times: Sequence[float]) -> Iterator[Any]:
    decoder = file.decoder(file.video)
    if file.is_still:
        yield from _first(file, file.av.decode(file.video), len(times))
        return
    for stretch in stretches(times):
        runs = plan_runs(file, stretch)
        frames = [frame for run in runs or [] for frame in _decode_run(decoder, run)]
        # Not every packet is one frame: some are fields, and some are never shown.
        yield from frames if len(frames) == len(stretch) else _decode_everything(file, stretch)


def _first(file: Container, frames: Iterator[Any], count: int) -> list[Any]:
    if (frame := next(frames, None)) is None:
        raise file.error("its picture does not decode")
    return [frame] * count


def stretches(times: Sequence[float]) -> Iterator[list[float]]:
    stretch: list[float] = []
    for time in times:
        if stretch and (time - stretch[-1] > SEEK_GAP or time - stretch[0] > STRETCH):
            yield stretch
            stretch = []
        stretch.append(time)
    yield stretch


def _allowing_for_rounding(file: Container, times: Iterable[float]) -> list[float]:
    """Matroska rounds timestamps to milliseconds; a frame due exactly at a wanted time must still count."""
    slack = min(float(file.video.time_base), 1e-3) + 1e-6
    return [time + slack for time in times]


def plan_runs(file: Container, times: Sequence[float]) -> list[Run] | None:
    """Choose frames from the packets' timestamps, without decoding; None where those cannot be trusted."""
    if not file.has_display_times:
        return None
    stream, times = file.video, _allowing_for_rounding(file, times)
    packets: list[Any] = []
    for packet in file.packets_from(stream, times[0]):
        if packet.pts is None:
            return None
        if packet.dts is not None and file.seconds(stream, packet.dts) > times[-1] and packets:
            break  # no frame is shown before it is decoded
        packets.append(packet)

    by_time = sorted((file.seconds(stream, each.pts), at) for at, each in enumerate(packets) if not each.is_discard)
    keys = [at for at, each in enumerate(packets) if each.is_keyframe]
    spans: list[tuple[int, int, list[int]]] = []
    for time in times:
        if (earlier := bisect.bisect(by_time, time, key=lambda pair: pair[0])) == 0:
            return None
        at = by_time[earlier - 1][1]
        # In an open group of pictures, a frame shown before its key frame depends on the group before.
        key = max((key for key in keys if key <= at and packets[key].pts <= packets[at].pts), default=0)
        first, last, shown = spans.pop() if spans and key <= spans[-1][1] + 1 else (key, at, [])
        spans.append((first, max(last, at), [*shown, packets[at].pts]))
    return [Run(packets[first : last + 1], shown) for first, last, shown in spans]


def _decode_run(decoder: Any, run: Run) -> list[Any]:
    decoder.flush_buffers()
    frames: dict[int, Any] = {}
    for packet in [*run.packets, None]:
        # libdav1d would take this setting for good, when it is opened by the first packet.
        skippable = decoder.is_open and packet is not None and packet.pts not in run.shown
        decoder.skip_frame = "NONREF" if skippable else "DEFAULT"
        frames |= {frame.pts: frame for frame in decoder.decode(packet) if frame.pts in run.shown}
    return [frames[stamp] for stamp in run.shown if stamp in frames]


def _decode_everything(file: Container, times: Sequence[float]) -> Iterator[Any]:
    """Decode each frame from a key frame on, and keep the last that is due by each time."""
    times, current = _allowing_for_rounding(file, times), None
    for due, frame in _timed_frames(file, times[0]):
        while current is not None and times and times[0] < due:
            times.pop(0)
            yield current
        if not times:
            return
        current = frame
    if current is None:
        raise file.error(f"no frame decodes at {times[0]:.2f} s")
    yield from [current] * len(times)


def _timed_frames(file: Container, time: float) -> Iterator[tuple[float, Any]]:
    """Frames in display order, with their times, which are inferred where the file has none."""
    stream, decoder = file.video, file.decoder(file.video)
    period = float(1 / (stream.guessed_rate or 25))
    # Without display times, a frame is due when the packet that releases it is, less the decoder's delay.
    delay = 0.0 if file.has_display_times else decoder.reorder_depth * period
    due = None
    for packet in itertools.chain(file.packets_from(stream, max(time - delay - 4 * period, 0)), [None]):
        for frame in decoder.decode(packet):
            if file.has_display_times and frame.pts is not None:
                due = file.seconds(stream, frame.pts)
            elif frame.dts is not None:
                due = file.seconds(stream, frame.dts) - decoder.reorder_depth * period
            else:
                due = 0.0 if due is None else due + period
            yield due, frame
