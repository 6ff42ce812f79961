"""Which patches and words a model gets to see. Each clip's choice depends on its own seed alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import ClipInfo
from ..models.patches import FRAME_PATCHES, Patches
from ..models.text import Text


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


def count_sampled(patches: int, share: float) -> int:
    """Rounded up, so that a clip that has any keeps some."""
    return math.ceil(patches * share - 1e-9)


def sampled(clips: Sequence[ClipInfo], flags: Tensor, share: float, purpose: str) -> Tensor:
    """[clips, slots]: a random share of each clip's `flags`."""
    chosen = np.zeros(flags.shape, bool)
    for row, clip, own in zip(chosen, clips, flags.numpy(), strict=True):
        slots = clip.random(purpose).permutation(np.flatnonzero(own))
        row[slots[: count_sampled(len(slots), share)]] = True
    return torch.from_numpy(chosen)


def hidden_words(clips: Sequence[ClipInfo], text: Text, share: float, mask_id: int, ids: range) -> tuple[Text, Tensor]:
    """The corrupted text, and [clips, slots] flags on the subwords to predict: at least one, and neither end."""
    corrupted, asked = text.ids.numpy().copy(), np.zeros(text.ids.shape, bool)
    for row, flags, clip, count in zip(corrupted, asked, clips, text.counts.tolist(), strict=True):
        if count:
            random = clip.random("word mask")
            chosen = 1 + random.choice(count - 2, max(round(share * (count - 2)), 1), replace=False)
            row[chosen], flags[chosen] = corrupt(row[chosen], random, mask_id, ids), True
    return Text(torch.from_numpy(corrupted)), torch.from_numpy(asked)


def corrupt(words: np.ndarray, random: np.random.Generator, mask_id: int, ids: range) -> np.ndarray:
    """As BERT does: 80% become the mask, 10% another word, and 10% stay."""
    draws, others = random.random(len(words)), random.integers(ids.start, ids.stop, len(words))
    return np.where(draws < 0.8, mask_id, np.where(draws < 0.9, others, words))
