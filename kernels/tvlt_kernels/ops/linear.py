"""A linear layer on the device's fastest library, which takes part in `fused_gradient_accumulation`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..main_grad import main_grad_of, weight_gradient
from ..onednn import fastest_linear
from ..tensors import check_tensor, compute_dtype
from ..working_weights import working_copy


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for `x` [tokens, inputs]."""
    check_tensor("x", x, ("tokens", "inputs"))
    check_tensor("weight", weight, ("outputs", x.shape[1]), device=x.device)
    dtype = compute_dtype(x)
    if compute_dtype(weight) != dtype:
        raise TypeError(f"outside autocast, weight must have x's dtype, {dtype}")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], device=x.device)
    weight = working_copy(weight, dtype)
    if torch.compiler.is_compiling() or main_grad_of(weight) is None:
        return fastest_linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))
    return _AccumulatingLinear.apply(x.to(dtype), weight, bias)


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad = main_grad_of(weight)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        needs_x, _needs_weight, needs_bias = ctx.needs_input_grad
        d_weight = weight_gradient(d_out, x, ctx.main_grad)
        d_bias = d_out.sum(0, dtype=torch.float32) if needs_bias else None
        return d_out @ weight if needs_x else None, d_weight, d_bias
