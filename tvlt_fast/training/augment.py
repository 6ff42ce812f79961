"""Random resized crop, flip and SpecAugment, on the batch where it lies, so for every model and decoder alike.

Each choice follows from its clip's seed, and a clip's result does not depend on its batch.
"""

import collections
import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..models.merging import find_repeats
from ..models.tvlt import Tvlt
from ..recipes.training_settings import AugmentationSettings

MAX_ASPECT = 4 / 3  # of a crop, beside the frame's own
MASKS = 2  # of each kind a clip, which share the setting's extent


def augmented(batch: Batch, settings: AugmentationSettings) -> Batch:
    if batch.repeats is None:  # or else `with_repeats` has cropped it
        batch = _with_crops(batch, settings)
    if (settings.time_mask or settings.frequency_mask) and batch.waveforms.numel():
        batch = dataclasses.replace(batch, waveforms=_masked(batch, settings))
    return batch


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


def _masked(batch: Batch, settings: AugmentationSettings) -> Tensor:
    """On the waveform, because the models' spectrograms differ and VATT has none."""
    waveforms = batch.waveforms.clone()
    # The size of a clip's transform follows from its own length, not from the batch's longest.
    by_size = collections.defaultdict(list)
    for place, clip in enumerate(batch.clips):
        if settings.time_mask:
            _zero_spans(waveforms[place, : clip.samples], _spans(clip.random("time mask"), settings.time_mask))
        if settings.frequency_mask and clip.samples:
            by_size[2 ** clip.samples.bit_length()].append(place)
    for size, places in by_size.items():
        rows = ops.to_device(torch.tensor(places), waveforms.device)
        spectra = torch.fft.rfft(waveforms[:, :size].index_select(0, rows), size)
        for place, spectrum in zip(places, spectra, strict=True):
            spans = _spans(batch.clips[place].random("frequency mask"), settings.frequency_mask)
            _zero_spans(spectrum, _share_of_nyquist(spans))
        for place, filtered in zip(places, torch.fft.irfft(spectra, size), strict=True):
            samples = batch.clips[place].samples
            waveforms[place, :samples] = filtered[:samples]
    return waveforms


def _spans(random: np.random.Generator, extent: float) -> np.ndarray:
    """[MASKS, start and end], as shares of the axis."""
    widths = random.random(MASKS) * extent / MASKS
    starts = random.random(MASKS) * (1 - widths)
    return np.stack([starts, starts + widths], 1)


def _share_of_nyquist(mel_shares: np.ndarray) -> np.ndarray:
    """By HTK's Mel scale at 44.1 kHz, so that a mask covers about as many bands wherever it falls."""
    octaves = math.log1p(ops.SAMPLE_RATE / 2 / 700)
    return np.expm1(mel_shares * octaves) / math.expm1(octaves)


def _zero_spans(values: Tensor, spans: np.ndarray) -> None:
    for start, end in (spans * len(values)).round().astype(int).tolist():
        values[start:end].zero_()
