"""Random resized crop, flip and the sound's augmentation, on the batch where it lies, so for every decoder alike.

Each choice follows from its clip's seed, and a clip's result does not depend on its batch.
"""

import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch, ClipInfo
from ..models.merging import find_repeats
from ..models.tvlt import Tvlt
from ..recipes.training_settings import AugmentationSettings
from .augment_sound import with_augmented_sound

MAX_ASPECT = 4 / 3  # of a crop, beside the frame's own


def augmented(batch: Batch, settings: AugmentationSettings) -> Batch:
    if batch.repeats is None:  # or else `with_repeats` has cropped it
        batch = _with_crops(batch, settings)
    return with_augmented_sound(batch, settings)


def with_repeats(batch: Batch, settings: AugmentationSettings, model: Tvlt) -> Batch:
    """Crop the frames and find the patches that merge. A loader's workers do this, so that no step waits for a GPU."""
    if not batch.video.numel():
        return batch
    batch = _with_crops(batch, settings)
    seen = model.video_patches(batch.video, batch.frame_counts).source  # with any motion magnified
    return dataclasses.replace(batch, repeats=find_repeats(seen, model.config.merge_threshold))


def _with_crops(batch: Batch, settings: AugmentationSettings) -> Batch:
    if (settings.min_crop_area < 1 or settings.flip) and batch.video.numel():
        return dataclasses.replace(batch, video=_cropped(batch, settings))
    return batch


def _cropped(batch: Batch, settings: AugmentationSettings) -> Tensor:
    """All the frames of a clip get the same crop."""
    seeds = [clip.seed for clip in batch.clips] + [0] * (len(batch.video) - len(batch.clips))
    for clip in batch.clips:
        if clip.partner is not None and clip.partner >= len(batch.clips):
            seeds[clip.partner] = clip.partner_seed
    size = batch.video.shape[3:]
    video = torch.empty_like(batch.video)
    for place, seed in enumerate(seeds):
        clip = ClipInfo(place, seed, 0)
        lines, columns = _crop_box(clip.random("crop"), settings.min_crop_area, size)
        frames = batch.video[place, :, :, lines, columns]
        if frames.is_cpu:  # which resizes bytes directly, many times faster
            frames = F.interpolate(frames, size, mode="bilinear")
        else:
            frames = F.interpolate(frames.float(), size, mode="bilinear").round_()
        is_flipped = settings.flip and clip.random("flip").random() < 0.5
        video[place] = frames.flip(-1) if is_flipped else frames
    return video


def _crop_box(random: np.random.Generator, min_area: float, size: torch.Size) -> tuple[slice, slice]:
    area = random.uniform(min_area, 1)
    widest = math.log(min(MAX_ASPECT, 1 / area))  # so that neither side leaves the frame
    aspect = math.exp(random.uniform(-widest, widest))
    height = round(size[0] * math.sqrt(area / aspect))
    width = round(size[1] * math.sqrt(area * aspect))
    top = int(random.integers(size[0] - height + 1))
    left = int(random.integers(size[1] - width + 1))
    return slice(top, top + height), slice(left, left + width)
