"""Argument checks, and the rules for dtypes and devices that all ops follow."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)

Lengths = Tensor | Sequence[int]
Function = TypeVar("Function", bound=Callable)


def assume_constant_result(function: Function) -> Function:
    """As `torch.compiler`'s, which imports the compiler to set this mark, and so adds a second to every start."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number must match and a word stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on device {device} with the other inputs, not on {tensor.device}")


def check_values(conditions: Tensor, message: str) -> None:
    """Raise at once on the host. On a GPU or under compilation, assert in stream order, without waiting."""
    if not conditions.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(conditions.all(), message)
    elif not conditions.all():
        raise ValueError(message)


def host_lengths(name: str, lengths: Lengths, count: int, low: int, high: int) -> Tensor:
    """`count` checked lengths as int64 on the host. Fetching them from a GPU waits for it."""
    if not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths, dtype=None if len(lengths) else torch.int64, device="cpu")
    check_tensor(name, lengths, (count,), INTEGERS)
    lengths = lengths.to("cpu", torch.int64)
    bounds = "the tensor's bounds" if torch.compiler.is_compiling() else f"{low} to {high}"
    check_values((lengths >= low) & (lengths <= high), f"{name} must lie within {bounds}")
    return lengths


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU, which a copy from pageable memory can."""
    if tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)  # strides would cost a pageable copy
    return tensor.to(device)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of matrix products on `tensor`: autocast's where that is on, else its own."""
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
