"""The styles of Mel spectrogram, their filter banks, and the tables that the CUDA kernel reads."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

SAMPLE_RATE = 44_100
FFT_SIZE = 2048
HOP = 512
BANDS = 128
LANES = 32  # threads in a warp


@dataclasses.dataclass(frozen=True)
class Style:
    sample_rate: int = SAMPLE_RATE
    fft_size: int = FFT_SIZE
    hop: int = HOP
    bands: int = BANDS
    lowest_hertz: float = 0.0
    periodic_window: bool = True
    reflects: bool = False  # keep the clip's mean and mirror its ends, instead of centring it and padding with zeros
    scale: str = "decibels"  # or "log1p", of a clip whose peak is scaled to 1; or Whisper's or Kaldi's own
    keeps_last_frame: bool = True
    fill: float | None = -1.0  # past a clip's end; None where the style's own padding stands
    min_frames: int = 0  # the length that its models take


def _whisper(bands: int) -> Style:
    return Style(16_000, 400, 160, bands, reflects=True, scale="whisper", fill=None, min_frames=3000)


STYLES = {
    "tvlt": Style(),
    "hugging-face": Style(reflects=True, keeps_last_frame=False, fill=0.0),
    "reserve": Style(22_050, 1536, 588, 64, 20.0, periodic_window=False, reflects=True, scale="log1p", fill=0.0),
    "whisper": _whisper(80),
    "whisper-large-v3": _whisper(128),
    "ast": Style(16_000, 512, 160, 128, 20.0, periodic_window=False, scale="kaldi", fill=None, min_frames=1024),
}
KALDI_WINDOW = 400  # 25 ms, which is then padded to the FFT's size


def count_mel_frames(samples: int) -> int:
    return 1 + samples // HOP


def frame_counts(lengths: Tensor, style: Style) -> Tensor:
    """How many frames of each clip hold its sound."""
    if style.scale == "kaldi":  # whole windows only
        return (1 + (lengths - KALDI_WINDOW) // style.hop).clamp(min=0)
    if style.scale == "whisper":  # as its attention mask has it
        return torch.minimum(-(-lengths // style.hop), (lengths // style.hop).clamp(min=style.min_frames))
    return lengths // style.hop + int(style.keeps_last_frame)


def mel_bank(style: Style) -> Tensor:
    """[bands, bins] in float64 on the CPU."""
    with torch.device("cpu"):
        bins = torch.linspace(0, style.sample_rate / 2, style.fft_size // 2 + 1, dtype=torch.float64)
        return _kaldi_bank(bins, style) if style.scale == "kaldi" else _slaney_bank(bins, style)


def _slaney_bank(bins: Tensor, style: Style) -> Tensor:
    """Triangles of equal area, as librosa's default."""
    # The scale is linear up to 15 Mel (1 kHz) and then grows by a factor of 6.4 every 27 Mel.
    top = 15 + 27 * math.log(style.sample_rate / 2 / 1000, 6.4)
    mels = torch.linspace(style.lowest_hertz * 15 / 1000, top, style.bands + 2, dtype=torch.float64)
    hertz = torch.where(mels < 15, mels * (1000 / 15), 1000 * 6.4 ** ((mels - 15) / 27))
    return _triangles(bins, hertz) * 2 / (hertz[2:] - hertz[:-2])[:, None]


def _kaldi_bank(bins: Tensor, style: Style) -> Tensor:
    """Triangles of equal height, whose sides are straight in Mel, which is log(1 + hertz / 700) up to a factor."""
    mels = (bins / 700).log1p()
    edges = torch.linspace(math.log1p(style.lowest_hertz / 700), mels[-1], style.bands + 2, dtype=torch.float64)
    return _triangles(mels, edges)


def _triangles(bins: Tensor, edges: Tensor) -> Tensor:
    low = edges[:-2, None]
    centre = edges[1:-1, None]
    high = edges[2:, None]
    return torch.minimum((bins - low) / (centre - low), (high - bins) / (high - centre)).clamp(min=0)


@functools.cache
def kernel_tables(device: torch.device) -> tuple[Tensor, ...]:
    """The members of `MelTables` in csrc/mel_frame.h, in its order."""

    def rotations(turns: Tensor) -> Tensor:
        return torch.view_as_real(torch.exp(-2j * math.pi * turns)).float()

    with torch.device("cpu"):
        steps = torch.arange(FFT_SIZE // 4, dtype=torch.float64)
        first_bins = []
        first_taps = [0]
        taps = []
        for group in mel_bank(Style()).split(LANES):  # a warp works on 32 bands at once, all as wide as the widest
            used = group > 0
            span = int(used.sum(1).max())
            first = used.int().argmax(1).clamp(max=group.shape[1] - span)
            first_bins.append(first)
            first_taps.append(first_taps[-1] + span)
            taps.append(group.gather(1, first[:, None] + torch.arange(span)).T)
        tables = (
            torch.hann_window(FFT_SIZE, dtype=torch.float64).float(),
            rotations(steps[:LANES].outer(steps[:LANES]) / (FFT_SIZE // 2)),
            rotations(steps / FFT_SIZE),
            torch.cat(first_bins).int(),
            torch.tensor(first_taps, dtype=torch.int32),
            torch.cat(taps).float(),
        )
    return tuple(table.contiguous().to(device) for table in tables)
