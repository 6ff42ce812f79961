"""Whether our ops would be any faster than a block's own code, from the routes that their trial chose."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels import compute_dtype

from . import attention
from .clone import isolated
from .probe import Plan

# Our block costs the host about half a millisecond, more than the original does. On a GPU that is hidden only
# behind at least as much work: this many FLOPs in the forward, or half as many on cards before Hopper.
MIN_FLOPS = 2e11
# From this many attention scores on, not to store them outweighs that cost, on any route.
MIN_SCORES = 2**23


class Tokens(NamedTuple):
    x: Tensor
    batch: int
    length: int
    is_masked: bool


def no_gain(plan: Plan, tokens: Tokens) -> str | None:
    """Say why the block's own code is as fast for these tokens, if it is."""
    x, batch, length, _ = tokens
    if ops.active_backend() != "auto":
        return None
    if plan.materialises and batch * plan.heads * length**2 >= MIN_SCORES:
        return None
    flops = batch * length * plan.width * (8 * plan.width + 4 * plan.hidden + 4 * length)
    # A CUDA graph has no launches to pay for either, but it can hold only the ops that its warm-up has run.
    if not torch.compiler.is_compiling() and flops < _min_flops(x.device):
        return "the batch is so small that the host sets the pace, and our kernels cost more to launch"
    if "kernel" not in routes(plan, tokens):
        return f"none of our kernels is faster than PyTorch on {x.device.type} in {compute_dtype(x)}"
    return None


def prefers_sdpa(plan: Plan, tokens: Tokens) -> bool:
    """Whether to skip packing, which pays only with our kernel, or to leave out hidden keys without waiting."""
    if ops.active_backend() != "auto":
        return False
    route = routes(plan, tokens)[0]
    return not tokens.is_masked if route == "library" else route == "reference" and not tokens.x.is_cpu


@functools.cache
def _min_flops(device: torch.device) -> float:
    if device.type != "cuda":
        return 0
    return MIN_FLOPS if torch.cuda.get_device_capability(device) >= (9, 0) else MIN_FLOPS / 2


def routes(plan: Plan, tokens: Tokens) -> tuple[str, ...]:
    """Return the route of each op that the block would run on, attention first. The first call runs their trials."""
    x, batch, length, is_masked = tokens
    # Attention has a trial for each of these ranges of length, and for a lone sequence.
    length = 256 if length <= 256 else 1024 if length <= 1024 else 1025
    packing = 2 if batch > 1 else 1, length, is_masked
    sizes = plan.width, plan.head_dim, plan.hidden if plan.fuses_mlp else 0, plan.activation
    return _constant_routes(packing, sizes, x.device, compute_dtype(x))


@torch.compiler.assume_constant_result
def _constant_routes(packing: tuple, sizes: tuple, device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    return _find_routes(packing, sizes, device, dtype)


@functools.cache
def _find_routes(packing: tuple, sizes: tuple, device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Use each op once, on zeros, as that runs its trial."""
    batch, length, is_masked = packing
    width, head_dim, hidden, activation = sizes
    zeros = functools.partial(torch.zeros, device=device, dtype=dtype)
    with isolated(), ops.recorded_choices() as choices:
        keys = attention.pack_keys(zeros(batch, length) == 0) if is_masked else None
        attention.packed(zeros(batch, length, 3, 1, head_dim), keys)
        ops.add_layer_norm(zeros(1, width), zeros(1, width), None, zeros(width), zeros(width))
        if hidden:
            ops.mlp(zeros(1, width), zeros(hidden, width), None, zeros(width, hidden), activation)
    return tuple(choice.route for choice in choices.values())
