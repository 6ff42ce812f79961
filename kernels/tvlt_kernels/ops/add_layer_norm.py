"""The step between two branches of a pre-norm transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define
from ..device_code import add_layer_norm as kernels
from ..tensors import check_tensor, compute_dtype, widened


def add_layer_norm(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, weight: Tensor, bias: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns stream = residual + branch + branch_bias, and its LayerNorm; all are [tokens, width].

    The stream keeps the residual's dtype. The norm has autocast's, else the branch's, else the residual's.
    """
    check_tensor("residual", residual, ("tokens", "width"))
    width, device = residual.shape[1], residual.device
    check_tensor("weight", weight, (width,), device=device)
    check_tensor("bias", bias, (width,), device=device)
    if branch is not None:
        check_tensor("branch", branch, residual.shape, device=device)
    if branch_bias is not None:
        if branch is None:
            raise ValueError("branch_bias needs a branch")
        check_tensor("branch_bias", branch_bias, (width,), device=device)
    dtype = compute_dtype(residual if branch is None else branch)
    return run(OP, (width,), device, dtype, residual, branch, branch_bias, weight, bias, eps, dtype)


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


def _kernel(residual: Tensor, branch: Tensor | None, *others: object) -> tuple[Tensor, Tensor]:
    stream, normed = kernels.add_layer_norm(residual, branch, *others)
    return residual if branch is None else stream, normed


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    vectors = (draw.leaf(*variant, dtype=torch.float32) for _ in range(3))
    return (draw.leaf(tokens, *variant, dtype=torch.float32), draw.leaf(tokens, *variant), *vectors, 1e-6, draw.dtype)


OP = define(Op("add_layer_norm", reference, _kernel, _example, base_variants=((768,), (512,))))
