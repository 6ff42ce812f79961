"""The one pre-norm transformer stack, over packed tokens: [tokens, width] plus each sequence's length."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import tvlt_kernels as ops

EPSILON = 1e-6


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Packing(NamedTuple):
    cu_seqlens: Tensor
    max_len: int

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packing":
        return cls(ops.cumulative_lengths(lengths, device), int(lengths.max()) if len(lengths) else 0)


class Subset(NamedTuple):
    """The tokens whose outputs are read."""

    rows: Tensor
    packing: Packing


class Stream(NamedTuple):
    """The residual stream, and the last branch's output and bias, which the next norm adds on its way."""

    residual: Tensor
    branch: Tensor | None = None
    branch_bias: Tensor | None = None

    def normed(self, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        return ops.add_layer_norm(*self, norm.weight, norm.bias, norm.eps)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_shape = heads, width // heads
        self.attention_norm = nn.LayerNorm(width, EPSILON)
        self.qkv, self.projection = linear(width, 3 * width), linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, EPSILON)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)
        self.fp8 = False  # run the four linear layers in 8-bit floats

    def forward(self, stream: Stream, packing: Packing, subset: Subset | None) -> Stream:
        residual, x = stream.normed(self.attention_norm)
        if subset is None:
            mixed = ops.attention(
                self._linear(x, self.qkv.weight, self.qkv.bias).unflatten(1, (3, *self.head_shape)), *packing
            )
        else:
            residual, mixed = residual.index_select(0, subset.rows), self._attend_subset(x, packing, subset)
        branch = self._linear(mixed.flatten(1), self.projection.weight)
        residual, x = Stream(residual, branch, self.projection.bias).normed(self.mlp_norm)
        return Stream(residual, self._mlp(x), self.down.bias)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.fp8_linear(x, weight, bias) if self.fp8 else F.linear(x, weight, bias)

    def _mlp(self, x: Tensor) -> Tensor:
        if self.fp8:
            return self._linear(F.gelu(self._linear(x, self.up.weight, self.up.bias)), self.down.weight)
        return ops.mlp(x, self.up.weight, self.up.bias, self.down.weight)

    def _attend_subset(self, x: Tensor, packing: Packing, subset: Subset) -> Tensor:
        sizes = [x.shape[1], 2 * x.shape[1]]
        (q_weight, kv_weight), (q_bias, kv_bias) = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
        queries = self._linear(x.index_select(0, subset.rows), q_weight, q_bias).unflatten(1, self.head_shape)
        kv = self._linear(x, kv_weight, kv_bias).unflatten(1, (2, *self.head_shape))
        return ops.subset_attention(queries, *subset.packing, kv, *packing)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, EPSILON)
        self.recompute = False  # keep only each block's input, and run the block again in the backward
        self.forward_flops = 0  # a running total, for the utilisation that the trainer reports

    def forward(self, tokens: Tensor, lengths: Tensor, wanted: Tensor | None = None) -> Tensor:
        """`lengths` and `wanted` are on the host. Given `wanted`, one flag a token, only those tokens are
        returned, and the last block spends nothing on the others beyond their keys and values.
        """
        packing, subset, wanted_lengths = Packing.of(lengths, tokens.device), None, lengths
        if wanted is not None:
            wanted_before = F.pad(wanted.cumsum(0), (1, 0))
            wanted_lengths = wanted_before[F.pad(lengths.cumsum(0), (1, 0))].diff()
            rows = ops.to_device(wanted.nonzero()[:, 0], tokens.device)
            subset = Subset(rows, Packing.of(wanted_lengths, tokens.device))
        self.forward_flops += (len(self.blocks) - 1) * self._block_flops(lengths, lengths)
        self.forward_flops += self._block_flops(wanted_lengths, lengths)

        stream = Stream(tokens)
        for block in self.blocks:
            arguments = stream, packing, subset if block is self.blocks[-1] else None
            stream = checkpoint(block, *arguments, use_reentrant=False) if self.recompute else block(*arguments)
        return stream.normed(self.norm)[1]

    def _block_flops(self, queries: Tensor, keys: Tensor) -> int:
        width = self.norm.weight.shape[0]
        return int(4 * width * (width * (5 * queries + keys) + queries * keys).sum())
