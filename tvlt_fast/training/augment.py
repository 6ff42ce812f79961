"""Random resized crop, flip and SpecAugment, on the batch where it lies, so for every model and decoder alike.

Each choice follows from its clip's seed, and a clip's result does not depend on its batch.
"""

import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..recipes.training_settings import AugmentationSettings

MAX_ASPECT = 4 / 3  # of a crop, beside the frame's own
MASKS = 2  # of each kind a clip, which share the setting's extent


def augmented(batch: Batch, settings: AugmentationSettings) -> Batch:
    if (settings.min_crop_area < 1 or settings.flip) and batch.video.numel():
        batch = dataclasses.replace(batch, video=_cropped(batch, settings))
    if (settings.time_mask or settings.frequency_mask) and batch.waveforms.numel():
        batch = dataclasses.replace(batch, waveforms=_masked(batch, settings))
    return batch


def _cropped(batch: Batch, settings: AugmentationSettings) -> Tensor:
    """All the frames of a clip get the same crop."""
    seeds = [clip.seed for clip in batch.clips] + [0] * (len(batch.video) - len(batch.clips))
    for clip in batch.clips:
        if clip.partner is not None and clip.partner >= len(batch.clips):
            seeds[clip.partner] = clip.partner_seed
    transforms = torch.tensor([_crop_transform(ClipInfo(0, seed, 0), settings) for seed in seeds])
    planes = batch.video.flatten(1, 2)
    grid = F.affine_grid(ops.to_device(transforms, planes.device), list(planes.shape), align_corners=False)
    sampled = F.grid_sample(planes.float(), grid, padding_mode="border", align_corners=False)
    return sampled.round_().to(torch.uint8).view_as(batch.video)


def _crop_transform(clip: ClipInfo, settings: AugmentationSettings) -> list[list[float]]:
    """From the output's coordinates to the input's, both from -1 to 1."""
    random = clip.random("crop")
    area = random.uniform(settings.min_crop_area, 1)
    widest = math.log(min(MAX_ASPECT, 1 / area))  # so that neither side leaves the frame
    aspect = math.exp(random.uniform(-widest, widest))
    width = math.sqrt(area * aspect)
    height = math.sqrt(area / aspect)
    across = random.uniform(-1, 1) * (1 - width)
    down = random.uniform(-1, 1) * (1 - height)
    is_flipped = settings.flip and clip.random("flip").random() < 0.5
    return [[-width if is_flipped else width, 0.0, across], [0.0, height, down]]


def _masked(batch: Batch, settings: AugmentationSettings) -> Tensor:
    """On the waveform, because the models' spectrograms differ and VATT has none."""
    waveforms = batch.waveforms
    lengths = np.array([clip.samples for clip in batch.clips])
    if settings.time_mask:
        spans = _spans(batch, "time mask", settings.time_mask) * lengths[:, None, None]
        waveforms = _zeroed(waveforms.clone(), spans)
    if not settings.frequency_mask:
        return waveforms
    bands = _share_of_nyquist(_spans(batch, "frequency mask", settings.frequency_mask))
    # A clip's transform has a size that follows from its own length, not from the batch's longest.
    sizes = 2 ** np.ceil(np.log2(lengths.clip(min=2))).astype(int)
    filtered = torch.zeros_like(waveforms)
    for size in np.unique(sizes).tolist():
        places = np.flatnonzero(sizes == size)
        rows = ops.to_device(torch.from_numpy(places), waveforms.device)
        spectra = torch.fft.rfft(waveforms[rows, :size], size)
        spectra = _zeroed(spectra, bands[places] * spectra.shape[1])
        filtered[rows, :size] = torch.fft.irfft(spectra, size)[:, : waveforms.shape[1]]
    padding = np.stack([lengths, np.full_like(lengths, waveforms.shape[1])], 1)
    return _zeroed(filtered, padding[:, None])


def _spans(batch: Batch, purpose: str, extent: float) -> np.ndarray:
    """[clips, MASKS, start and end], as shares of the axis."""
    draws = np.stack([clip.random(purpose).random((2, MASKS)) for clip in batch.clips])
    widths = draws[:, 0] * extent / MASKS
    starts = draws[:, 1] * (1 - widths)
    return np.stack([starts, starts + widths], -1)


def _share_of_nyquist(mel_shares: np.ndarray) -> np.ndarray:
    """By HTK's Mel scale at 44.1 kHz, so that a mask covers about as many bands wherever it falls."""
    octaves = math.log1p(ops.SAMPLE_RATE / 2 / 700)
    return np.expm1(mel_shares * octaves) / math.expm1(octaves)


def _zeroed(rows: Tensor, spans: np.ndarray) -> Tensor:
    """In place, within each row's [spans, start and end]."""
    bounds = ops.to_device(torch.from_numpy(spans.round().astype(np.int32)), rows.device)
    places = torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device)
    is_inside = (places >= bounds[..., :1]) & (places < bounds[..., 1:])
    return rows.masked_fill_(is_inside.any(1), 0)
