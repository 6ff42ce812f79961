"""The one pre-norm transformer stack, over packed tokens. Plain layers run as fused ops; all others are called."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import tvlt_kernels as ops

from . import int8
from .layers import is_plain, linear
from .packing import Packing, StackPlan, Subset

# What stands in for `ops.attention`, with its arguments.
Attend = Callable[[Tensor, Tensor, int], Tensor]


@dataclasses.dataclass(frozen=True)
class ScaledAttention:
    """An `Attend` with `ops.attention`'s `qk_scale`, which a plain block fuses."""

    qk_scale: Tensor

    def __call__(self, qkv: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
        return ops.attention(qkv, cu_seqlens, max_len, self.qk_scale)


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """How the models' blocks differ. The defaults are TVLT's."""

    eps: float = 1e-6
    dropout: float = 0.0  # on both branches
    drop_path: float = 0.0  # stochastic depth: the last block's rate, to which the others' rise evenly
    input_biases: bool = True  # of the QKV layer and the MLP's first
    output_biases: bool = True
    activation: str = "gelu"  # one of `ops.ACTIVATIONS`
    rms_norm: bool = False  # before attention and after the last block


class Stream(NamedTuple):
    """The residual stream, and the last branch's output, bias and dropout, which the next norm adds on its way."""

    residual: Tensor
    branch: Tensor | None = None
    branch_bias: Tensor | None = None
    keep: Tensor | None = None  # as in `ops.add_layer_norm`, like `scale`
    scale: Tensor | None = None

    def summed(self) -> Tensor:
        if self.branch is None:
            return self.residual
        return ops.add_branch(self.residual, self.branch, self.branch_bias, self.keep, self.scale)

    def normed(self, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """The whole stream, and its norm."""
        if isinstance(norm, nn.LayerNorm) and _is_fusable(norm):
            residual, branch, branch_bias, keep, scale = self
            return ops.add_layer_norm(residual, branch, branch_bias, norm.weight, norm.bias, norm.eps, keep, scale)
        total = self.summed()
        return total, norm(total)

    def before(self, norm: nn.Module, layer: nn.Linear) -> ops.Folded:
        """The whole stream, and the operands that give a plain `layer`'s output on its norm."""
        if isinstance(norm, nn.LayerNorm) and _is_fusable(norm):
            residual, branch, branch_bias, keep, scale = self
            return ops.add_layer_norm_folded(
                residual, branch, branch_bias, norm.weight, norm.bias, layer.weight, layer.bias, norm.eps, keep, scale
            )
        total, normed = self.normed(norm)
        return ops.Folded(total, normed, layer.weight, layer.bias)


def _is_fusable(norm: nn.LayerNorm) -> bool:
    return is_plain(norm, nn.LayerNorm) and norm.bias is not None


class Block(nn.Module):
    def __init__(self, width: int, heads: int, options: BlockOptions) -> None:
        super().__init__()
        self.heads = heads
        self.options = options
        self.attention_norm = (nn.RMSNorm if options.rms_norm else nn.LayerNorm)(width, options.eps)
        self.qkv = linear(width, 3 * width, options.input_biases)
        self.projection = linear(width, width, options.output_biases)
        self.mlp_norm = nn.LayerNorm(width, options.eps)
        self.up = linear(width, 4 * width, options.input_biases)
        self.down = linear(4 * width, width, options.output_biases)
        self.quantized: int8.Int8Block | None = None  # what runs instead; see inference/speed.py

    def forward(
        self, tokens: Tensor, packing: Packing, attend: Attend | None = None, drop_scales: Tensor | None = None
    ) -> Tensor:
        """[tokens, width] in and out. `drop_scales`, [tokens, 2], multiply the two branches."""
        return self.fused(Stream(tokens), packing, attend, drop_scales).summed()

    def fused(
        self,
        stream: Stream,
        packing: Packing,
        attend: Attend | None = None,
        drop_scales: Tensor | None = None,
        subset: Subset | None = None,
    ) -> Stream:
        """`forward`, leaving its last addition to the next norm."""
        if self.quantized is not None:
            return Stream(self._in_int8(self.quantized, stream.summed(), packing, attend, subset))
        residual, attended = self._attention(stream, packing, attend, subset)
        if subset is not None:
            residual = residual.index_select(0, subset.rows)
            drop_scales = None if drop_scales is None else drop_scales.index_select(0, subset.rows)
        if is_plain(self.projection, nn.Linear):
            stream = Stream(residual, ops.linear(attended.flatten(1), self.projection.weight), self.projection.bias)
        else:
            stream = Stream(residual, self.projection(attended.flatten(1)))
        stream = self._dropped(stream, drop_scales, 0)
        return self._dropped(self._mlp(stream), drop_scales, 1)

    def to_int8(self) -> int8.Int8Block | None:
        """Quantise the weights, unless a layer is one that must be called, such as LoRA's."""
        layers = self.qkv, self.projection, self.up, self.down
        norms: Any = self.attention_norm, self.mlp_norm
        if not all(is_plain(each, nn.Linear) for each in layers) or not all(is_plain(n, nn.LayerNorm) for n in norms):
            return None
        qkv, projection, up, down = (int8.Linear.of(layer.weight, layer.bias) for layer in layers)
        attention_norm, mlp_norm = map(int8.Norm.of, norms)
        return int8.Int8Block(attention_norm, qkv, projection, mlp_norm, up, down, self.heads, self.options.activation)

    def _in_int8(
        self, block: int8.Int8Block, tokens: Tensor, packing: Packing, attend: Attend | None, subset: Subset | None
    ) -> Tensor:
        if attend is None or isinstance(attend, ScaledAttention):
            return block(tokens, packing, subset, None if attend is None else attend.qk_scale)
        out = block.attending_by(lambda qkv: attend(qkv, packing.cu_seqlens, packing.max_len), tokens)
        return out if subset is None else out.index_select(0, subset.rows)

    def _attention(
        self, stream: Stream, packing: Packing, attend: Attend | None, subset: Subset | None
    ) -> tuple[Tensor, Tensor]:
        """The whole stream, and [queries, heads, dim]."""
        if is_plain(self.qkv, nn.Linear):
            residual, x, weight, bias = stream.before(self.attention_norm, self.qkv)
            if attend is None and subset is not None:
                return residual, self._subset_attention(x, weight, bias, packing, subset)
            if attend is None or isinstance(attend, ScaledAttention):
                qk_scale = None if attend is None else attend.qk_scale
                cu_seqlens, max_len, key_weights = packing
                attended = ops.qkv_attention(x, weight, bias, self.heads, cu_seqlens, max_len, qk_scale, key_weights)
            else:
                attended = self._attend(ops.linear(x, weight, bias), packing, attend)
        else:
            residual, x = stream.normed(self.attention_norm)
            attend = attend or functools.partial(ops.attention, key_weights=packing.key_weights)
            attended = self._attend(self.qkv(x), packing, attend)
        return residual, attended if subset is None else attended.index_select(0, subset.rows)

    def _attend(self, qkv: Tensor, packing: Packing, attend: Attend) -> Tensor:
        return attend(qkv.unflatten(1, (3, self.heads, -1)), packing.cu_seqlens, packing.max_len)

    def _subset_attention(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, packing: Packing, subset: Subset
    ) -> Tensor:
        sizes = [x.shape[1], 2 * x.shape[1]]
        q_weight, kv_weight = weight.split(sizes)
        q_bias, kv_bias = (None, None) if bias is None else bias.split(sizes)
        queries = ops.linear(x.index_select(0, subset.rows), q_weight, q_bias).unflatten(1, (self.heads, -1))
        kv = ops.linear(x, kv_weight, kv_bias).unflatten(1, (2, self.heads, -1))
        return ops.subset_attention(queries, subset.packing.cu_seqlens, subset.packing.max_len, kv, *packing)

    def _mlp(self, stream: Stream) -> Stream:
        activation = self.options.activation
        if is_plain(self.up, nn.Linear) and is_plain(self.down, nn.Linear):
            residual, x, weight, bias = stream.before(self.mlp_norm, self.up)
            return Stream(residual, ops.mlp(x, weight, bias, self.down.weight, activation), self.down.bias)
        residual, x = stream.normed(self.mlp_norm)
        return Stream(residual, self.down(ops.ACTIVATIONS[activation](self.up(x))))

    def _dropped(self, stream: Stream, drop_scales: Tensor | None, column: int) -> Stream:
        """With dropout and stochastic depth on its branch."""
        dropout = self.options.dropout if self.training else 0.0
        keep = None
        scale = None if drop_scales is None else drop_scales[:, column].float()
        if dropout:
            keep = torch.empty_like(stream.residual, dtype=torch.bool).bernoulli_(1 - dropout)
            scale = keep.new_ones(keep.shape[0], dtype=torch.float32) if scale is None else scale
            scale = scale / (1 - dropout)
        return Stream(stream.residual, stream.branch, stream.branch_bias, keep, scale)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, heads: int, options: BlockOptions | None = None) -> None:
        super().__init__()
        options = options or BlockOptions()
        self.width = width
        self.drop_path = options.drop_path
        self.activation_checkpointing = False  # keep only each block's input, and run the block again in the backward
        self.blocks = nn.ModuleList(Block(width, heads, options) for _ in range(depth))
        self.norm = (nn.RMSNorm if options.rms_norm else nn.LayerNorm)(width, options.eps)

    def forward(self, tokens: Tensor, plan: StackPlan, attend: Attend | None = None) -> Tensor:
        """The final norm of the tokens that the plan reads, [tokens, width].

        If the plan has `layers`, that comes first in [1 + layers, tokens, width], and then those blocks' outputs.
        """
        stream = Stream(tokens)
        drop_scales = self._drop_scales(tokens, plan)
        hidden_states = []
        for index, block in enumerate(self.blocks):
            subset = plan.subset if index == len(self.blocks) - 1 else None
            scales = None if drop_scales is None else drop_scales[:, index]
            arguments = block, stream, plan.packing, attend, scales, subset
            if self.activation_checkpointing:
                stream = checkpoint(_run_block, *arguments, use_reentrant=False)
            else:
                stream = _run_block(*arguments)
            if plan.layers and index in plan.layers:
                hidden_states.append(stream.summed())
        _total, states = stream.normed(self.norm)
        return states if plan.layers is None else torch.stack([states, *hidden_states])

    def _drop_scales(self, tokens: Tensor, plan: StackPlan) -> Tensor | None:
        """[tokens, depth, 2]: 0 where a token's sequence skips a branch, and else what keeps the mean."""
        if not (self.training and self.drop_path):
            return None
        depth = len(self.blocks)
        lengths = plan.packing.cu_seqlens.diff()
        noise = plan.drop_noise
        if noise is None:
            noise = torch.rand(lengths.shape[0], depth, 2, device=tokens.device)
        rates = self.drop_path / depth * torch.arange(1, depth + 1, device=tokens.device)[:, None]
        scales = (ops.to_device(noise, tokens.device) >= rates) / (1 - rates)
        return scales.repeat_interleave(lengths, 0, output_size=tokens.shape[0])


def _run_block(
    block: nn.Module,
    stream: Stream,
    packing: Packing,
    attend: Attend | None,
    drop_scales: Tensor | None,
    subset: Subset | None,
) -> Stream:
    if isinstance(block, Block) and is_plain(block, Block):
        return block.fused(stream, packing, attend, drop_scales, subset)
    tokens = block(stream.summed(), packing, attend, drop_scales)  # whoever watches it sees every token
    return Stream(tokens if subset is None else tokens.index_select(0, subset.rows))
