"""An accelerated block in int8, for inference on a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..models.int8 import Int8Block, Linear, Norm
from ..models.packing import Packing
from . import attention
from .block import Attend, fused_qkv, is_plain_linear
from .layouts import Layout, find, is_batch_first
from .probe import Plan


class QuantizedCopy(NamedTuple):
    stamp: list[tuple]  # of the weights that it was made from
    block: Int8Block


def obstacle(block: nn.Module, layout: Layout) -> str | None:
    """Say why this call must run in floats, if it must."""
    if not find(block, layout.norms[0]).weight.is_cpu:
        return "int8 is for CPUs"
    if torch.is_grad_enabled() or block.training:
        return "int8 is for inference, so it needs model.eval() and torch.no_grad()"
    if not all(is_plain_linear(find(block, path)) for path in layout.linears):
        return "it has a layer that must be called, such as LoRA's; merge that first"
    return None


def up_to_date(copy: QuantizedCopy | None, block: nn.Module, layout: Layout, plan: Plan) -> QuantizedCopy:
    """Quantise the block's weights, unless they are as they were for `copy`."""
    stamp = [(plan.heads, plan.activation), *map(_stamp, block.parameters())]
    if copy is not None and copy.stamp == stamp:
        return copy

    def scaled(path: str, scale_path: str) -> Linear:
        layer = find(block, path)
        scale = find(block, scale_path)
        linear = Linear.of(layer.weight, layer.bias)
        return linear if scale is None else linear.times(scale.float())

    up = find(block, layout.mlp[0])
    quantized = Int8Block(
        attention_norm=Norm.of(find(block, layout.norms[0])),
        qkv=Linear.of(*fused_qkv(block, layout, [find(block, path) for path in layout.qkv])),
        projection=scaled(layout.projection, layout.scales[0]),
        mlp_norm=Norm.of(find(block, layout.norms[1])),
        up=Linear.of(up.weight, up.bias),
        down=scaled(layout.mlp[1], layout.scales[1]),
        heads=plan.heads,
        activation=plan.activation,
    )
    return QuantizedCopy(stamp, quantized)


def _stamp(weight: Tensor) -> tuple:
    """A change through `.data`, as when LoRA is merged, leaves the version as it was, so one value is read too."""
    version = 0 if weight.is_inference() else weight._version
    return weight.data_ptr(), version, weight[(0,) * weight.ndim].item()


def run_block(quantized: Int8Block, block: nn.Module, layout: Layout, x: Tensor, attend: Attend) -> Tensor:
    """`x` is [batch, length, width], or [length, batch, width] if the block has it so."""
    is_transposed = not is_batch_first(block, layout)
    tokens = x.transpose(0, 1) if is_transposed else x
    batch, length = tokens.shape[:2]

    def masked(qkv: Tensor) -> Tensor:
        return attend(qkv.unflatten(0, (batch, length))).flatten(0, 1)

    if attend in (attention.packed, attention.dense):
        out = quantized(tokens.flatten(0, 1), Packing(attention.even_bounds(batch, length, x.device), length))
    else:
        out = quantized.attending_by(masked, tokens.flatten(0, 1))
    out = out.view(tokens.shape).to(x.dtype)
    return out.transpose(0, 1) if is_transposed else out
