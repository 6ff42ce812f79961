"""Which patches and words a model gets to see. Each clip's choice depends on its own seed alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import ClipInfo
from ..models.patches import FRAME_PATCHES, Patches
from ..models.text import Text
from ..models.tvlt import Language


class Quota(NamedTuple):
    shown: int
    decoded: int  # of the hidden patches; the decoder never sees the others


@dataclasses.dataclass(frozen=True)
class PatchMask:
    """The masked autoencoder's mask for one modality. Its `quota` rules both the draw and the loss's count."""

    modality: str  # "video" or "audio"
    hidden_ratio: float
    decoded_ratio: float = 1.0
    frame_patches: int = FRAME_PATCHES

    def quota(self, patches: int) -> Quota:
        """For a clip with so many patches. Every frame shows the same number."""
        is_video = self.modality == "video"
        groups, size = (patches // self.frame_patches, self.frame_patches) if is_video else (1, patches)
        shown = groups * int(size * (1 - self.hidden_ratio) + 1e-9)
        return Quota(shown, _share_of(patches - shown, self.decoded_ratio))

    def draw(self, clips: Sequence[ClipInfo], patches: Patches) -> tuple[Patches, Tensor]:
        """The patches that are shown or decoded, and [clips, slots] flags on those that are shown."""
        shown = np.zeros(patches.ids.shape, bool)
        kept = np.zeros(patches.ids.shape, bool)
        for row, (clip, count) in enumerate(zip(clips, patches.counts.tolist(), strict=True)):
            quota = self.quota(count)
            keys = self._keys(clip, count, patches.size)
            first_slots = keys.shape[1] * np.arange(len(keys))[:, None]
            shown[row, first_slots + keys.argsort(1)[:, : quota.shown // max(len(keys), 1)]] = True
            hidden = np.flatnonzero(~shown[row, :count])
            if quota.decoded < len(hidden):
                hidden = clip.random(f"decoded {self.modality}").permutation(hidden)[: quota.decoded]
            kept[row, hidden] = True
        return patches.where(torch.from_numpy(kept | shown)), torch.from_numpy(shown)

    def _keys(self, clip: ClipInfo, count: int, size: tuple[int, int]) -> np.ndarray:
        """[groups, patches], whose lowest are shown. Audio patches whose centre lies in speech come last."""
        keys = clip.random(f"{self.modality} mask").random(count)
        if self.modality == "video":
            return keys.reshape(-1, self.frame_patches)
        for start, end in clip.speech:
            steps = np.arange(count) // (ops.BANDS // size[1])
            centres = (steps * size[0] + (size[0] - 1) / 2) * ops.HOP / ops.SAMPLE_RATE
            keys[(start <= centres) & (centres < end)] += 1
        return keys[None]


def _share_of(patches: int, share: float) -> int:
    """Rounded up, so that a clip that has any keeps some."""
    return math.ceil(patches * share - 1e-9)


def drop_tokens(clips: Sequence[ClipInfo], patches: Patches, ratio: float, purpose: str, min_kept: int = 0) -> Patches:
    """DropToken (Akbari et al., 2021): each clip loses a random `ratio` of its patches, down to `min_kept`."""
    kept = np.zeros(patches.ids.shape, bool)
    for row, clip, present in zip(kept, clips, patches.present.numpy(), strict=True):
        slots = clip.random(purpose).permutation(np.flatnonzero(present))
        row[slots[: max(_share_of(len(slots), 1 - ratio), min_kept)]] = True
    return patches.where(torch.from_numpy(kept))


def drop_patches(
    clips: Sequence[ClipInfo], language: Language, video: Patches, ratio: float, min_kept: int = 0
) -> tuple[Language, Patches]:
    """Drop a random `ratio` of each clip's audio and video patches. Subwords are few, and all are kept."""
    if not ratio:
        return language, video
    if isinstance(language, Patches):
        language = drop_tokens(clips, language, ratio, "audio drop", min_kept)
    return language, drop_tokens(clips, video, ratio, "video drop", min_kept)


def drop_modalities(
    clips: Sequence[ClipInfo], language: Language, video: Patches, share: float
) -> tuple[Language, Patches]:
    """Modality dropout: this `share` of the clips that have both sound and frames lose one of them."""
    if not share or isinstance(language, Text):
        return language, video
    draws = torch.tensor([clip.random("modality drop").random() for clip in clips])
    is_dropped = (draws < share) & (language.counts > 0) & (video.counts > 0)
    keeps_sound = ~is_dropped | (draws < share / 2)
    keeps_frames = ~is_dropped | ~keeps_sound
    language = language.where(keeps_sound[:, None].expand_as(language.ids))
    return language, video.where(keeps_frames[:, None].expand_as(video.ids))


@dataclasses.dataclass(frozen=True)
class WordMask:
    ratio: float
    mask_id: int
    ids: range  # those that may stand in for a word

    def quota(self, tokens: int) -> int:
        """The subwords to predict in a text of so many: at least one, and neither end."""
        return max(round(self.ratio * (tokens - 2)), 1) if tokens else 0

    def draw(self, clips: Sequence[ClipInfo], text: Text) -> tuple[Text, Tensor]:
        """The corrupted text, and [clips, slots] flags on the subwords to predict."""
        corrupted = text.ids.numpy().copy()
        asked = np.zeros(text.ids.shape, bool)
        for row, (clip, count) in enumerate(zip(clips, text.counts.tolist(), strict=True)):
            if count:
                rng = clip.random("word mask")
                chosen = 1 + rng.choice(count - 2, self.quota(count), replace=False)
                corrupted[row, chosen] = corrupt(corrupted[row, chosen], rng, self.mask_id, self.ids)
                asked[row, chosen] = True
        return Text(torch.from_numpy(corrupted)), torch.from_numpy(asked)


def corrupt(words: np.ndarray, rng: np.random.Generator, mask_id: int, ids: range) -> np.ndarray:
    """As BERT does: 80% become the mask, 10% another word, and 10% stay."""
    draws = rng.random(len(words))
    others = rng.integers(ids.start, ids.stop, len(words))
    return np.where(draws < 0.8, mask_id, np.where(draws < 0.9, others, words))
