"""What the back end needs to know about an op in order to run it, check it and time it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The sizes that an op's kernels are compiled for, such as attention's head size.
Variant = tuple[int, ...]


class Draw:
    """Seeded random inputs that leave the global generator alone."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self._generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float32)
        return (scale * values).to(dtype or self.dtype)

    def leaf(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape, scale=scale, dtype=dtype).requires_grad_()

    def pixels(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self._generator, device=self.device, dtype=torch.uint8)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable[..., Any]  # plain PyTorch; the CPU path
    kernel: Callable[..., Any]  # the reference's arguments, then the tiles
    example: Callable[[Draw, Variant, int], tuple]  # arguments for about that many tokens
    base_variants: tuple[Variant, ...]  # those of the base TVLT model
    library: Callable[..., Any] | None = None  # a faster PyTorch route for GPUs, in half precision
    needs_half: bool = False  # its kernel is built on half-precision tensor cores
    dtype: torch.dtype | None = None  # what it computes in, where that does not follow autocast
    refuses: Callable[[Variant], str | None] = lambda _variant: None  # why its kernel cannot take a variant
    extension: str | None = None  # the compiled module that its kernel lives in
    # Errors this small, relative to the largest value, pass whatever PyTorch's own is: in float32 the
    # ratio of two errors says only in which order the sums were taken.
    negligible_error: float = 2e-6


OPS: dict[str, Op] = {}


def define(op: Op) -> Op:
    OPS[op.name] = op
    return op
