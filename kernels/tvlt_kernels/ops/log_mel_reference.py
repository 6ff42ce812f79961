"""Log-Mel through torch's FFT."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mel import KALDI_WINDOW, STYLES, Style, frame_counts, mel_bank
from ..tensors import assume_constant_result

CPU_PIECE = 128  # frames transformed at once, so that they stay in the cache
GROUP = 16  # bands weighted at once, on just the bins that they touch

PRE_EMPHASIS = 0.97
KALDI_FLOOR = torch.finfo(torch.float32).eps
AUDIOSET_MEAN = -4.2677393  # of its log-Mel values, by which AST's published weights normalise
AUDIOSET_DEVIATION = 4.5689974

_tables: dict[tuple, tuple[Tensor, list[tuple[int, Tensor]]]] = {}


def reference(waveforms: Tensor, lengths: Tensor, style_name: str = "tvlt") -> Tensor:
    """1 + length // hop frames a clip, then -1; but Whisper's and AST's features are padded as theirs are."""
    style = STYLES[style_name]
    lengths = lengths[:, None]
    if style.scale == "whisper":
        return _whisper(waveforms, lengths, style_name)
    if style.scale == "kaldi":
        return _ast(waveforms, lengths, style_name)
    energy = _energy(_padded(waveforms, lengths, style).unfold(1, style.fft_size, style.hop), style_name)
    absent = _beyond(energy, lengths // style.hop + 1)
    if style.scale == "log1p":
        return (10 * energy).log1p().masked_fill(absent, -1)
    decibels = _decibels(energy.masked_fill(absent, 0))
    return (((decibels - 20) / 40).clamp(-2, 0) + 1).masked_fill(absent, -1)


def _whisper(waveforms: Tensor, lengths: Tensor, style_name: str) -> Tensor:
    """A clip is followed by silence up to 30 s, most of which needs no FFT."""
    style = STYLES[style_name]
    samples = waveforms.shape[1]
    silence = max(0, min(style.min_frames * style.hop - samples, style.fft_size))
    waveforms = F.pad(waveforms.where(_inside(waveforms, lengths), 0), (0, silence))
    ends = lengths.clamp(min=min(style.min_frames * style.hop, samples + silence))
    frames = _padded(waveforms, ends, style).unfold(1, style.fft_size, style.hop)[:, :-1]
    energy = _energy(frames, style_name)
    energy = _lengthened(energy.masked_fill(_beyond(energy, ends // style.hop), 0), style)
    return _decibels(energy) / 40 + 1


def _ast(waveforms: Tensor, lengths: Tensor, style_name: str) -> Tensor:
    """Kaldi's filter bank features, padded with zeros and then normalised."""
    style = STYLES[style_name]
    waveforms = F.pad(waveforms.where(_inside(waveforms, lengths), 0), (0, max(0, KALDI_WINDOW - waveforms.shape[1])))
    logs = _energy(waveforms.unfold(1, KALDI_WINDOW, style.hop), style_name).clamp(min=KALDI_FLOOR).log()
    logs = _lengthened(logs.masked_fill(_beyond(logs, frame_counts(lengths, style)), 0), style)
    return (logs - AUDIOSET_MEAN) / (2 * AUDIOSET_DEVIATION)


def _decibels(energy: Tensor) -> Tensor:
    decibels = 10 * energy.clamp(min=1e-10).log10()
    return decibels.maximum(decibels.amax((1, 2), keepdim=True) - 80)


def _inside(waveforms: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(waveforms.shape[1], dtype=torch.int32, device=waveforms.device) < lengths


def _beyond(features: Tensor, counts: Tensor) -> Tensor:
    return (torch.arange(features.shape[1], device=features.device) >= counts)[..., None]


def _lengthened(features: Tensor, style: Style) -> Tensor:
    return F.pad(features, (0, 0, 0, max(0, style.min_frames - features.shape[1])))


def _padded(waveforms: Tensor, lengths: Tensor, style: Style) -> Tensor:
    margin = style.fft_size // 2
    inside = _inside(waveforms, lengths)
    waveforms = waveforms.where(inside, 0)  # a copy, which is ours to change
    if not style.reflects:
        mean = waveforms.sum(1, keepdim=True) / lengths.clamp(min=1)
        return F.pad(waveforms.sub_(mean).masked_fill_(~inside, 0), (margin, margin))
    padded = F.pad(waveforms, (margin, margin))
    if style.scale == "log1p":
        padded = padded / padded.abs().amax(1, keepdim=True).clamp(min=1e-9)
    steps = torch.arange(margin, device=waveforms.device)
    lengths = lengths.long()
    outside = torch.cat([(steps - margin).expand(len(padded), -1), lengths + steps], 1)
    period = (2 * lengths - 2).clamp(min=1)  # a short clip is mirrored again and again
    mirrored = torch.minimum(outside % period, period - outside % period)
    return padded.scatter(1, outside + margin, padded.gather(1, mirrored + margin))


def _energy(frames: Tensor, style_name: str) -> Tensor:
    """[clips, frames, samples] -> [clips, frames, bands]."""
    shape = *frames.shape[:2], STYLES[style_name].bands
    if frames.shape[0] == 0:  # torch's FFT refuses an empty batch
        return frames.new_empty(shape)
    in_pieces = frames.is_cpu and not torch.compiler.is_compiling()
    pieces = [piece for clip in frames for piece in clip.split(CPU_PIECE)] if in_pieces else [frames]
    with torch.autocast(frames.device.type, enabled=False):
        return torch.cat([_piece_energy(piece, style_name) for piece in pieces]).view(shape)


def _piece_energy(frames: Tensor, style_name: str) -> Tensor:
    style = STYLES[style_name]
    window, groups = _tables_on(style_name, frames.device, frames.dtype)
    if style.scale == "kaldi":
        frames = frames - frames.mean(-1, keepdim=True)
        frames = frames - PRE_EMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], -1)
    spectrum = torch.view_as_real(torch.fft.rfft(frames * window, style.fft_size)).flatten(-2).square()
    return torch.cat([spectrum.narrow(-1, first, len(weights)) @ weights for first, weights in groups], -1)


@assume_constant_result
def _tables_on(style_name: str, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[tuple[int, Tensor]]]:
    """The window, and each group's first place and weights in a spectrum of real and imaginary parts in turn.

    Kept, as a CUDA graph must not hold a copy from the host.
    """
    if (key := (style_name, device, dtype)) not in _tables:
        style = STYLES[style_name]
        groups = []
        with torch.inference_mode(False):
            for bands in mel_bank(style).repeat_interleave(2, 1).split(GROUP):
                first, last = bands.any(0).nonzero()[[0, -1], 0].tolist()
                groups.append((first, bands[:, first : last + 1].T.contiguous().to(device, dtype)))
            size = KALDI_WINDOW if style.scale == "kaldi" else style.fft_size
            _tables[key] = torch.hann_window(size, style.periodic_window, dtype=dtype, device=device), groups
    return _tables[key]
