"""A window of a file's sound: mono, resampled, and placed on the file's clock by its timestamps."""

import contextlib
import gc
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np

from .container import Container

SAMPLE_RATE = 44_100
LEAD_IN = 0.25  # seconds that a decoder needs before its output is exact
MARGIN = 0.02  # seconds beyond the window that the resampler's filter reaches into
MAX_JITTER = 0.03  # timestamps further than this from the running count mean a gap or an overlap
BLOCK = 2**16  # samples that are converted at once
MAX_LOST = 0.25, 0.05  # so many seconds, or this share of the window if that is more, may fail to decode
CANCELLED = 0.1  # of the energy that the mean of unrelated channels would have
MIN_JUDGED = 256  # samples, below which channels may cancel by chance
SELF_SYNCHRONISING = ("mp3", "mp2", "ac3", "eac3")  # codecs whose frames are found by their first bytes
MAX_FRAME_BYTES = 4096

Span = tuple[float, float]  # start and end, in seconds


class _Decoded(NamedTuple):
    """What one packet gave."""

    due: float | None
    frames: list[tuple[float | None, Any]] | None  # each with its time; None if the packet is damaged
    lost_seconds: float = 0.0


def read_waveform(file: Container, start: float, end: float, rate: int = SAMPLE_RATE) -> np.ndarray:
    """Decode float32 samples. Where the track starts late or has a gap, there is silence."""
    return _waveform(file, _decode_from(file, start - LEAD_IN), start, end, rate)


def stream_waveforms(file: Container, windows: Iterable[Span], rate: int) -> Iterator[np.ndarray]:
    """Yield `read_waveform` of windows in rising order, decoding a packet that several share only once.

    Nothing else may read from the file until the last has been taken.
    """
    last_end = -math.inf
    for start, end in windows:
        if start > last_end - LEAD_IN:  # a new decoder gives the very noise that it gives `read_waveform`
            held: list[_Decoded] = []
            unread = _decode_from(file, start - LEAD_IN)
        before = [at for at, packet in enumerate(held) if packet.due is not None and packet.due <= start - LEAD_IN]
        del held[: max(before, default=0)]
        yield _waveform(file, itertools.chain(list(held), _keeping(unread, held)), start, end, rate)
        last_end = end


def _keeping(packets: Iterator[_Decoded], held: list[_Decoded]) -> Iterator[_Decoded]:
    for packet in packets:
        held.append(packet)
        yield packet


def _waveform(file: Container, packets: Iterator[_Decoded], start: float, end: float, rate: int) -> np.ndarray:
    waveform = np.zeros(max(round((end - start) * rate), 1), np.float32)
    frames = _frames_of_window(file, packets, start - LEAD_IN, end + MARGIN)
    for at, samples in _placed_blocks(frames, start, rate):
        first = max(at, 0)
        last = min(at + len(samples), len(waveform))
        if first < last:
            waveform[first:last] = samples[first - at : last - at]
            if not np.isfinite(waveform[first:last]).all():
                raise file.error("its sound has samples that are not numbers")
    return waveform


def _placed_blocks(frames: Iterator[Any], start: float, rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Mono samples, each block with its place from `start`. A gap or a new format begins a new count."""
    converter = _Converter(rate, 0)
    expected = start - LEAD_IN
    kind = None
    try:
        for due, frame in frames:
            if frame is None:  # some sound was lost, so the next timestamp counts, however near it is
                kind = None
                continue
            due = expected if due is None else due
            seconds = frame.samples / frame.sample_rate
            if kind is None and due + seconds < start - MARGIN:  # what a decoder gives of its lead-in varies
                expected = due + seconds
                continue
            its_kind = frame.sample_rate, frame.format.name, frame.layout.name
            if its_kind != kind or abs(due - expected) > MAX_JITTER:
                yield converter.finish()
                converter = _Converter(rate, round((due - start) * rate))
                expected = due
                kind = its_kind
            expected += seconds
            if converter.add(frame) >= BLOCK:
                yield converter.convert()
        yield converter.finish()
    finally:
        converter.close()


def _frames_of_window(file: Container, packets: Iterator[_Decoded], start: float, end: float) -> Iterator[Any]:
    """Each frame with its time, and no frame for a packet that is damaged. Raises if too many are."""
    has_sound = False
    lost = []
    for due, frames, lost_seconds in packets:
        yield from frames or []  # even beyond the end, as a decoder may lag by a packet
        if due is not None and due >= end + LEAD_IN:
            break
        if frames is None:
            lost.append((start if due is None else due, lost_seconds))
            yield due, None
        has_sound = has_sound or bool(frames)
    seconds = sum(length for _, length in lost)
    if lost and (not has_sound or seconds > max(MAX_LOST[0], MAX_LOST[1] * (end - start))):
        raise file.error(f"its sound is damaged from {max(lost[0][0], 0):.2f} s on")
    file.lost_sound += [(time, length) for time, length in lost if time >= start + LEAD_IN]


def _decode_from(file: Container, start: float) -> Iterator[_Decoded]:
    stream = file.audio
    decoder = file.fresh_audio_decoder()

    def timed(frames: list[Any]) -> list[tuple[float | None, Any]]:
        return [(None if frame.pts is None else file.seconds(stream, frame.pts), frame) for frame in frames]

    example = b""  # the first packet that decodes
    for due, packet in _packets_from(file, start):
        frames = _decode_packet(decoder, packet, example)
        if frames is not None:
            if frames and not example:
                example = bytes(packet)
            yield _Decoded(due, timed(frames))
        elif packet.is_corrupt and (packet.pos or 0) + packet.size >= file.size:
            break  # the file is cut short, which is reported as that
        else:
            yield _Decoded(due, None, float((packet.duration or 0) * stream.time_base))
    yield _Decoded(None, timed(decoder.decode(None)))


def _packets_from(file: Container, start: float) -> Iterator[tuple[float | None, Any]]:
    """With their times, from the last that is due by `start`."""
    before = []
    for packet in file.packets_from(file.audio, start):
        due = None if packet.pts is None else file.seconds(file.audio, packet.pts)
        if due is not None and due <= start:  # the seek lands on a video key frame, which may be seconds early
            before = [(due, packet)]
            continue
        yield from before
        before = []
        yield due, packet
    yield from before


def _decode_packet(decoder: Any, packet: Any, example: bytes) -> list[Any] | None:
    """None if it is damaged."""
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError:
        frames = None
    if frames or not example or decoder.codec.canonical_name not in SELF_SYNCHRONISING:
        return frames
    for data in _possible_frames(bytes(packet), example):
        part = av.Packet(len(data))
        part.update(data)
        part.pts = packet.pts
        with contextlib.suppress(av.FFmpegError):
            return decoder.decode(part)
    return frames


def _possible_frames(data: bytes, example: bytes) -> Iterator[bytes]:
    """FFmpeg leaves junk, such as the tag of a file that was joined on, in one packet with the frame next to it."""
    sync = example[:2]
    longest = len(example) + 2  # frames differ by their padding
    if data.startswith(sync):
        if len(data) > longest:
            yield data[:longest]
        return
    tail = data[-MAX_FRAME_BYTES:]
    at = tail.rfind(sync)
    while at >= 0:
        yield tail[at:]
        at = tail.rfind(sync, 0, at)


class _Converter:
    """Turns unbroken sound of one format into mono at `rate`, block by block, so that little is held at once."""

    def __init__(self, rate: int, at: int) -> None:
        self._queue = av.AudioFifo()
        self._resampler = av.AudioResampler("flt", rate=rate, threads=1)
        self._at = at
        self._signs: np.ndarray | None = None

    def add(self, frame: Any) -> int:
        """Returns how many samples are waiting."""
        frame.pts = None
        self._queue.write(frame)
        return self._queue.samples

    def convert(self, is_last: bool = False) -> tuple[int, np.ndarray]:
        """The place of the samples, and the samples."""
        parts = self._resampler.resample(self._queue.read()) if self._queue.samples else []
        if is_last:
            parts += filter(None, self._resampler.resample(None))
        blocks = [part.to_ndarray().reshape(-1, part.layout.nb_channels) for part in parts]
        samples = self._mixed(np.concatenate(blocks)) if blocks else np.zeros(0, np.float32)
        self._at += len(samples)
        return self._at - len(samples), samples

    def finish(self) -> tuple[int, np.ndarray]:
        with contextlib.closing(self):
            return self.convert(is_last=True)

    def close(self) -> None:
        """Free the resampler's buffers now. PyAV's filter graph has cycles, so they would wait for a collection."""
        graphs = [held for held in gc.get_referents(self._resampler) if isinstance(held, av.filter.Graph)]
        for held in gc.get_referents(*graphs):
            if isinstance(held, dict | list):
                held.clear()

    def _mixed(self, interleaved: np.ndarray) -> np.ndarray:
        """The plain mean of the channels, as the authors took it; FFmpeg's own downmix weights them.

        Where that leaves next to nothing, as with a microphone wired in reverse, the opposed channels are inverted.
        """
        channels = interleaved.shape[1]
        if channels == 1:
            return interleaved[:, 0]
        mean = interleaved @ np.full(channels, 1 / channels, np.float32)
        if len(mean) >= MIN_JUDGED:
            cancels = np.vdot(mean, mean) < CANCELLED * np.vdot(interleaved, interleaved) / channels**2
            self._signs = _polarities(interleaved) if cancels else None
        return mean if self._signs is None else interleaved @ (self._signs / channels)


def _polarities(interleaved: np.ndarray) -> np.ndarray:
    """Against the first of the loud channels, so that the choice does not flip from block to block."""
    products = interleaved.T @ interleaved
    energies = products.diagonal()
    reference = np.argmax(energies >= energies.max() / 4)
    return np.where(products[reference] < 0, -1, 1).astype(np.float32)


def mono(frame: Any, rate: int) -> np.ndarray:
    converter = _Converter(rate, 0)
    converter.add(frame)
    return converter.finish()[1]
