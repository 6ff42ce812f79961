"""TVLT's audio features, from a padded batch of waveforms."""

import torch
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define
from ..device_code import log_mel as kernels
from ..device_code.launch import divide_up
from ..mel import FFT_SIZE, HOP, mel_bank
from ..tensors import INTEGERS, Lengths, check_tensor, check_values, host_lengths, to_device, widened

MAX_SAMPLES = 2**30  # 6.7 hours; the kernel counts a clip's samples in 32 bits

_BANK = mel_bank()


def log_mel(waveforms: Tensor, lengths: Lengths | None = None) -> tuple[Tensor, Tensor]:
    """Mono 44.1 kHz [clips, samples] -> log-Mel [clips, 1 + samples // 512, 128] in [-1, 1], and its lengths.

    Each clip ends at its length (by default, the tensor's) and has 1 + length // 512 frames; -1 fills the
    rest. The result is float32 under autocast too, and the lengths are on the host; except that
    in a CUDA graph or under torch.compile, lengths given on the GPU stay there.
    """
    check_tensor("waveforms", waveforms, ("clips", "samples"))
    clips, samples = waveforms.shape
    if samples > MAX_SAMPLES:
        raise ValueError(f"waveforms may have at most {MAX_SAMPLES} samples a clip, not {samples}")
    if lengths is None:
        lengths = torch.full((clips,), samples, device="cpu")
    if isinstance(lengths, Tensor) and lengths.is_cuda and _cannot_wait():
        check_tensor("lengths", lengths, (clips,), INTEGERS)
        check_values((lengths >= 0) & (lengths <= samples), "lengths must lie within the waveforms")
    else:
        lengths = host_lengths("lengths", lengths, clips, 0, samples)
    waveforms = widened(waveforms)
    arguments = waveforms, to_device(lengths.int(), waveforms.device)
    if torch.is_grad_enabled() and waveforms.requires_grad:  # the kernel has no backward
        return reference(*arguments), 1 + lengths // HOP
    return run(OP, (), waveforms.device, waveforms.dtype, *arguments), 1 + lengths // HOP


def _cannot_wait() -> bool:
    return torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()


def reference(waveforms: Tensor, lengths: Tensor) -> Tensor:
    device, dtype, lengths = waveforms.device, waveforms.dtype, lengths[:, None]
    if waveforms.shape[0] == 0:  # torch's FFT refuses an empty batch
        return waveforms.new_empty(0, 1 + waveforms.shape[1] // HOP, _BANK.shape[0])
    inside = torch.arange(waveforms.shape[1], device=device) < lengths
    mean = waveforms.where(inside, 0).sum(1, keepdim=True) / lengths.clamp(min=1)
    padded = torch.nn.functional.pad((waveforms - mean).where(inside, 0), (FFT_SIZE // 2, FFT_SIZE // 2))
    spectrum = torch.fft.rfft(padded.unfold(1, FFT_SIZE, HOP) * torch.hann_window(FFT_SIZE, dtype=dtype, device=device))
    with torch.autocast(device.type, enabled=False):
        energy = (spectrum.real.square() + spectrum.imag.square()) @ to_device(_BANK.to(dtype), device).T
    absent = (torch.arange(energy.shape[1], device=device) > lengths // HOP)[..., None]
    decibels = 10 * energy.masked_fill(absent, 0).clamp(min=1e-10).log10()
    decibels = decibels.maximum(decibels.amax((1, 2), keepdim=True) - 80)
    return (((decibels - 20) / 40).clamp(-2, 0) + 1).masked_fill(absent, -1)


def _example(draw: Draw, _variant: Variant, frames: int) -> tuple:
    """Noise with an offset, from loud to quiet and from long to short; about `frames` Mel frames in all."""
    clips = max(divide_up(frames, 1024), 3)
    samples = divide_up(frames, clips) * HOP - 1
    gains = torch.logspace(0, -3, clips, device=draw.device)[:, None]
    lengths = torch.linspace(samples, samples // 2, clips, device=draw.device).int()
    return gains * (draw.normal(clips, samples, dtype=torch.float32) + 0.1), lengths


OP = define(
    Op(
        "log_mel",
        reference,
        lambda waveforms, lengths, _tiles: kernels.log_mel(waveforms, lengths),
        _example,
        base_variants=((),),
        dtype=torch.float32,
        extension=kernels.EXTENSION,
        negligible_error=1e-4,  # 0.004 dB. Two float32 FFTs differ most in the faintest band.
    )
)
