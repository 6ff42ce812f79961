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
    decibels: bool = True  # else log(1 + 10 x), of a clip whose peak is scaled to 1
    keeps_last_frame: bool = True
    fill: float = -1.0  # past a clip's end


STYLES = {
    "tvlt": Style(),
    "hugging-face": Style(reflects=True, keeps_last_frame=False, fill=0.0),
    "reserve": Style(22_050, 1536, 588, 64, 20.0, periodic_window=False, reflects=True, decibels=False, fill=0.0),
}


def count_mel_frames(samples: int) -> int:
    return 1 + samples // HOP


def mel_bank(style: Style) -> Tensor:
    """[bands, bins] in float64 on the CPU: triangles of equal area on Slaney's scale, as librosa's default."""
    # The scale is linear up to 15 Mel (1 kHz) and then grows by a factor of 6.4 every 27 Mel.
    top = 15 + 27 * math.log(style.sample_rate / 2 / 1000, 6.4)
    mels = torch.linspace(style.lowest_hertz * 15 / 1000, top, style.bands + 2, dtype=torch.float64, device="cpu")
    hertz = torch.where(mels < 15, mels * (1000 / 15), 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, centre, high = hertz[:-2], hertz[1:-1], hertz[2:]
    bins = torch.linspace(0, style.sample_rate / 2, style.fft_size // 2 + 1, dtype=torch.float64, device="cpu")
    triangles = torch.minimum((bins - low) / (centre - low), (high - bins) / (high - centre)).clamp(min=0)
    return triangles * 2 / (high - low)


@functools.cache
def kernel_tables(device: torch.device) -> tuple[Tensor, ...]:
    """The members of `MelTables` in csrc/mel_frame.h, in its order."""

    def rotations(turns: Tensor) -> Tensor:
        return torch.view_as_real(torch.exp(-2j * math.pi * turns)).float()

    with torch.device("cpu"):
        steps = torch.arange(FFT_SIZE // 4, dtype=torch.float64)
        first_bins, first_taps, taps = [], [0], []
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
