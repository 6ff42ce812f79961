"""A segment as a small MP4 that is cheap to decode: a few cropped JPEG frames a window, and lossless mono sound."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np

from ...media.encode import VideoWriter
from ...media.picture import Canvas
from ...media.segment import OpenSegment, ShardEntry
from ...media.sound import SAMPLE_RATE

SOUND_PIECE, FRAME_PIECE = 120 * SAMPLE_RATE, 32  # held in memory at once
JPEG_QUALITY = {"qmin": "3", "qmax": "3", "flags": "+qscale", "global_quality": "354"}  # 3 on FFmpeg's scale
FrameSource = Callable[[OpenSegment, list[float]], np.ndarray]  # the frames at those times, on the layout's canvas


@dataclasses.dataclass(frozen=True)
class ShardLayout:
    canvas: Canvas
    window_samples: int
    frames: int  # kept for each window, or for the whole of a shorter segment


class _TooLoud(Exception):
    """Lossy codecs decode to peaks above 1, which 16 bits would clip."""


def transcode(
    segment: OpenSegment,
    path: Path,
    layout: ShardLayout,
    frames_at: FrameSource,
    progress: Callable[[], None],
    speech: np.ndarray | None = None,
) -> ShardEntry:
    """Write the segment to `path`, calling `progress` after each piece. Any `speech` replaces its own sound."""
    gain = 1.0
    while True:
        try:
            seconds, period = _write(segment, path, layout, frames_at, progress, speech, gain)
            return ShardEntry(0, path.stat().st_size, seconds, period, gain)
        except _TooLoud as error:
            gain = 0.5 ** math.ceil(math.log2(1.25 * error.args[0]))


def _write(
    segment: OpenSegment,
    path: Path,
    layout: ShardLayout,
    frames_at: FrameSource,
    progress: Callable[[], None],
    speech: np.ndarray | None,
    gain: float,
) -> tuple[float, float]:
    length = segment.end - segment.start
    samples = max(round(length * SAMPLE_RATE), 1) if speech is None else len(speech)
    period = Fraction(min(samples, layout.window_samples), layout.frames * SAMPLE_RATE)
    seconds = Fraction(samples, SAMPLE_RATE)
    # Under speech of another length, the frames are spread over the speech.
    step = float(period) * (1 if speech is None else length / seconds)
    count = math.ceil(seconds / period) if segment.has_picture else 0
    times = [0.0] if segment.is_still else [segment.start + i * step for i in range(count)]
    with VideoWriter(path, "mp4", movflags="faststart") as writer:
        rate = Fraction(1) if segment.is_still else 1 / period
        if segment.has_picture:
            writer.add_video("mjpeg", (layout.canvas.width, layout.canvas.height), rate, "yuvj420p", **JPEG_QUALITY)
        if speech is not None or segment.sound:  # first, so that little work is lost if it is too loud
            writer.add_audio("flac", frame_size="16384")
            for at in range(0, samples, SOUND_PIECE):
                until = min(at + SOUND_PIECE, samples)
                start = segment.start + at / SAMPLE_RATE
                end = segment.start + until / SAMPLE_RATE
                piece = segment.waveform(start, end) if speech is None else speech[at:until]
                assert piece is not None
                peak = float(np.abs(piece).max())
                if peak * gain > 1:
                    raise _TooLoud(peak)
                writer.write_sound(gain * piece)
                progress()
        for at in range(0, len(times), FRAME_PIECE):
            for frame in frames_at(segment, times[at : at + FRAME_PIECE]):
                writer.write_frame(frame.transpose(1, 2, 0))
            progress()
    return float(seconds), 0.0 if segment.is_still else float(period)
