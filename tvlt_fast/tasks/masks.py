"""Which patches a masked autoencoder gets to see. Each clip's choice depends on its own seed alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import ClipInfo
from ..models.patches import FRAME_PATCHES, Patches


def count_shown(patches: int, hidden_share: float) -> int:
    return int(patches * (1 - hidden_share) + 1e-9)


def shown_video(clips: Sequence[ClipInfo], video: Patches, hidden_share: float) -> Tensor:
    """[clips, slots]: the same number of patches from every frame."""
    shown = np.zeros((len(clips), video.ids.shape[1] // FRAME_PATCHES, FRAME_PATCHES), bool)
    for row, clip, patches in zip(shown, clips, video.counts.tolist(), strict=True):
        order = clip.random("video mask").random((patches // FRAME_PATCHES, FRAME_PATCHES)).argsort(1)
        np.put_along_axis(row[: len(order)], order[:, : count_shown(FRAME_PATCHES, hidden_share)], True, 1)
    return torch.from_numpy(shown).flatten(1)


def shown_audio(clips: Sequence[ClipInfo], audio: Patches, hidden_share: float) -> Tensor:
    """[clips, slots]. Patches whose centre lies in a clip's speech spans are the first to be hidden."""
    shown = np.zeros(audio.ids.shape, bool)
    steps = np.arange(shown.shape[1]) // (ops.BANDS // audio.size[1])
    centres = (steps * audio.size[0] + (audio.size[0] - 1) / 2) * ops.HOP / ops.SAMPLE_RATE
    for row, clip, patches in zip(shown, clips, audio.counts.tolist(), strict=True):
        rank = clip.random("audio mask").random(patches)
        for start, end in clip.speech:
            rank[(start <= centres[:patches]) & (centres[:patches] < end)] += 1
        row[rank.argsort()[: count_shown(patches, hidden_share)]] = True
    return torch.from_numpy(shown)
