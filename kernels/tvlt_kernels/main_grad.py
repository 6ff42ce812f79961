"""Gradients that are added straight to a float32 buffer, the `main_grad`, instead of passing through autograd.

`working_weights` gives such a buffer to the copies of the weights that it makes.
"""

import functools

import torch
from torch import Tensor

from .backend import requirements
from .backend.choice import run
from .backend.op import Backend, Draw, Op, Variant, define

_ATTRIBUTE = "_tvlt_main_grad"


def attach_main_grad(working: Tensor, main_grad: Tensor) -> Tensor:
    """Make `working` a leaf whose gradient goes to `main_grad`, whichever op produces it."""

    def move(leaf: Tensor) -> None:
        if leaf.grad is not None:  # from an op that knows nothing of this
            main_grad.add_(leaf.grad)
            leaf.grad = None

    setattr(working.requires_grad_(), _ATTRIBUTE, main_grad)
    working.register_post_accumulate_grad_hook(move)
    return working


def main_grad_of(tensor: Tensor | None) -> Tensor | None:
    return getattr(tensor, _ATTRIBUTE, None)


def weight_gradient(d_out: Tensor, x: Tensor, main_grad: Tensor | None) -> Tensor | None:
    """A linear layer's, or None once it has been added to `main_grad`."""
    if main_grad is None:
        return d_out.T @ x
    run(OP, (), x.device, x.dtype, main_grad, d_out, x)
    return None


def bias_gradient(rows: Tensor, main_grad: Tensor | None) -> Tensor | None:
    """The sum of float32 `rows`, or None once it has been added to `main_grad`."""
    if main_grad is None:
        return rows.sum(0)
    ones = _ones(1 << len(rows).bit_length(), rows.device)
    main_grad.addmv_(rows.T, ones[: len(rows)])  # one launch, where a sum and an addition are two
    return None


@functools.cache
def _ones(count: int, device: torch.device) -> Tensor:
    return torch.ones(count, dtype=torch.float32, device=device)


def reference(main_grad: Tensor, d_out: Tensor, x: Tensor) -> Tensor:
    return main_grad.add_(d_out.T @ x)


@torch.library.custom_op("tvlt_kernels::add_product", mutates_args=["main_grad"])
def _add_product(main_grad: Tensor, d_out: Tensor, x: Tensor) -> None:
    torch.addmm(main_grad, d_out.T, x, out_dtype=main_grad.dtype, out=main_grad)


@_add_product.register_kernel("cpu")
def _add_widened_product(main_grad: Tensor, d_out: Tensor, x: Tensor) -> None:
    """The CPU's GEMM has no mixed precision."""
    main_grad.addmm_(d_out.T.float(), x.float())


def _inside_gemm(main_grad: Tensor, d_out: Tensor, x: Tensor) -> Tensor:
    _add_product(main_grad, d_out, x)
    return main_grad


def _example(draw: Draw, _variant: Variant, tokens: int) -> tuple:
    return draw.normal(2304, 768, dtype=torch.float32), draw.normal(tokens, 2304), draw.normal(tokens, 768)


REQUIREMENTS = requirements.needs_gpu_or_interpreter, requirements.needs_tensor_core_dtype
OP = define(
    Op(
        "weight_gradient",
        reference,
        (Backend("cublas", "library", _inside_gemm, REQUIREMENTS),),
        _example,
        base_variants=((),),
        timed_tokens=lambda _variant: 32 * 520,
        observed=lambda function: lambda main_grad, *operands: function(main_grad.clone(), *operands),
        completed=None,
        has_backward=False,
    )
)
