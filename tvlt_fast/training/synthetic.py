"""Random batches of any shape, already on the device, for timing and sizing a step."""

import dataclasses
from collections.abc import Sequence

import torch

import tvlt_kernels as ops
from tvlt_kernels import Draw

from ..batch import Batch, Cells, ClipInfo, ClipSettings
from ..models.patches import FRAME_SIZE


def synthetic_batch(mel_lengths: Sequence[int], frames: int, device: torch.device, seed: int = 0) -> Batch:
    count = len(mel_lengths)
    draw = Draw(device, torch.float32, seed)
    (cells,) = labelled_rows(1)
    clips = []
    for row, length in enumerate(mel_lengths):
        samples = max(length * ops.HOP - 1, 0)
        clips.append(ClipInfo(row, seed * count + row, samples, partner=(row + 1) % max(count, 2), cells=cells))
    video = draw.pixels(max(count, 2), frames, 3, FRAME_SIZE, FRAME_SIZE)  # a lone clip borrows a partner
    waveforms = draw.normal(count, max(clip.samples for clip in clips), scale=0.1)
    return Batch(clips, video, [frames] * len(video), waveforms)


def labelled_rows(classes: int = 1000) -> list[Cells]:
    """Make rows that every task can take its labels from."""
    shared = {"sentiment": 1, **dict.fromkeys(("happy", "sad", "angry", "fear", "disgust", "surprise"), 1)}
    shared |= {"question": "what is this " * 8, "choices": ["0", "1", "2", "3"], "answer": "0"}  # type: ignore[dict-item]
    return [shared | {"label": str(number)} for number in range(classes)]


def full_batch(settings: ClipSettings, count: int, device: torch.device, cells: Cells | None = None) -> Batch:
    """Make clips that fill their window, with 2.5 words a second, as in speech."""
    draw = Draw(device, torch.float32)
    samples = round(settings.window_seconds * settings.sample_rate)
    clips = []
    for row in range(count):
        clip = ClipInfo(row, row, samples, (row + 1) % max(count, 2), cells=cells or {})
        times = sorted(clip.random("words").random(max(round(2.5 * settings.window_seconds), 1)).tolist())
        words = tuple((time, f"word{at % 97}") for at, time in enumerate(times))
        captions = tuple(f"caption{number} " * (5 + (row + 3 * number) % 12) for number in range(4))
        clips.append(
            dataclasses.replace(clip, words=words, text=" ".join(word for _, word in words), captions=captions)
        )
    video = draw.pixels(max(count, 2), settings.num_frames, 3, settings.frame_height, settings.frame_width)
    waveforms = draw.normal(count, samples, scale=0.1)
    return Batch(clips, video, [settings.num_frames] * len(video), waveforms, num_frames=settings.num_frames)
