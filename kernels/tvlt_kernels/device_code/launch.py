"""What all kernels share on the host: registration and launching."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.fake_tensor import is_fake


def registered(launcher: Callable[..., Any]) -> CustomOpDef:
    """Make `launcher` the op `torch.ops.tvlt_kernels.<its name>`.

    It doubles as its own shape function: under tracing it allocates its outputs and `launch` does nothing.
    """
    op = torch.library.custom_op(f"tvlt_kernels::{launcher.__name__}", launcher, mutates_args=())
    op.register_fake(launcher)
    return op


@functools.cache
def read_tiles(tiles: str) -> dict[str, dict[str, int]]:
    """Tile sizes cross the op boundary as JSON, since its schema has no type for a mapping."""
    return json.loads(tiles)


def is_traced(tensor: Tensor) -> bool:
    return tensor.is_meta or is_fake(tensor)


def launch(kernel: Any, programs: int, first: Tensor, /, *others: object, **constants: object) -> None:
    """Run a Triton kernel on `first`'s device and that device's current stream."""
    if is_traced(first) or programs == 0:
        return
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *others, **constants)


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two_above(size: int) -> int:
    return 1 << (int(size) - 1).bit_length()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def count_tiles(rows: int, width: int, tile: dict[str, int]) -> int:
    """The programs that a kernel built on `locate_tile` needs."""
    return divide_up(rows, tile["ROWS"]) * divide_up(width, tile["COLUMNS"])
