"""Random batches of any shape, already on the device, for timing and sizing a step."""

from collections.abc import Sequence

import torch

import tvlt_kernels as ops
from tvlt_kernels.backend.op import Draw

from ..batch import Batch, ClipInfo
from ..models.patches import FRAME_SIZE


def synthetic_batch(mel_lengths: Sequence[int], frames: int, device: torch.device, seed: int = 0) -> Batch:
    count, draw = len(mel_lengths), Draw(device, torch.float32, seed)
    clips = [
        ClipInfo(row, seed * count + row, max(length * ops.HOP - 1, 0), partner=(row + 1) % max(count, 2))
        for row, length in enumerate(mel_lengths)
    ]
    video = draw.pixels(max(count, 2), frames, 3, FRAME_SIZE, FRAME_SIZE)  # a lone clip borrows a partner
    return Batch(
        clips, video, [frames] * len(video), draw.normal(count, max(each.samples for each in clips), scale=0.1)
    )
