"""Half-precision copies of the weights that are made once an optimiser step, not once a forward pass."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import norm_gradient
from .backend.choice import run
from .device_code import fold_norm as kernels
from .main_grad import attach_main_grad


class _Fold(NamedTuple):
    """The norm's gradients come from the folded layer's, so those cannot share the parameters' own `.grad`."""

    weight: Tensor
    bias: Tensor
    d_weight: Tensor
    d_bias: Tensor


@dataclasses.dataclass
class _Copies:
    """Tensors hash by identity, so the parameters themselves are the keys."""

    casts: dict[tuple, Tensor] = dataclasses.field(default_factory=dict)
    folds: dict[tuple, _Fold] = dataclasses.field(default_factory=dict)


_copies: _Copies | None = None  # for all threads, as activation checkpointing runs a forward on autograd's


@contextlib.contextmanager
def fused_gradient_accumulation() -> Iterator[None]:
    """Put around all the forward and backward passes of one optimiser step. The weights must not change inside.

    Each float32 parameter is then cast once, and the GEMMs add its gradient straight to `.grad`, which is whole once
    the block ends. Hooks on those gradients do not fire, so it does not suit DistributedDataParallel or FSDP.
    """
    global _copies
    if _copies is not None:
        raise RuntimeError("fused_gradient_accumulation is already in use, and does not nest")
    copies = _Copies()
    _copies = copies
    try:
        yield
    finally:
        _copies = None
    for (*parameters, _dtype), fold in copies.folds.items():
        weight, _bias, norm_weight, norm_bias = parameters
        gradients = [None if parameter is None else _grad_of(parameter) for parameter in parameters]
        arguments = fold.d_weight, fold.d_bias, weight, norm_weight, norm_bias, *gradients
        run(norm_gradient.OP, weight.shape[1:], weight.device, weight.dtype, *arguments)


def working_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in `dtype`."""
    copies = _copies_for(weight)
    if copies is None or (weight.dtype == dtype and weight.ndim > 1):
        return weight.to(dtype)
    if (weight, dtype) not in copies.casts:
        copies.casts[weight, dtype] = attach_main_grad(weight.detach().to(dtype), _grad_of(weight))
    return copies.casts[weight, dtype]


def folded_copy(
    weight: Tensor, bias: Tensor | None, norm_weight: Tensor, norm_bias: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A linear layer in `dtype`, with the weight and bias of the LayerNorm before it folded in."""
    key = weight, bias, norm_weight, norm_bias, dtype
    copies = _copies_for(weight, bias, norm_weight, norm_bias)
    if copies is None or torch.are_deterministic_algorithms_enabled():  # unfolding in place sums in no fixed order
        return kernels.fold_norm(*key)
    if key not in copies.folds:
        with torch.no_grad():
            folded_weight, folded_bias = kernels.fold_norm(*key)
        d_weight, d_bias = weight.new_zeros(weight.numel() + len(weight)).split([weight.numel(), len(weight)])
        d_weight = d_weight.view(weight.shape)
        attach_main_grad(folded_weight, d_weight)
        attach_main_grad(folded_bias, d_bias)
        copies.folds[key] = _Fold(folded_weight, folded_bias, d_weight, d_bias)
    return copies.folds[key].weight, copies.folds[key].bias


def _copies_for(*tensors: Tensor | None) -> _Copies | None:
    """This step's copies, if there is a step and these tensors are float32 parameters that it trains."""
    if torch.compiler.is_compiling() or _copies is None or not torch.is_grad_enabled():
        return None
    return _copies if all(tensor is None or _is_trained(tensor) for tensor in tensors) else None


def _is_trained(tensor: Tensor) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return is_plain and tensor.requires_grad and (tensor.grad is None or tensor.grad.is_contiguous())


def _grad_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
