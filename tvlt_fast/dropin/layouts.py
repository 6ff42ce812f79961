"""Where other projects keep the layers of a pre-norm transformer block, and that block on our ops."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from .masks import Keys, even_bounds


@dataclasses.dataclass(frozen=True)
class Layout:
    """Dotted paths from the block."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]  # one fused layer, or three
    projection: str
    mlp: tuple[str, str]
    heads: tuple[str, ...]  # the first of these that exists
    qkv_biases: tuple[str, ...] = ()  # where they are not the layers' own
    attention_tail: tuple[str, ...] = ()  # modules that a branch goes through, if the block has them
    mlp_tail: tuple[str, ...] = ()

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.qkv, self.projection, *self.mlp


_HUGGING_FACE_NORMS = "layernorm_before", "layernorm_after"
LAYOUTS = (
    Layout(  # timm, and TVLT's authors
        ("norm1", "norm2"),
        ("attn.qkv",),
        "attn.proj",
        ("mlp.fc1", "mlp.fc2"),
        ("attn.num_heads", "attn.heads", "num_heads", "heads"),
        attention_tail=("ls1", "drop_path1", "drop_path"),
        mlp_tail=("ls2", "drop_path2", "drop_path"),
    ),
    Layout(  # transformers 4
        _HUGGING_FACE_NORMS,
        tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
        "attention.output.dense",
        ("intermediate.dense", "output.dense"),
        ("attention.attention.num_attention_heads",),
        tuple(f"attention.attention.{part}_bias" for part in "qkv"),
        ("attention.output.dropout",),
        ("output.dropout",),
    ),
    Layout(  # transformers 5
        _HUGGING_FACE_NORMS,
        tuple(f"attention.{part}_proj" for part in "qkv"),
        "attention.o_proj",
        ("mlp.fc1", "mlp.fc2"),
        ("attention.num_attention_heads",),
        attention_tail=("dropout",),
        mlp_tail=("dropout",),
    ),
)


def find(block: nn.Module, path: str) -> Any:
    found: Any = block
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def layout_of(block: nn.Module) -> Layout | None:
    return next(
        (each for each in LAYOUTS if all(find(block, path) is not None for path in each.norms + each.linears)), None
    )


def head_count(block: nn.Module, layout: Layout) -> int | None:
    return next((heads for path in layout.heads if isinstance(heads := find(block, path), int)), None)


def run_block(block: nn.Module, layout: Layout, x: Tensor, keys: Keys | None) -> Tensor:
    """`x` is [batch, length, width]. Masked tokens are still queries, as in the original."""
    first_norm, second_norm = (find(block, path) for path in layout.norms)
    up, down = (find(block, path) for path in layout.mlp)
    projection, (batch, length, _) = find(block, layout.projection), x.shape

    stream, normed = _add_norm(x.flatten(0, 1), None, None, first_norm)
    weight, bias = _qkv(block, layout)
    heads = head_count(block, layout) or 1
    if keys is None:
        bounds = even_bounds(batch, length, x.device)
        mixed = ops.attention(F.linear(normed, weight, bias).unflatten(1, (3, heads, -1)), bounds, length)
    else:
        sizes = [len(weight) // 3, 2 * len(weight) // 3]
        (q_weight, kv_weight), (q_bias, kv_bias) = weight.split(sizes), bias.split(sizes)
        queries = F.linear(normed, q_weight, q_bias).unflatten(1, (heads, -1))
        kv = F.linear(normed.index_select(0, keys.order), kv_weight, kv_bias).unflatten(1, (2, heads, -1))
        mixed = ops.subset_attention(queries, keys.cu_queries, length, kv, keys.cu_keys, length)

    branch = _through(block, layout.attention_tail, F.linear(mixed.flatten(1), projection.weight), projection.bias, x)
    stream, normed = _add_norm(stream, *branch, second_norm)
    hidden = ops.mlp(normed, up.weight, _or_zeros(up.bias, up.weight), down.weight)
    last, last_bias = _through(block, layout.mlp_tail, hidden, down.bias, x)
    return (stream + last if last_bias is None else (stream + last).add_(last_bias)).view(x.shape)


def _or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    return weight.new_zeros(len(weight)) if bias is None else bias


def _qkv(block: nn.Module, layout: Layout) -> tuple[Tensor, Tensor]:
    layers = [find(block, path) for path in layout.qkv]
    apart = [find(block, path) for path in layout.qkv_biases] or [None] * len(layers)
    biases = [
        _or_zeros(each.bias if own is None else own, each.weight) for each, own in zip(layers, apart, strict=True)
    ]
    if len(layers) == 1:
        return layers[0].weight, biases[0]
    return torch.cat([each.weight for each in layers]), torch.cat(biases)


def _add_norm(stream: Tensor, branch: Tensor | None, bias: Tensor | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    stream = stream if branch is None else stream.to(torch.promote_types(stream.dtype, branch.dtype))
    return ops.add_layer_norm(stream, branch, bias, norm.weight, _or_zeros(norm.bias, norm.weight), norm.eps)


def _through(
    block: nn.Module, tail: tuple[str, ...], branch: Tensor, bias: Tensor | None, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The branch and any bias that is still to be added, after the block's own dropout, scale or stochastic depth."""
    for path in tail:
        module = find(block, path)
        is_idle = type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.training and module.p))
        if module is not None and not is_idle:
            branch = branch if bias is None else branch + bias.to(branch.dtype)
            branch, bias = module(branch.view(x.shape)).flatten(0, 1), None
    return branch, bias
