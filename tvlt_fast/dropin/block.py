"""A pre-norm transformer block on our ops, with someone else's layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

import tvlt_kernels as ops
from tvlt_kernels import compute_dtype

from . import attention
from .layouts import Layout, find, is_batch_first

Attend = Callable[[Tensor], Tensor]  # [batch, length, 3, heads, dim] -> [batch, length, heads, dim]
Branch = tuple[Tensor, Tensor | None]  # shaped like the tokens, and a bias that is still to be added

FP16_LIMIT = torch.finfo(torch.float16).max - 1000  # Whisper's


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether we may compute with its weight. Any other layer, such as LoRA's or a quantised one, is called."""
    if type(layer) not in (nn.Linear, NonDynamicallyQuantizableLinear):
        return False
    # FSDP's weights are DTensors between calls only.
    return type(layer.weight).__name__ in ("Parameter", "Tensor", "DTensor")


def run_block(block: nn.Module, layout: Layout, activation: str, head_dim: int, x: Tensor, attend: Attend) -> Tensor:
    """Run the block on our ops. `x` is [batch, length, width], or length first if the block has it so."""
    attention_scale, mlp_scale = (find(block, path) for path in layout.scales)
    mixed = _attention(block, layout, head_dim, x, attend)
    branch = _last_linear(find(block, layout.projection), attention_scale, mixed.flatten(2))
    branch = _dropouts(block, layout.attention_dropouts, branch)

    # As in the original, the stream is as wide as anything that is added to it.
    dtype = torch.promote_types(x.dtype, branch[0].dtype)
    dtype = dtype if attention_scale is None else torch.promote_types(dtype, attention_scale.dtype)
    stream, branch = _mlp(block, layout, activation, x.to(dtype), branch, mlp_scale)
    last, bias = _dropouts(block, layout.mlp_dropouts, branch)

    out = stream + last  # a new tensor, since FSDP's hooks are lost if a view is changed in place
    if bias is not None:
        out.add_(bias)
    return out.clamp(-FP16_LIMIT, FP16_LIMIT) if layout.clamps_fp16 and out.dtype == torch.float16 else out


def _attention(block: nn.Module, layout: Layout, head_dim: int, x: Tensor, attend: Attend) -> Tensor:
    norm = find(block, layout.norms[0])
    layers = [find(block, path) for path in layout.qkv]
    if all(is_plain_linear(layer) for layer in layers):
        own_weight, own_bias = fused_qkv(block, layout, layers)
        _, rows, weight, bias = _fold_norm(x, None, norm, own_weight, own_bias)
        if attend is attention.packed and is_batch_first(block, layout):
            heads = len(weight) // (3 * head_dim)
            bounds = attention.even_bounds(x.shape[0], x.shape[1], x.device)
            return ops.qkv_attention(rows, weight, bias, heads, bounds, x.shape[1]).unflatten(0, x.shape[:2])
        qkv = ops.linear(rows, weight, bias).unflatten(0, x.shape[:2])
    else:
        _, normed = _add_norm(x, None, norm)
        qkv = _joined([layer(normed) for layer in layers], 2)
    qkv = qkv.unflatten(2, (3, -1, head_dim))
    return attend(qkv) if is_batch_first(block, layout) else attend(qkv.transpose(0, 1)).transpose(0, 1)


def fused_qkv(block: nn.Module, layout: Layout, layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    weights = [layer.weight for layer in layers] or [find(block, layout.qkv_weight)]
    biases = [find(block, path) for path in layout.qkv_biases]
    if layers and all(bias is None for bias in biases):
        biases = [layer.bias for layer in layers]
    biases = [_or_zeros(bias, weight) for bias, weight in zip(biases, weights, strict=True)]
    return _joined(weights, 0), _joined(biases, 0)


def _mlp(
    block: nn.Module, layout: Layout, activation: str, x: Tensor, branch: Branch, scale: Tensor | None
) -> tuple[Tensor, Branch]:
    """Return the stream with attention's branch added, and the MLP's branch."""
    norm = find(block, layout.norms[1])
    up, down = (find(block, path) for path in layout.mlp)
    if not (is_plain_linear(up) and is_plain_linear(down)):
        stream, normed = _add_norm(x, branch, norm)
        return stream, _last_linear(down, scale, ops.ACTIVATIONS[activation](up(normed)))
    folded = _fold_norm(x, branch, norm, up.weight, up.bias)
    weight, bias, scale = _fold_scale(down, scale)
    out = ops.mlp(folded.x, folded.weight, folded.bias, weight, activation)
    return folded.stream.view(x.shape), _scaled((out.view(x.shape), bias), scale)


def _last_linear(layer: Any, scale: Tensor | None, x: Tensor) -> Branch:
    if not is_plain_linear(layer):
        return _scaled((layer(x), None), scale)
    weight, bias, scale = _fold_scale(layer, scale)
    return _scaled((F.linear(x, weight), bias), scale)


def _fold_scale(layer: nn.Linear, scale: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Fold a layer scale into the weight and bias, to save a pass over the tokens. Also return any that is left."""
    if scale is None or compute_dtype(layer.weight) == torch.float16:  # a scale of 1e-5 would underflow there
        return layer.weight, layer.bias, scale
    weight = (layer.weight * scale[:, None]).to(layer.weight.dtype)
    return weight, None if layer.bias is None else layer.bias * scale, None


def _scaled(branch: Branch, scale: Tensor | None) -> Branch:
    return branch if scale is None else (_with_bias(branch) * scale, None)


def _dropouts(block: nn.Module, paths: tuple[str, ...], branch: Branch) -> Branch:
    for path in paths:
        dropout = find(block, path)
        if isinstance(dropout, nn.Module):
            if not _is_idle(dropout):
                branch = dropout(_with_bias(branch)), None
        elif dropout and block.training:
            branch = F.dropout(_with_bias(branch), dropout), None
    return branch


def _is_idle(module: nn.Module) -> bool:
    return type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.training and module.p))


def _with_bias(branch: Branch) -> Tensor:
    tokens, bias = branch
    return tokens if bias is None else tokens + bias.to(tokens.dtype)


def _add_norm(x: Tensor, branch: Branch | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    rows, bias = _as_rows(branch)
    norm_bias = _or_zeros(norm.bias, norm.weight)
    stream, normed = ops.add_layer_norm(x.flatten(0, 1), rows, bias, norm.weight, norm_bias, norm.eps)
    return stream.view(x.shape), normed.view(x.shape)


def _fold_norm(x: Tensor, branch: Branch | None, norm: nn.LayerNorm, weight: Tensor, bias: Tensor | None) -> ops.Folded:
    rows, rows_bias = _as_rows(branch)
    norm_bias = _or_zeros(norm.bias, norm.weight)
    return ops.add_layer_norm_folded(x.flatten(0, 1), rows, rows_bias, norm.weight, norm_bias, weight, bias, norm.eps)


def _as_rows(branch: Branch | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if branch is None else (branch[0].flatten(0, 1), branch[1])


def _or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    return weight.new_zeros(len(weight)) if bias is None else bias


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
