"""Attention over a padded batch, [batch, length, 3, heads, dim] -> [batch, length, heads, dim]."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops


class Keys(NamedTuple):
    """A key mask, holes and all, as packed sequences of a total size that is known in advance.

    Each row becomes two sequences: its kept keys with all its queries, then its hidden keys with none.
    """

    order: Tensor  # of the flattened tokens
    cu_keys: Tensor
    cu_queries: Tensor


def pack_keys(kept: Tensor) -> Keys:
    batch, length = kept.shape
    starts = torch.arange(batch, device=kept.device) * length
    ends = starts + length
    order = (~kept).to(torch.uint8).argsort(dim=1, stable=True) + starts[:, None]

    def bounds(middles: Tensor) -> Tensor:
        return F.pad(torch.stack([middles, ends], 1).flatten(), (1, 0)).int()

    return Keys(order.flatten(), bounds(starts + kept.sum(1)), bounds(ends))


def packed(qkv: Tensor, keys: Keys | None = None) -> Tensor:
    """Attend on our op. Hidden tokens are still queries, as in the original."""
    batch, length = qkv.shape[:2]
    qkv = qkv.flatten(0, 1)
    if keys is None:
        mixed = ops.attention(qkv, even_bounds(batch, length, qkv.device), length)
    else:
        queries, kv = qkv.split([1, 2], 1)
        queries = queries.squeeze(1).contiguous()  # a view would keep the unsorted keys until the backward
        kv = kv.index_select(0, keys.order)
        mixed = ops.subset_attention(queries, keys.cu_queries, length, kv, keys.cu_keys, length)
    return mixed.unflatten(0, (batch, length))


def dense(qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend on PyTorch's SDPA, which takes any mask."""
    if mask is not None and mask.is_floating_point() and mask.dtype != qkv.dtype:
        # float32's lowest number would round to minus infinity, which means something else in a row with no keys.
        mask = torch.where(mask.isneginf(), mask, mask.clamp(min=_lowest(mask.dtype, qkv.dtype))).to(qkv.dtype)
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


def _lowest(first: torch.dtype, second: torch.dtype) -> float:
    return max(torch.finfo(first).min, torch.finfo(second).min)


def even_bounds(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of a batch without a mask."""
    return (_even_bounds if torch.compiler.is_compiling() else _cached_even_bounds)(batch, length, device)


def _even_bounds(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=device)


# The op checks each such tensor only once. They are never dropped, as a CUDA graph may hold their addresses,
# and are made outside inference mode, as a later call may be for training.
_cached_even_bounds = functools.cache(torch.inference_mode(False)(_even_bounds))
