"""The step between two branches of a pre-norm transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Variant, define
from ..device_code import add_layer_norm as kernels
from ..device_code.registration import is_untransformed
from ..tensors import check_tensor, compute_dtype, widened
from ..working_weights import working_copy


def add_layer_norm(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, weight: Tensor, bias: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns stream = residual + branch + branch_bias, and its LayerNorm; all are [tokens, width].

    The stream keeps the residual's dtype. The norm has autocast's, else the branch's, else the residual's.
    """
    arguments = residual, branch, branch_bias, weight, bias
    dtype = checked_dtype(*arguments)
    return run(OP, residual.shape[1:], residual.device, dtype, *arguments, eps, dtype)


def checked_dtype(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, weight: Tensor, bias: Tensor
) -> torch.dtype:
    """The norm's dtype, once the arguments are checked."""
    check_tensor("residual", residual, ("tokens", "width"))
    width = residual.shape[1]
    device = residual.device
    check_tensor("weight", weight, (width,), device=device)
    check_tensor("bias", bias, (width,), device=device)
    if branch is not None:
        check_tensor("branch", branch, residual.shape, device=device)
    if branch_bias is not None:
        if branch is None:
            raise ValueError("branch_bias needs a branch")
        check_tensor("branch_bias", branch_bias, (width,), device=device)
    return compute_dtype(residual if branch is None else branch)


def reference(
    residual: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    stream = residual
    if branch is not None:
        stream = widened(residual) + branch
        stream = (stream if branch_bias is None else stream + branch_bias).to(residual.dtype)
    wide = widened(stream)
    return stream, F.layer_norm(wide, weight.shape, weight.to(wide.dtype), bias.to(wide.dtype), eps).to(dtype)


def on_kernel(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, *others: object
) -> tuple[Tensor, Tensor]:
    if branch_bias is not None:
        branch_bias = working_copy(branch_bias, branch_bias.dtype)
    if branch is None and is_untransformed(residual) and torch.is_grad_enabled() and residual.requires_grad:
        return kernels.PassingStreamThrough.apply(residual, None, None, *others)[:2]
    stream, normed, _rstd = kernels.add_layer_norm(residual, branch, branch_bias, *others)
    return residual if branch is None else stream, normed


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    vectors = (draw.leaf(*variant, dtype=torch.float32) for _ in range(3))
    return (draw.leaf(tokens, *variant, dtype=torch.float32), draw.leaf(tokens, *variant), *vectors, 1e-6, draw.dtype)


BACKENDS = (Backend("triton", "kernel", on_kernel, requirements.TRITON, kernels.candidates),)
OP = define(Op("add_layer_norm", reference, BACKENDS, _example, base_variants=((768,), (512,))))
