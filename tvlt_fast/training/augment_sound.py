"""Random gain, SpecAugment's masks, and warps of the log-Mel. Each choice follows from its clip's seed."""

import collections
import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch
from ..recipes.training_settings import AugmentationSettings

MASKS = 2  # of each kind a clip, which share the setting's extent
MAX_SHIFT = 8  # Mel frames, about 0.1 s: a time warp leaves a long sound in step with its video
ENVELOPE_BANDS = 9  # an average over so many hides a voice's harmonics
SILENCE = -1.0  # in the log-Mel


def with_augmented_sound(batch: Batch, settings: AugmentationSettings) -> Batch:
    if not batch.waveforms.numel():
        return batch
    if settings.gain_db:
        batch = dataclasses.replace(batch, waveforms=_amplified(batch, settings.gain_db))
    if settings.time_mask or settings.frequency_mask:
        batch = dataclasses.replace(batch, waveforms=_masked(batch, settings))
    if settings.time_warp or settings.formant_warp:
        batch = dataclasses.replace(batch, warped_mel=_warped_mel(batch, settings))
    return batch


def _amplified(batch: Batch, max_db: float) -> Tensor:
    gains = torch.tensor([10 ** (clip.random("gain").uniform(-max_db, max_db) / 20) for clip in batch.clips])
    return batch.waveforms * ops.to_device(gains, batch.waveforms.device)[:, None]


def _warped_mel(batch: Batch, settings: AugmentationSettings) -> Tensor:
    mel = batch.mel()
    draws = torch.tensor(np.stack([clip.random("warp").uniform(-1, 1, 3) for clip in batch.clips])).float()
    start, end, formants = draws.split(1, 1)
    if settings.time_warp:
        lengths = torch.tensor(batch.mel_lengths)[:, None]
        max_shift = (settings.time_warp * lengths).clamp(max=MAX_SHIFT)
        mel = _with_ends_moved(mel, lengths, max_shift * start, max_shift * end)
    if settings.formant_warp:
        mel = _with_envelope_scaled(mel, (1 + settings.formant_warp) ** formants)
    return mel


def _with_ends_moved(mel: Tensor, lengths: Tensor, start_shifts: Tensor, end_shifts: Tensor) -> Tensor:
    """Shift and stretch each clip within its own length, so that it keeps its number of patches."""
    frames = torch.arange(mel.shape[1])
    times = frames + start_shifts.lerp(end_shifts, frames / lengths.clamp(min=1))
    return _rows_at(mel, times.where(frames < lengths, -1))


def _with_envelope_scaled(mel: Tensor, factors: Tensor) -> Tensor:
    """Move the spectrum's broad shape along the bands, as a longer or shorter vocal tract would (VTLP).

    Its fine structure stays where it is, so that labels which depend on pitch, such as notes, can still be learned.
    """
    envelope = F.avg_pool1d(mel, ENVELOPE_BANDS, 1, ENVELOPE_BANDS // 2, count_include_pad=False)
    bands = (torch.arange(ops.BANDS) * factors).clamp(max=ops.BANDS - 1)
    return (mel - envelope + _rows_at(envelope.mT, bands).mT).clamp(SILENCE, 1)


def _rows_at(values: Tensor, places: Tensor) -> Tensor:
    """Interpolate [clips, rows, columns] at fractional rows, [clips, places]. Beyond either end lies silence."""
    padded = F.pad(values, (0, 0, 1, 2), value=SILENCE)
    places = ops.to_device(places.clamp(-1, values.shape[1]) + 1, values.device)[..., None]
    before = places.long().expand(-1, -1, values.shape[2])
    return padded.gather(1, before).lerp(padded[:, 1:].gather(1, before), places.frac())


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
