"""A clip: frames and sound from one window of a file."""

import dataclasses
import math
import os
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from .container import SAMPLE_RATES, Container
from .frame_folder import FrameFolder
from .frames import read_frames
from .picture import Canvas
from .sound import SAMPLE_RATE, read_waveform

MAX_SECONDS = 3600
MAX_FRAMES = 4096
MAX_SIDE = 4096


@dataclasses.dataclass(frozen=True)
class Clip:
    frames: Tensor  # uint8 [frames, 3, height, width]
    waveform: Tensor | None  # float32 [samples], mono, 44.1 kHz; None if there is no sound
    start: float  # the window that both cover, in seconds from the first displayed frame
    end: float


def load_clip(
    path: str | PathLike,
    start: float = 0.0,
    end: float | None = None,
    num_frames: int = 8,
    *,
    size: tuple[int, int] = (224, 224),
) -> Clip:
    """Read frames and sound from a window. Frame i is on screen at start + i * (end - start) / num_frames.

    An image gives one frame. `end` defaults to the end of the part that decodes, and is cut back to the end of the
    video. Raises MediaError if the file cannot be read, or if the window reaches into a part of it that is missing.
    `size` is a frame's height and width, for a model that was trained on another than 224 x 224.
    """
    if len(size) != 2 or not all(1 <= side <= MAX_SIDE for side in size):
        raise ValueError(f"size must be a height and a width, each from 1 to {MAX_SIDE}, not {size}")
    if not 1 <= num_frames <= MAX_FRAMES:
        raise ValueError(f"num_frames must be from 1 to {MAX_FRAMES}, not {num_frames}")
    with _open(path) as file:
        require_video(file)
        start, end = (0.0, 0.0) if file.is_still else available(file, start, end)
        _check_length(file, end - start)
        times = frame_times(start, end, 1 if file.is_still else num_frames)
        frames = torch.from_numpy(read_frames(file, times, Canvas(*size)))
        return Clip(frames, torch.from_numpy(read_waveform(file, start, end)) if file.audio else None, start, end)


def load_waveform(
    path: str | PathLike, start: float = 0.0, end: float | None = None, *, sample_rate: int = SAMPLE_RATE
) -> Tensor:
    """Read the sound of an audio or video file, as `load_clip` gives it, at any `sample_rate`."""
    if sample_rate not in SAMPLE_RATES:
        raise ValueError(f"sample_rate must be from {SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} Hz, not {sample_rate}")
    with _open(path) as file:
        require_audio(file)
        start, end = available(file, start, end)
        _check_length(file, end - start)
        return torch.from_numpy(read_waveform(file, start, end, int(sample_rate)))


def load_central_waveform(path: str | PathLike, seconds: float) -> Tensor:
    with _open(path) as file:
        require_audio(file)
        start = max(file.duration - seconds, 0) / 2
        return torch.from_numpy(read_waveform(file, start, min(start + seconds, file.duration)))


def frame_times(start: float, end: float, count: int) -> list[float]:
    return [start + i * (end - start) / count for i in range(count)]


def require_video(file: Container) -> None:
    if file.video is None:
        raise file.error("it has no video stream")
    file.decoder(file.video)  # checks the limits before any packet is read


def require_audio(file: Container) -> None:
    if file.audio is None:
        raise file.error("it has no audio stream")


def available(
    file: Container | FrameFolder, start: float, end: float | None, partial: bool = False
) -> tuple[float, float]:
    """Cut a window back to the file's end. With `partial`, also to what is left of a truncated file."""
    if not 0 <= start < (math.inf if end is None else end):
        raise ValueError(f"a window needs 0 <= start < end, not start={start} and end={end}")
    last = file.duration
    if start >= last or (end is not None and end > last and not partial):
        if file.truncation:
            raise file.error(file.truncation)
        if start >= last:
            raise file.error(f"the window starts at {start:g} s, and the file ends at {last:.2f} s")
    return start, last if end is None else min(end, last)


def _check_length(file: Container, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise file.error(f"the window is {seconds:.0f} s long; the limit is {MAX_SECONDS} s, so pass start and end")


def _open(path: str | PathLike) -> Container:
    """Open a local file, even if its name looks like a URL."""
    return Container(Path(path), name=os.fspath(path))
