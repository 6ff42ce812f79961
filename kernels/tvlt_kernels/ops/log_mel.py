"""TVLT's audio features, from a padded batch of waveforms."""

import torch
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Problem, Variant, define
from ..device_code import log_mel as kernels
from ..device_code.launch import divide_up
from ..mel import FFT_SIZE, HOP, STYLES, Style, frame_counts
from ..tensors import INTEGERS, Lengths, check_tensor, check_values, host_lengths, to_device, widened
from .log_mel_reference import reference

MAX_SAMPLES = 2**30  # 6.7 hours; the kernel counts a clip's samples in 32 bits


def log_mel(waveforms: Tensor, lengths: Lengths | None = None, style: str = "tvlt") -> tuple[Tensor, Tensor]:
    """Mono 44.1 kHz [clips, samples] -> log-Mel [clips, 1 + samples // 512, 128] in [-1, 1], and its lengths.

    Each clip ends at its length (by default, the tensor's) and has 1 + length // 512 frames; -1 fills the
    rest. The result is float32 under autocast too, and the lengths are on the host; except that
    in a CUDA graph or under torch.compile, lengths given on the GPU stay there. The manual has the other styles.
    """
    if style not in STYLES:
        raise ValueError(f"style must be one of {', '.join(STYLES)}, not {style!r}")
    check_tensor("waveforms", waveforms, ("clips", "samples"))
    clips, samples = waveforms.shape
    if samples > MAX_SAMPLES:
        raise ValueError(f"waveforms may have at most {MAX_SAMPLES} samples a clip, not {samples}")
    if lengths is None:  # nothing to check, and filling is quicker than a copy from the host
        lengths = torch.full((clips,), samples, device="cpu")
        on_device = torch.full((clips,), samples, dtype=torch.int32, device=waveforms.device)
    else:
        lengths = _checked_lengths(lengths, clips, samples)
        on_device = to_device(lengths.int(), waveforms.device)
    waveforms = widened(waveforms)
    settings = STYLES[style]
    if torch.is_grad_enabled() and waveforms.requires_grad:  # the kernel has no backward
        mel = reference(waveforms, on_device, style)
    else:
        mel = run(OP, _variant(settings), waveforms.device, waveforms.dtype, waveforms, on_device, style)
    if settings.fill is not None and (settings.fill != -1 or not settings.keeps_last_frame):
        frames = torch.arange(samples // settings.hop + settings.keeps_last_frame, device=mel.device)[:, None]
        mel = mel[:, : len(frames)].where(frames < frame_counts(on_device, settings)[:, None, None], settings.fill)
    return mel, frame_counts(lengths, settings)


def _checked_lengths(lengths: Lengths, clips: int, samples: int) -> Tensor:
    if isinstance(lengths, Tensor) and lengths.is_cuda and _cannot_wait():
        check_tensor("lengths", lengths, (clips,), INTEGERS)
        check_values((lengths >= 0) & (lengths <= samples), "lengths must lie within the waveforms")
        return lengths
    return host_lengths("lengths", lengths, clips, 0, samples)


def _cannot_wait() -> bool:
    return torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()


def _variant(style: Style) -> Variant:
    """The kernel is the same for every style that it takes, but each is tried on its own."""
    return (style.fft_size,) if style.reflects or style.fft_size != FFT_SIZE else ()


def _needs_fft_size(problem: Problem) -> str | None:
    return None if problem.variant in ((), (FFT_SIZE,)) else f"it takes FFTs of {FFT_SIZE} only"


def _on_cuda(waveforms: Tensor, lengths: Tensor, style: str) -> Tensor:
    return kernels.log_mel(waveforms, lengths, STYLES[style].reflects)


def _example(draw: Draw, variant: Variant, frames: int) -> tuple:
    """Noise with an offset, from loud to quiet and from long to short; about `frames` Mel frames in all."""
    clips = max(divide_up(frames, 1024), 3)
    samples = divide_up(frames, clips) * HOP - 1
    gains = torch.logspace(0, -3, clips, device=draw.device)[:, None]
    lengths = torch.linspace(samples, samples // 2, clips, device=draw.device).int()
    return (
        gains * (draw.normal(clips, samples, dtype=torch.float32) + 0.1),
        lengths,
        "hugging-face" if variant else "tvlt",
    )


CUDA_REQUIREMENTS = (
    requirements.needs_gpu,
    requirements.needs_32_bits_or_fewer,
    _needs_fft_size,
    requirements.needs_module(kernels.EXTENSION, "the CUDA extension is not built; docs/reference/ops.md says why"),
)
OP = define(
    Op(
        "log_mel",
        reference,
        (Backend("cuda", "kernel", _on_cuda, CUDA_REQUIREMENTS),),
        _example,
        base_variants=((),),
        timed_tokens=lambda _variant: 32 * 1024,
        completed=None,
        has_backward=False,
        dtype=torch.float32,
        negligible_error=1e-4,  # 0.004 dB. Two float32 FFTs differ most in the faintest band.
    )
)
