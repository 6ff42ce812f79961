"""A linear layer whose three products run in 8-bit floats, on torch's scaled matmul.

Each tensor is scaled by its own largest value, anew on every call: E4M3 for inputs and weights, and E5M2,
with its wider range, for gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import check_tensor, compute_dtype

ALIGNMENT = 16  # cuBLAS wants the summed dimension, and a result's width, in multiples of this


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias for `x` [tokens, inputs]. On a GPU it needs sm_89 or later."""
    check_tensor("x", x, ("tokens", "inputs"))
    check_tensor("weight", weight, ("outputs", x.shape[1]), device=x.device)
    if weight.shape[0] % ALIGNMENT or weight.shape[1] % ALIGNMENT:
        raise ValueError(f"both sizes of weight must be multiples of {ALIGNMENT}, not {list(weight.shape)}")
    dtype = compute_dtype(x)
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"fp8_linear needs half-precision input or autocast, not {dtype}")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], device=x.device)
        bias = bias.to(dtype)
    if x.shape[0] == 0:
        return F.linear(x.to(dtype), weight.to(dtype), bias)
    return _Fp8Linear.apply(x, weight, bias, dtype)


def _quantise(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Rows padded with zeros, laid out by rows and by columns, and the scale that restores their size."""
    largest = torch.finfo(dtype).max
    scale = values.abs().amax().float().clamp(min=1e-30) / largest
    padded = F.pad(values.float(), (0, 0, 0, -values.shape[0] % ALIGNMENT))
    by_rows = (padded / scale).clamp(-largest, largest).to(dtype).contiguous()
    return by_rows, by_rows.T.contiguous().T, scale


@functools.cache
def _quantiser(on_gpu: bool) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """Uncompiled, its eight passes over the tensor would cost more than 8-bit products save."""
    return torch.compile(_quantise, dynamic=True) if on_gpu else _quantise


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            x_rows, x_columns, x_scale = _quantiser(x.is_cuda)(x.detach(), torch.float8_e4m3fn)
            weight_rows, weight_columns, weight_scale = _quantiser(x.is_cuda)(weight.detach(), torch.float8_e4m3fn)
            ctx.save_for_backward(x_columns, x_scale, weight_columns, weight_scale)
            return torch._scaled_mm(x_rows[: len(x)], weight_rows.T, x_scale, weight_scale, bias, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x_columns, x_scale, weight_columns, weight_scale = ctx.saved_tensors
        d_rows, d_columns, d_scale = _quantiser(d_out.is_cuda)(d_out, torch.float8_e5m2)
        d_x = torch._scaled_mm(d_rows[: len(d_out)], weight_columns, d_scale, weight_scale, out_dtype=d_out.dtype)
        d_weight = torch._scaled_mm(d_columns.T, x_columns, d_scale, x_scale, out_dtype=d_out.dtype)
        return d_x, d_weight, d_out.sum(0) if ctx.needs_input_grad[2] else None, None
