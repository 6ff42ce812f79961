"""A window of a file's sound: mono, resampled, and placed on the file's clock by its timestamps."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from .container import Container

SAMPLE_RATE = 44_100
LEAD_IN = 0.25  # seconds that a decoder needs before its output is exact
MARGIN = 0.02  # seconds beyond the window that the resampler's filter reaches into
MAX_JITTER = 0.03  # timestamps further than this from the running count mean a gap or an overlap


def read_waveform(file: Container, start: float, end: float, rate: int = SAMPLE_RATE) -> np.ndarray:
    """float32 samples. Where the track has nothing, because it starts late or has a gap, there is silence."""
    waveform = np.zeros(max(round((end - start) * rate), 1), np.float32)
    for time, piece in _unbroken_pieces(file, start - LEAD_IN, end + MARGIN):
        samples, at = mono(piece, rate), round((time - start) * rate)
        first, last = max(at, 0), min(at + len(samples), len(waveform))
        if first < last:
            waveform[first:last] = samples[first - at : last - at]
    if not np.isfinite(waveform).all():
        raise file.error("its sound has samples that are not numbers")
    return waveform


def _unbroken_pieces(file: Container, start: float, end: float) -> Iterator[tuple[float, Any]]:
    """Each stretch of one format without a gap, as one frame, with its time."""
    queue, time, expected, kind = av.AudioFifo(), 0.0, start, None
    for frame in _decode(file, start, end):
        due = expected if frame.pts is None else file.seconds(file.audio, frame.pts)
        its_kind = frame.sample_rate, frame.format.name, frame.layout.name
        if its_kind != kind or abs(due - expected) > MAX_JITTER:
            if queue.samples:
                yield time, queue.read()
            queue, time, expected, kind = av.AudioFifo(), due, due, its_kind
        frame.pts = None
        queue.write(frame)
        expected += frame.samples / frame.sample_rate
    if queue.samples:
        yield time, queue.read()


def _decode(file: Container, start: float, end: float) -> Iterator[Any]:
    stream, decoder, skipped = file.audio, file.decoder(file.audio), None
    for packet in file.packets_from(stream, start):
        due = None if packet.pts is None else file.seconds(stream, packet.pts)
        if due is not None and due <= start:  # the seek lands on a video key frame, which may be seconds early
            skipped = packet
            continue
        if packet.is_corrupt or (due is not None and due >= end + LEAD_IN):
            break
        for each in filter(None, (skipped, packet)):
            yield from decoder.decode(each)
        skipped = None
    for each in [skipped, None] if skipped else [None]:
        yield from decoder.decode(each)


def mono(piece: Any, rate: int) -> np.ndarray:
    """The plain mean of the channels, as the authors took it; FFmpeg's own downmix weights them."""
    resampler = av.AudioResampler("flt", rate=rate, threads=1)
    parts = [*resampler.resample(piece), *resampler.resample(None)]
    if not parts:
        return np.zeros(0, np.float32)
    channels = piece.layout.nb_channels
    interleaved = np.concatenate([part.to_ndarray().reshape(-1, channels) for part in parts])
    return interleaved[:, 0] if channels == 1 else interleaved @ np.full(channels, 1 / channels, np.float32)
