"""Many windows of one segment, each exactly as it would be read alone.

Their frames, which are nearly all of the cost, are decoded in one pass. Sound that was cut from one long waveform
would differ in its timestamps' rounding and its codec's noise, and so depend on the windows around it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import MediaError
from .frames import STRETCH
from .picture import Canvas
from .segment import OpenSegment

Span = tuple[float, float]  # start and end, in seconds


def group_windows(windows: Sequence[Span]) -> Iterator[list[Span]]:
    """Those that are read in one pass, which lasts no longer than a stretch of packets."""
    group: list[Span] = []
    for start, end in windows:
        if group and end - group[0][0] > STRETCH:
            yield group
            group = []
        group.append((start, end))
    yield group


def frames_of_windows(
    segment: OpenSegment, frame_times: list[list[float]], canvas: Canvas
) -> list[np.ndarray | MediaError]:
    """For each window's times, uint8 [frames, 3, height, width]. Damage costs only the windows that it touches."""
    times, places = np.unique(frame_times, return_inverse=True)
    if not len(times):
        return [np.empty((0, 3, canvas.height, canvas.width), np.uint8)] * len(frame_times)
    try:
        frames = segment.frames(times.tolist(), canvas)
    except MediaError as error:
        if len(frame_times) == 1:
            return [error]
        return [frames_of_windows(segment, [own], canvas)[0] for own in frame_times]
    return list(frames[places.reshape(len(frame_times), -1)])


def sound_of_window(segment: OpenSegment, window: Span, rate: int) -> np.ndarray | None:
    if segment.sound is not None:
        segment.sound.renew_audio_decoder()
    start, end = window
    return segment.waveform(start, end, rate)
