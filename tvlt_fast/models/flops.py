"""The transformers' arithmetic, for the model FLOP utilisation (MFU) that the trainer reports."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .transformer import Transformer


class FlopCounter:
    def __init__(self, model: nn.Module) -> None:
        self._stacks = [module for module in model.modules() if isinstance(module, Transformer)]
        self._total = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for stack in self._stacks:
                hooks.enter_context(stack.register_forward_pre_hook(self._add))
            yield

    def take(self) -> int:
        """The forward FLOPs since the last call, not counting those that activation checkpointing repeats."""
        total = self._total
        self._total = 0
        return total

    def _add(self, stack: Transformer, inputs: tuple) -> None:
        if not torch.is_grad_enabled():  # as in the first pass of gradient caching
            return
        plan = inputs[1]
        self._total += (len(stack.blocks) - 1) * _block_flops(stack.width, plan.lengths, plan.lengths)
        self._total += _block_flops(stack.width, plan.query_lengths, plan.lengths)


def _block_flops(width: int, queries: Tensor, keys: Tensor) -> int:
    return int(4 * width * (width * (5 * queries + keys) + queries * keys).sum())
