"""Takes the gradients of a layer with a folded LayerNorm apart, and adds them to the parameters' own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backend import requirements
from .backend.op import Backend, Draw, Op, Variant, define
from .device_code.fold_norm import launch_unfold


def reference(
    d_folded_weight: Tensor, d_folded_bias: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor,
    d_weight: Tensor, d_bias: Tensor | None, d_norm_weight: Tensor, d_norm_bias: Tensor,
) -> None:  # fmt: skip
    d_weight.addcmul_(d_folded_weight, norm_weight).addcmul_(d_folded_bias[:, None], norm_bias)
    if d_bias is not None:
        d_bias.add_(d_folded_bias)
    d_norm_weight.add_((d_folded_weight * weight).sum(0))
    d_norm_bias.add_((d_folded_bias[:, None] * weight).sum(0))


def _kernel(*arguments: Any) -> None:
    d_folded_weight, d_folded_bias, weight, norm_weight, norm_bias, *gradients = arguments
    launch_unfold(d_folded_weight, d_folded_bias, weight, norm_weight, norm_bias, gradients, accumulate=True)


def _example(draw: Draw, variant: Variant, _tokens: int) -> tuple:
    (width,) = variant
    layer = (3 * width, width), (3 * width,)
    norm = (width,), (width,)
    return tuple(draw.normal(*shape) for shape in (*layer, layer[0], *norm, *layer, *norm))


def _returning_the_sums(function: Callable[..., None]) -> Callable[..., list[Tensor]]:
    def run(*arguments: Any) -> list[Tensor]:
        gradients = [None if gradient is None else gradient.clone() for gradient in arguments[5:]]
        function(*arguments[:5], *gradients)
        return [gradient for gradient in gradients if gradient is not None]

    return run


OP = define(
    Op(
        "norm_gradient",
        reference,
        (Backend("triton", "kernel", _kernel, requirements.TRITON),),
        _example,
        base_variants=((768,), (512,)),
        observed=_returning_the_sums,
        has_backward=False,
        dtype=torch.float32,
    )
)
