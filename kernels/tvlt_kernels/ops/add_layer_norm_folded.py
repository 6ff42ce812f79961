"""`add_layer_norm` before a linear layer, with the norm's weight and bias folded into that layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import requirements
from ..backend.choice import choose
from ..backend.op import Backend, Draw, Op, Variant, define
from ..device_code import add_layer_norm as kernels
from ..tensors import check_tensor
from ..working_weights import folded_copy
from . import add_layer_norm as unfolded
from .linear import linear


class Folded(NamedTuple):
    """`linear(x, weight, bias)` is the linear layer's output on the stream's norm."""

    stream: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def add_layer_norm_folded(
    residual: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float = 1e-6,
    keep: Tensor | None = None,
    scale: Tensor | None = None,
) -> Folded:
    """The new stream, and the operands to pass on to `linear`, `mlp` or `qkv_attention`, which have this first layer.

    In training `x` is the standardised stream, and the backward keeps no float32 copy of the stream. Where nothing is
    gained, as in inference, `x` is the whole norm and the layer comes back as it is.
    """
    norm_arguments = residual, branch, branch_bias, norm_weight, norm_bias
    dtype = unfolded.checked_dtype(*norm_arguments, keep, scale)
    check_tensor("the linear layer's weight", weight, ("outputs", residual.shape[1]), device=residual.device)
    if bias is not None:
        check_tensor("the linear layer's bias", bias, weight.shape[:1], device=residual.device)
    is_training = torch.is_grad_enabled() and (residual.requires_grad or weight.requires_grad)
    if is_training:
        arguments = *norm_arguments, weight, bias, eps, dtype, keep, scale
        backend, configs = choose(OP, residual.shape[1:], residual.device, dtype, *arguments)
        if backend != "reference":
            return _kernel(*arguments, configs)
    stream, normed = unfolded.add_layer_norm(*norm_arguments, eps, keep, scale)
    return Folded(stream, normed, weight, bias)


def reference(*arguments: Any) -> Folded:
    *norm_arguments, weight, bias, eps, dtype, keep, scale = arguments
    stream, normed = unfolded.reference(*norm_arguments, eps, dtype, keep, scale)  # type: ignore[call-arg]
    return Folded(stream, normed, weight.to(dtype), bias)


def _kernel(*arguments: Any) -> Folded:
    residual, branch, branch_bias, norm_weight, norm_bias, weight, bias, eps, dtype, keep, scale, configs = arguments
    stream, standard = unfolded.on_kernel(residual, branch, branch_bias, None, None, eps, dtype, keep, scale, configs)
    folded_weight, folded_bias = folded_copy(weight, bias, norm_weight, norm_bias, dtype)
    return Folded(stream, standard, folded_weight, folded_bias)


def _with_the_layer(function: Callable[..., Folded]) -> Callable[..., tuple[Tensor, Tensor]]:
    def run(*arguments: Any) -> tuple[Tensor, Tensor]:
        folded = function(*arguments)
        return folded.stream, linear(folded.x, folded.weight, folded.bias)

    return run


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    (width,) = variant
    *norm_arguments, eps, dtype, keep, scale = unfolded.OP.example(draw, variant, tokens)
    weight = draw.leaf(3 * width, width, scale=width**-0.5, dtype=torch.float32)
    return *norm_arguments, weight, draw.leaf(3 * width, dtype=torch.float32), eps, dtype, keep, scale


OP = define(
    Op(
        "add_layer_norm_folded",
        reference,
        (Backend("triton", "kernel", _kernel, requirements.TRITON_DOT, kernels.candidates),),
        _example,
        base_variants=unfolded.OP.base_variants,
        hard_examples=lambda draw, variant: [unfolded.with_dropout(draw, _example(draw, variant, 301))],
        completed=unfolded.with_dropout,
        observed=_with_the_layer,
    )
)
