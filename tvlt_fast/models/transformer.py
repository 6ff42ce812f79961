"""The one pre-norm transformer stack, over packed tokens: [tokens, width] plus each sequence's length."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import tvlt_kernels as ops


@dataclasses.dataclass(frozen=True)
class Style:
    """How the models' blocks differ. The defaults are TVLT's."""

    epsilon: float = 1e-6
    dropout: float = 0.0  # on both branches
    input_biases: bool = True  # of the QKV layer and the MLP's first
    output_biases: bool = True
    quick_gelu: bool = False  # x * sigmoid(1.702 x)
    rms_norm: bool = False  # before attention and after the last block


TVLT = Style()


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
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


Attend = Callable[[Tensor, Tensor, int], Tensor]  # what stands in for `ops.attention`, with its arguments


class Stream(NamedTuple):
    """The residual stream, and the last branch's output and bias, which the next norm adds on its way."""

    residual: Tensor
    branch: Tensor | None = None
    branch_bias: Tensor | None = None

    def normed(self, norm: nn.LayerNorm | nn.RMSNorm) -> tuple[Tensor, Tensor]:
        if isinstance(norm, nn.LayerNorm):
            return ops.add_layer_norm(*self, norm.weight, norm.bias, norm.eps)
        residual = sum((each for each in self[1:] if each is not None), self.residual)
        return residual, norm(residual)

    def before(self, norm: nn.LayerNorm | nn.RMSNorm, layer: nn.Linear) -> ops.Folded:
        """The stream, and the operands that give `layer`'s output on its norm."""
        if isinstance(norm, nn.LayerNorm):
            return ops.add_layer_norm_folded(*self, norm.weight, norm.bias, layer.weight, layer.bias, norm.eps)
        return ops.Folded(*self.normed(norm), layer.weight, layer.bias)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, style: Style) -> None:
        super().__init__()
        self.head_shape = heads, width // heads
        self.style = style
        self.attention_norm = (nn.RMSNorm if style.rms_norm else nn.LayerNorm)(width, style.epsilon)
        self.qkv = linear(width, 3 * width, style.input_biases)
        self.projection = linear(width, width, style.output_biases)
        self.mlp_norm = nn.LayerNorm(width, style.epsilon)
        self.up = linear(width, 4 * width, style.input_biases)
        self.down = linear(4 * width, width, style.output_biases)

    def forward(self, stream: Stream, packing: Packing, subset: Subset | None, attend: Attend | None) -> Stream:
        residual, x, weight, bias = stream.before(self.attention_norm, self.qkv)
        if attend is not None:
            qkv = ops.linear(x, weight, bias).unflatten(1, (3, *self.head_shape))
            mixed = attend(qkv, *packing)
            mixed = mixed if subset is None else mixed.index_select(0, subset.rows)
        elif subset is not None:
            mixed = self._attend_subset(x, weight, bias, packing, subset)
        else:
            mixed = ops.qkv_attention(x, weight, bias, self.head_shape[0], *packing)
        residual = residual if subset is None else residual.index_select(0, subset.rows)
        stream = self._joined(residual, ops.linear(mixed.flatten(1), self.projection.weight), self.projection.bias)

        residual, x, weight, bias = stream.before(self.mlp_norm, self.up)
        branch = ops.mlp(x, weight, bias, self.down.weight, "quick_gelu" if self.style.quick_gelu else "gelu")
        return self._joined(residual, branch, self.down.bias)

    def _joined(self, residual: Tensor, branch: Tensor, bias: Tensor | None) -> Stream:
        if not (self.training and self.style.dropout):
            return Stream(residual, branch, bias)
        biased = branch if bias is None else branch + bias.to(branch.dtype)
        return Stream(residual, F.dropout(biased, self.style.dropout))

    def _attend_subset(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, packing: Packing, subset: Subset
    ) -> Tensor:
        sizes = [x.shape[1], 2 * x.shape[1]]
        q_weight, kv_weight = weight.split(sizes)
        q_bias, kv_bias = (None, None) if bias is None else bias.split(sizes)
        queries = ops.linear(x.index_select(0, subset.rows), q_weight, q_bias).unflatten(1, self.head_shape)
        kv = ops.linear(x, kv_weight, kv_bias).unflatten(1, (2, *self.head_shape))
        return ops.subset_attention(queries, *subset.packing, kv, *packing)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, heads: int, style: Style = TVLT) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads, style) for _ in range(depth))
        self.norm = (nn.RMSNorm if style.rms_norm else nn.LayerNorm)(width, style.epsilon)
        self.recompute = False  # keep only each block's input, and run the block again in the backward
        self.forward_flops = 0  # a running total, for the utilisation that the trainer reports

    def forward(
        self, tokens: Tensor, lengths: Tensor, wanted: Tensor | None = None, attend: Attend | None = None
    ) -> Tensor:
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
        return self.run(tokens, packing, subset, attend)

    def run(self, tokens: Tensor, packing: Packing, subset: Subset | None, attend: Attend | None = None) -> Tensor:
        """`forward`, with its plan already on the device."""
        stream = Stream(tokens)
        for block in self.blocks:
            arguments = stream, packing, subset if block is self.blocks[-1] else None, attend
            stream = checkpoint(block, *arguments, use_reentrant=False) if self.recompute else block(*arguments)
        return stream.normed(self.norm)[1]

    def _block_flops(self, queries: Tensor, keys: Tensor) -> int:
        width = self.norm.weight.shape[0]
        return int(4 * width * (width * (5 * queries + keys) + queries * keys).sum())
