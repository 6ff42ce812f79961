"""Many windows of one segment, decoded in one pass: no seek between them, and what they share is decoded once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import MediaError
from .frames import STRETCH
from .picture import Canvas
from .segment import OpenSegment

Span = tuple[float, float]  # start and end, in seconds
TOUCHING = 1e-6  # seconds; consecutive windows may lie this far apart through rounding


class Content(NamedTuple):
    frames: np.ndarray  # uint8 [frames, 3, height, width]
    waveform: np.ndarray | None


def unbroken_groups(windows: Sequence[Span]) -> Iterator[list[Span]]:
    """Windows that touch or overlap, and are few enough to be held in memory together."""
    group: list[Span] = []
    for start, end in windows:
        if group and (start > group[-1][1] + TOUCHING or end - group[0][0] > STRETCH):
            yield group
            group = []
        group.append((start, end))
    yield group


def read_group(
    segment: OpenSegment, windows: list[Span], frame_times: list[list[float]], canvas: Canvas, sample_rate: int | None
) -> list[Content | MediaError]:
    """For each of `unbroken_groups`' windows, what it would give by itself. With no `sample_rate`, no sound is read.

    Damage costs only the windows that it touches.
    """
    losses_before = _count_losses(segment)
    try:
        frames = _frames(segment, frame_times, canvas)
        waveforms = _waveforms(segment, windows, sample_rate)
        # How much lost sound is too much is judged for each window.
        if len(windows) == 1 or _count_losses(segment) == losses_before:
            return list(map(Content, frames, waveforms))
    except MediaError as error:
        if len(windows) == 1:
            return [error]
    return [
        read_group(segment, [window], [times], canvas, sample_rate)[0]
        for window, times in zip(windows, frame_times, strict=True)
    ]


def _count_losses(segment: OpenSegment) -> int:
    return len(segment.sound.lost_sound) if segment.sound else 0


def _frames(segment: OpenSegment, frame_times: list[list[float]], canvas: Canvas) -> list[np.ndarray]:
    times, places = np.unique(frame_times, return_inverse=True)
    if not len(times):
        return [np.empty((0, 3, canvas.height, canvas.width), np.uint8)] * len(frame_times)
    frames = segment.frames(times.tolist(), canvas)
    return list(frames[places.reshape(len(frame_times), -1)])


def _waveforms(segment: OpenSegment, windows: list[Span], rate: int | None) -> Sequence[np.ndarray | None]:
    if rate is None:
        return [None] * len(windows)
    origin = windows[0][0]
    cuts = []
    for start, end in windows:
        first = round((start - origin) * rate)
        cuts.append(slice(first, first + max(round((end - start) * rate), 1)))
    whole = segment.waveform(origin, origin + cuts[-1].stop / rate, rate)
    return [None if whole is None else whole[cut] for cut in cuts]
