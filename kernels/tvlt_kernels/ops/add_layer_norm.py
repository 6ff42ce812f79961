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
    residual: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-6,
    keep: Tensor | None = None,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns stream = residual + (branch + branch_bias) * keep * scale, and its LayerNorm; all are [tokens, width].

    For dropout and stochastic depth, `keep` holds a flag for each value and `scale` a float32 constant for each token.
    The stream keeps the residual's dtype. The norm has autocast's, else the branch's, else the residual's.
    """
    arguments = residual, branch, branch_bias, weight, bias
    dtype = checked_dtype(*arguments, keep, scale)
    return run(OP, residual.shape[1:], residual.device, dtype, *arguments, eps, dtype, keep, scale)


def checked_dtype(
    residual: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    keep: Tensor | None,
    scale: Tensor | None,
) -> torch.dtype:
    """The norm's dtype, once the arguments are checked."""
    check_tensor("residual", residual, ("tokens", "width"))
    width = residual.shape[1]
    device = residual.device
    check_tensor("weight", weight, (width,), device=device)
    check_tensor("bias", bias, (width,), device=device)
    if branch is not None:
        check_tensor("branch", branch, residual.shape, device=device)
    elif branch_bias is not None or keep is not None or scale is not None:
        raise ValueError("branch_bias needs a branch, and so do keep and scale")
    if branch_bias is not None:
        check_tensor("branch_bias", branch_bias, (width,), device=device)
    if keep is not None:
        check_tensor("keep", keep, residual.shape, (torch.bool,), device)
    if scale is not None:
        check_tensor("scale", scale, residual.shape[:1], (torch.float32,), device)
        if scale.requires_grad:
            raise ValueError("scale is a constant, and must not require a gradient")
    return compute_dtype(residual if branch is None else branch)


def add_branch(
    residual: Tensor, branch: Tensor, branch_bias: Tensor | None, keep: Tensor | None, scale: Tensor | None
) -> Tensor:
    """The stream alone, in PyTorch, for a norm that cannot be fused."""
    if keep is None and scale is None:
        return residual + branch if branch_bias is None else residual + branch + branch_bias
    dropped = widened(branch) if branch_bias is None else widened(branch) + branch_bias
    if keep is not None:
        dropped = dropped * keep
    if scale is not None:
        dropped = dropped * scale[:, None]
    return residual + dropped.to(residual.dtype)


def reference(
    residual: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
    keep: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    stream = residual
    if branch is not None:
        stream = add_branch(widened(residual), branch, branch_bias, keep, scale).to(residual.dtype)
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
    residual = draw.leaf(tokens, *variant, dtype=torch.float32)
    return residual, draw.leaf(tokens, *variant), *vectors, 1e-6, draw.dtype, None, None


def with_dropout(draw: Draw, arguments: tuple) -> tuple:
    """An example whose last two arguments are filled in."""
    tokens, width = arguments[0].shape
    keep = draw.normal(tokens, width, dtype=torch.float32) > -1
    scale = draw.normal(tokens, dtype=torch.float32).clamp(min=0)
    return *arguments[:-2], keep, scale


OP = define(
    Op(
        "add_layer_norm",
        reference,
        (Backend("triton", "kernel", on_kernel, requirements.TRITON, kernels.candidates),),
        _example,
        base_variants=((768,), (512,)),
        hard_examples=lambda draw, variant: [with_dropout(draw, _example(draw, variant, 301))],
        completed=with_dropout,
    )
)
