"""A transformer's MLP. Its last bias is left to `add_layer_norm`, which adds it for free."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Variant, define, needs_gradient
from ..device_code import mlp as kernels
from ..device_code.mlp_kernels import fused_candidates, unfused_candidates
from ..tensors import FLOATS, check_tensor, compute_dtype
from ..working_weights import working_copy
from .linear import linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
}


def mlp(x: Tensor, up_weight: Tensor, up_bias: Tensor | None, down_weight: Tensor, activation: str = "gelu") -> Tensor:
    """activation(x @ up_weight.T + up_bias) @ down_weight.T, for `x` [tokens, width]. "gelu" is the erf one."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    check_tensor("x", x, ("tokens", "width"))
    width = x.shape[1]
    check_tensor("up_weight", up_weight, ("hidden", width), FLOATS, x.device)
    hidden = up_weight.shape[0]
    if up_bias is None:
        up_bias = up_weight.new_zeros(hidden)
    check_tensor("up_bias", up_bias, (hidden,), FLOATS, x.device)
    check_tensor("down_weight", down_weight, (width, hidden), FLOATS, x.device)
    dtype = compute_dtype(x)
    if compute_dtype(up_weight) != dtype or compute_dtype(down_weight) != dtype:
        raise TypeError(f"outside autocast, the weights must have x's dtype, {dtype}")
    arguments = x.to(dtype), working_copy(up_weight, dtype), up_bias, working_copy(down_weight, dtype), activation
    return run(OP, (width, hidden, activation), x.device, dtype, *arguments)


def reference(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, activation: str) -> Tensor:
    return linear(ACTIVATIONS[activation](linear(x, up_weight, up_bias)), down_weight)


def _kernel(
    x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, activation: str, configs: str
) -> Tensor:
    tensors = x, up_weight, up_bias, down_weight
    for_training = needs_gradient(tensors)
    return kernels.mlp(*tensors, activation, for_training, configs)[0]


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    width, hidden, activation = variant
    up_weight = draw.leaf(hidden, width, scale=width**-0.5)
    up_bias = draw.leaf(hidden, dtype=torch.float32)
    down_weight = draw.leaf(width, hidden, scale=hidden**-0.5)
    return draw.leaf(tokens, width), up_weight, up_bias, down_weight, activation


BACKENDS = (
    Backend("triton", "kernel", _kernel, requirements.TRITON_DOT, fused_candidates),
    Backend("triton-epilogue", "kernel", _kernel, requirements.TRITON_DOT, unfused_candidates),
)
BASE_VARIANTS = (768, 3072, "gelu"), (512, 2048, "gelu")
OTHER_VARIANTS = (768, 3072, "gelu_tanh"), (768, 3072, "quick_gelu"), (384, 1536, "quick_gelu"), (512, 2048, "relu")
CHECKED_TOKENS = 4500  # more tiles than a GPU has processors, so that a persistent program takes several
OP = define(Op("mlp", reference, BACKENDS, _example, BASE_VARIANTS, OTHER_VARIANTS, CHECKED_TOKENS))
