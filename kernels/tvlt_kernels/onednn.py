"""Float32 matrix products by oneDNN, on the processors where torch's own choice, MKL, reaches half its speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .device_code.registration import is_untransformed

MIN_MULTIPLICATIONS = 2**24  # fewer do not repay the kernel that oneDNN generates for each new shape

_CPU = torch.cpu.get_capabilities()
# MKL leaves AVX-512 unused on AMD's processors, and only they have SSE4a.
BEATS_MKL = bool(_CPU.get("sse4a") and _CPU.get("avx512_f")) and torch.backends.mkldnn.is_available()


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for `x` [tokens, inputs]."""
    if _suits_onednn(x, weight):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (BEATS_MKL and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return False
    if not (is_untransformed(x) and is_untransformed(weight)) or torch._C._len_torch_dispatch_stack():
        return False  # tracers, transforms and FLOP counters know only the usual op
    return bool(torch.backends.mkldnn.enabled) and len(x) * weight.numel() >= MIN_MULTIPLICATIONS


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _needs_bias = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        is_dense = weight.is_contiguous() or weight.T.is_contiguous()  # oneDNN has only a naive loop for the others
        weight = weight if is_dense else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        d_x = fastest_linear(d_out, weight.T) if needs_x else None
        d_weight = _weight_gradient(d_out, x) if needs_weight else None
        return d_x, d_weight, d_out.sum(0) if needs_bias else None


def _weight_gradient(d_out: Tensor, x: Tensor) -> Tensor:
    """d_out.T @ x. The first operand gets a transposed copy, so that is the narrower one."""
    if d_out.shape[1] <= x.shape[1]:
        return fastest_linear(d_out.T, x.T)
    return fastest_linear(x.T, d_out.T).T
