"""Log-Mel through torch's FFT."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mel import STYLES, Style, mel_bank

CPU_PIECE = 128  # frames transformed at once, so that they stay in the cache
GROUP = 16  # bands weighted at once, on just the bins that they touch

_tables: dict[tuple, tuple[Tensor, list[tuple[int, Tensor]]]] = {}


def reference(waveforms: Tensor, lengths: Tensor, style_name: str = "tvlt") -> Tensor:
    """1 + length // hop frames a clip, then -1."""
    style, lengths = STYLES[style_name], lengths[:, None]
    if waveforms.shape[0] == 0:  # torch's FFT refuses an empty batch
        return waveforms.new_empty(0, 1 + waveforms.shape[1] // style.hop, style.bands)
    frames = _padded(waveforms, lengths, style).unfold(1, style.fft_size, style.hop)
    in_pieces = waveforms.is_cpu and not torch.compiler.is_compiling()
    with torch.autocast(waveforms.device.type, enabled=False):
        pieces = [piece for clip in frames for piece in clip.split(CPU_PIECE)] if in_pieces else [frames]
        energy = torch.cat([_energy(piece, style_name) for piece in pieces]).view(*frames.shape[:2], style.bands)
    absent = (torch.arange(energy.shape[1], device=energy.device) > lengths // style.hop)[..., None]
    if not style.decibels:
        return (10 * energy).log1p().masked_fill(absent, -1)
    decibels = 10 * energy.masked_fill(absent, 0).clamp(min=1e-10).log10()
    decibels = decibels.maximum(decibels.amax((1, 2), keepdim=True) - 80)
    return (((decibels - 20) / 40).clamp(-2, 0) + 1).masked_fill(absent, -1)


def _padded(waveforms: Tensor, lengths: Tensor, style: Style) -> Tensor:
    margin, samples = style.fft_size // 2, waveforms.shape[1]
    inside = torch.arange(samples, dtype=torch.int32, device=waveforms.device) < lengths
    waveforms = waveforms.where(inside, 0)
    if not style.reflects:
        return F.pad((waveforms - waveforms.sum(1, keepdim=True) / lengths.clamp(min=1)) * inside, (margin, margin))
    padded = F.pad(waveforms, (margin, margin))
    if not style.decibels:
        padded = padded / padded.abs().amax(1, keepdim=True).clamp(min=1e-9)
    steps, lengths = torch.arange(margin, device=waveforms.device), lengths.long()
    outside = torch.cat([(steps - margin).expand(len(padded), -1), lengths + steps], 1)
    period = (2 * lengths - 2).clamp(min=1)  # a short clip is mirrored again and again
    mirrored = torch.minimum(outside % period, period - outside % period)
    return padded.scatter(1, outside + margin, padded.gather(1, mirrored + margin))


def _energy(frames: Tensor, style_name: str) -> Tensor:
    window, groups = _tables_on(style_name, frames.device, frames.dtype)
    spectrum = torch.view_as_real(torch.fft.rfft(frames * window)).flatten(-2).square()
    return torch.cat([spectrum.narrow(-1, first, len(weights)) @ weights for first, weights in groups], -1)


@torch.compiler.assume_constant_result
def _tables_on(style_name: str, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[tuple[int, Tensor]]]:
    """The window, and each group's first place and weights in a spectrum of real and imaginary parts in turn.

    Kept, as a CUDA graph must not hold a copy from the host.
    """
    if (key := (style_name, device, dtype)) not in _tables:
        style, groups = STYLES[style_name], []
        with torch.inference_mode(False):
            for bands in mel_bank(style).repeat_interleave(2, 1).split(GROUP):
                first, last = bands.any(0).nonzero()[[0, -1], 0].tolist()
                groups.append((first, bands[:, first : last + 1].T.contiguous().to(device, dtype)))
            _tables[key] = torch.hann_window(style.fft_size, style.periodic_window, dtype=dtype, device=device), groups
    return _tables[key]
