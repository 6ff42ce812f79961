"""A transformer's MLP. Its last bias is left to `add_layer_norm`, which adds it for free."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define
from ..device_code import mlp as kernels
from ..tensors import FLOATS, check_tensor, compute_dtype

QUICK_GELU = 1.702
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU * x),
    "relu": F.relu,
}


def mlp(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, activation: str = "gelu") -> Tensor:
    """activation(x @ up_weight.T + up_bias) @ down_weight.T, for `x` [tokens, width]. "gelu" is the erf one."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    check_tensor("x", x, ("tokens", "width"))
    width, dtype = x.shape[1], compute_dtype(x)
    check_tensor("up_weight", up_weight, ("hidden", width), FLOATS, x.device)
    hidden = up_weight.shape[0]
    check_tensor("up_bias", up_bias, (hidden,), FLOATS, x.device)
    check_tensor("down_weight", down_weight, (width, hidden), FLOATS, x.device)
    if compute_dtype(up_weight) != dtype or compute_dtype(down_weight) != dtype:
        raise TypeError(f"outside autocast, the weights must have x's dtype, {dtype}")
    arguments = x.to(dtype), up_weight.to(dtype), up_bias, down_weight.to(dtype)
    if activation != "gelu":
        return reference(*arguments, activation)
    return run(OP, (width, hidden), x.device, dtype, *arguments)


def reference(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, activation: str = "gelu") -> Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, up_weight, up_bias.to(x.dtype))), down_weight)


def _kernel(x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, tiles: str) -> Tensor:
    tensors = x, up_weight, up_bias, down_weight
    for_training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return kernels.mlp(*tensors, for_training, tiles)[0]


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    width, hidden = variant
    up = draw.leaf(hidden, width, scale=width**-0.5), draw.leaf(hidden, dtype=torch.float32)
    return draw.leaf(tokens, width), *up, draw.leaf(width, hidden, scale=hidden**-0.5)


OP = define(Op("mlp", reference, _kernel, _example, base_variants=((768, 3072), (512, 2048)), needs_half=True))
