"""Which frame is on screen at a time, and decoding as little as possible to get it."""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from .container import Container
from .demuxing import BEFORE_START, ever_earlier, packets_of
from .picture import SQUARE, Canvas, Framing
from .regions import Region

SEEK_GAP = 10.0  # seconds between two wanted frames beyond which a seek beats reading on
STRETCH = 60.0  # seconds of packets held in memory at once, unless key frames are further apart
EMPTY_PACKET = 32  # bytes; one this small says that the picture stays as it is
PREDICTED = (PictureType.P, PictureType.B, PictureType.S)
DAMAGED = "a frame is damaged"


@dataclasses.dataclass(frozen=True)
class Run:
    """Packets in decoding order from a key frame on, and the timestamp of the frame shown at each wanted time."""

    packets: list[Any]
    shown: list[int]


class _PlanFails(Exception):
    """The packets did not give the frames that their timestamps and flags promised."""


def read_frames(
    file: Container, times: Sequence[float], canvas: Canvas = SQUARE, regions: Sequence[Region] = ()
) -> np.ndarray:
    """Decode uint8 [len(times), 3, height, width], for times in rising order."""
    return stack_frames(stream_frames(file, times, canvas, regions), len(times), canvas)


def stack_frames(pictures: Iterable[np.ndarray], count: int, canvas: Canvas) -> np.ndarray:
    """Stack pictures as they come; np.stack would hold a second copy of them all."""
    frames = np.empty((count, 3, canvas.height, canvas.width), np.uint8)
    for place, picture in enumerate(pictures):
        frames[place] = picture
    return frames


def stream_frames(
    file: Container, times: Iterable[float], canvas: Canvas, regions: Sequence[Region] = ()
) -> Iterator[np.ndarray]:
    """Yield `read_frames` one at a time. Nothing else may read from the file until the last has been taken."""
    framing = Framing(file, canvas, regions)
    shown = None
    for frame in _frames_at(file, times):
        if frame is not shown:
            picture = framing.picture(frame)
            shown = frame
        yield picture


def _frames_at(file: Container, times: Iterable[float]) -> Iterator[Any]:
    if file.is_still:
        decoder = file.decoder(file.video)
        frame = next((frame for packet in packets_of(file.av, [file.video]) for frame in decoder.decode(packet)), None)
        if frame is None:
            raise file.error("its picture does not decode")
        if frame.is_corrupt:
            raise file.error(DAMAGED)
        yield from (frame for _time in times)
        return
    for stretch in stretches(file, times):
        runs = plan_runs(file, stretch) or []
        done = 0
        with contextlib.suppress(_PlanFails):
            for run in runs:
                for frame in _decode_run(file, run):
                    done += 1
                    yield frame
        # Not every packet is one frame: some are fields, and some are never shown. Nor is every key frame a start.
        if done < len(stretch):
            yield from _decode_everything(file, stretch[done:])


def stretches(file: Container, times: Iterable[float]) -> Iterator[list[float]]:
    """Group the times that are planned together. Groups part at key frames only, so nothing is decoded twice."""
    stretch: list[float] = []
    for time in times:
        if not stretch:
            began = time
        elif time - stretch[-1] > SEEK_GAP or time - began > STRETCH:
            earlier = bisect.bisect_left(_allowing_for_rounding(file, stretch), key_frame_by(file, time))
            if earlier:
                yield stretch[:earlier]
            stretch = stretch[earlier:]
            began = time
        stretch.append(time)
    yield stretch


def key_frame_by(file: Container, time: float) -> float:
    """Find the time of the last key frame at or before `time`."""
    (time,) = _allowing_for_rounding(file, [time])
    packet = next(file.packets_from(file.video, time), None)
    return time if packet is None else file.seconds(file.video, file.stamp(packet) or 0)


def _allowing_for_rounding(file: Container, times: Iterable[float]) -> list[float]:
    """Matroska rounds timestamps to milliseconds; a frame due exactly at a wanted time must still count."""
    slack = min(float(file.video.time_base), 1e-3) + 1e-6
    return [time + slack for time in times]


def plan_runs(file: Container, times: Sequence[float]) -> list[Run] | None:
    """Choose frames from the packets' timestamps, without decoding; None where those cannot be trusted."""
    if not file.has_display_times:
        return None
    stream = file.video
    times = _allowing_for_rounding(file, times)
    packets: list[Any] = []
    for packet in file.packets_from(stream, times[0]):
        if packet.pts is None:
            return None
        if packet.dts is not None and file.seconds(stream, packet.dts) > times[-1] and packets:
            break  # no frame is shown before it is decoded
        packets.append(packet)

    displayed = [at for at, packet in enumerate(packets) if not packet.is_discard]
    by_time = sorted((file.seconds(stream, packets[at].pts), at) for at in displayed)
    keys = [at for at, packet in enumerate(packets) if packet.is_keyframe]
    spans: list[tuple[int, int, list[int]]] = []
    for time in times:
        earlier = bisect.bisect(by_time, time, key=lambda pair: pair[0])
        if earlier == 0:
            return None
        at = by_time[earlier - 1][1]
        # In an open group of pictures, a frame shown before its key frame depends on the group before.
        earlier_keys = (keys[place] for place in reversed(range(bisect.bisect(keys, at))))
        key = next((key for key in earlier_keys if packets[key].pts <= packets[at].pts), 0)
        first, last, shown = spans.pop() if spans and key <= spans[-1][1] + 1 else (key, at, [])
        shown.append(packets[at].pts)
        spans.append((first, max(last, at), shown))
    return [Run(packets[first : last + 1], shown) for first, last, shown in spans]


def is_clean_start(decoder: Any, frame: Any) -> bool:
    """Whether the first frame after a seek is whole. Most decoders would build it on grey; H.264's holds it back."""
    return frame.key_frame or frame.pict_type not in PREDICTED or decoder.name == "h264"


def _decode_run(file: Container, run: Run) -> Iterator[Any]:
    """Each wanted frame as soon as it is ready, so that only one is held at a time."""
    decoder = file.decoder(file.video)
    decoder.flush_buffers()
    waiting = collections.deque(run.shown)
    start = run.packets[0].pts
    needed = {start, *run.shown}
    has_started = False
    for packet in [*run.packets, None]:
        # libdav1d would take this setting for good, when it is opened by the first packet.
        skippable = decoder.is_open and packet is not None and packet.pts not in needed
        decoder.skip_frame = "NONREF" if skippable else "DEFAULT"
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if has_started:
                raise
            raise _PlanFails from error
        for frame in frames:
            has_started = has_started or is_clean_start(decoder, frame)
            if has_started and frame.is_corrupt:  # it is wanted, or a wanted one is built on it
                raise file.error(DAMAGED)
            while has_started and waiting and waiting[0] == frame.pts:
                waiting.popleft()
                yield frame
    if waiting:
        raise _PlanFails


def _decode_everything(file: Container, times: Sequence[float]) -> Iterator[Any]:
    """Decode each frame from a clean start on, and keep the last that is due by each time."""
    waiting = collections.deque(_allowing_for_rounding(file, times))
    current = None
    is_damaged = False  # or built on a frame that is
    for due, frame in itertools.chain(_frames_from_before(file, waiting[0]), [(math.inf, None)]):
        while current is not None and waiting and waiting[0] < due:
            if is_damaged:
                raise file.error(DAMAGED)
            waiting.popleft()
            yield current
        if frame is None or not waiting:
            return
        current = frame
        is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)


def _frames_from_before(file: Container, time: float) -> Iterator[tuple[float, Any]]:
    """Goes back until the first whole frame is due by `time`."""
    for earlier in ever_earlier(time):
        frames = _timed_frames(file, earlier, time)
        first = next(frames, None)
        at_start = earlier < BEFORE_START
        if first is not None and (first[0] <= time or (at_start and first[0] <= _lead(file))):
            return itertools.chain([first], frames)
        if at_start:
            break
    raise file.error(f"no frame decodes at {time:.2f} s")


def _period(file: Container) -> float:
    return float(1 / (file.video.guessed_rate or 25))


def _lead(file: Container) -> float:
    """How far a packet's time may be from that of the frame that it releases."""
    return (file.video.codec_context.reorder_depth + 4) * _period(file)


def _timed_frames(file: Container, start: float, latest_start: float) -> Iterator[tuple[float, Any]]:
    """Frames in display order, with their times, which are inferred where the file has none.

    They begin with the first whole one from about `start` on; there are none if that is after `latest_start`.
    """
    stream = file.video
    decoder = file.decoder(stream)
    period = _period(file)
    lead = _lead(file)
    packets = file.packets_from(stream, max(start - lead, 0))
    decoder.flush_buffers()
    decoder.skip_frame = "DEFAULT"
    due = None
    fruitless = 0  # packets, later than the last frame, that have given none
    for packet in itertools.chain(packets, [None]):
        stamp = None if packet is None else file.stamp(packet)
        packet_due = None if stamp is None else file.seconds(stream, stamp)
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            if due is not None or start < BEFORE_START:
                raise
            frames = []
        for frame in frames:
            if due is None and not is_clean_start(decoder, frame):
                continue
            if file.has_display_times and frame.pts is not None:
                due = file.seconds(stream, frame.pts)
            elif frame.dts is not None:  # a frame is due when the packet that releases it is, less the decoder's delay
                due = file.seconds(stream, frame.dts) - stream.codec_context.reorder_depth * period
            else:
                due = 0.0 if due is None else due + period
            fruitless = 0
            yield due, frame
        if packet is None or packet_due is None:
            continue
        if due is None:
            fruitless += packet_due > latest_start
        else:
            fruitless += packet_due > due and packet.size > EMPTY_PACKET
        if fruitless > 2 * lead / period:
            if due is None:
                return
            raise file.error(f"no frame decodes after {due:.2f} s")
