"""The trial that a kernel must win before it is used on a card: match the reference, and beat PyTorch."""

import importlib.util
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .measure import Accuracy, draw_output_gradients, forward_and_backward, median_milliseconds
from .op import Draw, Op, Variant
from .tiles import Tile, candidate_tiles, default_tiles

HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Choice:
    route: str  # "kernel", "library" or "reference"
    reason: str
    tiles: str = "{}"
    error_share: float | None = None  # the kernel's error over the allowed; None if it never ran
    kernel_ms: float | None = None
    pytorch_ms: float | None = None
    faulty: bool = False  # the kernel failed or was wrong, not merely slower or inapplicable


def architecture(device: torch.device) -> int:
    """86 for sm_86, which is also what the interpreter gets."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 6)
    return 10 * major + minor


def obstacle(op: Op, variant: Variant, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel cannot be considered at all, if there is a reason."""
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if architecture(device) < 80:
        return f"the kernels need sm_80 or later, and this card is sm_{architecture(device)}"
    if dtype == torch.float64 or (op.needs_half and dtype not in HALF):
        return f"the kernel does not take {dtype}"
    if op.extension and importlib.util.find_spec(op.extension) is None:
        return "the CUDA extension is not built; reinstall with nvcc on the PATH"
    return op.refuses(variant)


def with_tiles(op: Op, tiles: dict[str, Tile]) -> Callable[..., Any]:
    encoded = json.dumps(tiles)
    return lambda *arguments: op.kernel(*arguments, encoded)


@dataclass(frozen=True)
class _Score:
    milliseconds: float = math.inf
    error_share: float | None = None
    fault: str | None = None


def run_trial(
    op: Op,
    variant: Variant,
    device: torch.device,
    dtype: torch.dtype,
    *,
    tiles: dict[str, Tile] | None = None,
    tune: bool = False,
    checked_tokens: int = 2000,
    timed_tokens: int = 16_384,
) -> Choice:
    """Try `tiles` or the default ones and, with `tune`, each kernel's candidates in turn."""
    draw = Draw(device, dtype)
    accuracy = Accuracy(op, op.example(draw, variant, checked_tokens))
    arguments = op.example(draw, variant, timed_tokens)
    d_outputs = draw_output_gradients(op.reference, arguments)

    def score(route: Callable[..., Any]) -> _Score:
        try:
            share = accuracy.share_used(route)
            if share > 1:
                return _Score(error_share=share, fault=f"its error is {share:.3g} times what is allowed")
            milliseconds = median_milliseconds(lambda: forward_and_backward(route, arguments, d_outputs), device)
        except torch.OutOfMemoryError:
            raise  # says nothing about the route, so it must not be remembered
        except Exception as error:  # a compiler, a driver or a launch can each refuse in its own way
            return _Score(fault=f"{type(error).__name__}: {str(error).strip()[-300:]}")
        return _Score(milliseconds, share)

    pytorch_route, pytorch = "library", score(op.library) if op.library and dtype in HALF else None
    if pytorch is None or pytorch.fault:
        pytorch_route, pytorch = "reference", score(op.reference)

    tiles = tiles or default_tiles(op.name, variant, architecture(device))
    kernel = score(with_tiles(op, tiles))
    candidates = candidate_tiles(op.name, variant, architecture(device)) if tune else {}
    for name, others in candidates.items():
        for tile in others[1:]:
            rival = score(with_tiles(op, tiles | {name: tile}))
            if rival.milliseconds < kernel.milliseconds:
                tiles, kernel = tiles | {name: tile}, rival

    if kernel.fault:
        reason = f"the kernel failed its check: {kernel.fault}"
        return Choice(pytorch_route, reason, error_share=kernel.error_share, faulty=True)
    speed = pytorch.milliseconds / kernel.milliseconds
    return Choice(
        "kernel" if speed > 1 else pytorch_route,
        f"the kernel runs at {speed:.2f} times PyTorch's speed on this card",
        json.dumps(tiles),
        kernel.error_share,
        kernel.milliseconds,
        pytorch.milliseconds,
    )
