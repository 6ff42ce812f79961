"""Attention within each sequence of a packed batch."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define
from ..device_code import attention as kernels
from ..tensors import INTEGERS, Lengths, check_tensor, check_values, compute_dtype, host_lengths, to_device
from .attention_reference import parts, reference

KERNEL_HEAD_SIZES = (16, 32, 64, 128)
MAX_TOKENS = 2**31 - 1


def attention(qkv: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
    """Softmax attention, [tokens, 3, heads, dim] -> [tokens, heads, dim], scaled by dim ** -0.5.

    Sequence i is rows cu_seqlens[i] to cu_seqlens[i + 1]; none is longer than `max_len`.
    """
    check_tensor("qkv", qkv, ("tokens", 3, "heads", "dim"))
    cu_seqlens = _checked_packing("cu_seqlens", cu_seqlens, "max_len", max_len, qkv)
    return _attend(qkv.to(compute_dtype(qkv)), None, cu_seqlens, cu_seqlens, max_len, max_len)


def subset_attention(
    queries: Tensor, cu_queries: Tensor, max_queries: int, kv: Tensor, cu_seqlens: Tensor, max_len: int
) -> Tensor:
    """Attention for some queries only: [queries, heads, dim], packed like `kv` [tokens, 2, heads, dim]."""
    check_tensor("kv", kv, ("tokens", 2, "heads", "dim"))
    check_tensor("queries", queries, ("queries", *kv.shape[2:]), (kv.dtype,), kv.device)
    cu_seqlens = _checked_packing("cu_seqlens", cu_seqlens, "max_len", max_len, kv)
    check_tensor("cu_queries", cu_queries, cu_seqlens.shape, INTEGERS)
    cu_queries = _checked_packing("cu_queries", cu_queries, "max_queries", max_queries, queries)
    dtype = compute_dtype(kv)
    return _attend(kv.to(dtype), queries.to(dtype), cu_seqlens, cu_queries, max_len, max_queries)


def cumulative_lengths(lengths: Lengths, device: torch.device | str) -> Tensor:
    """The `cu_seqlens` of sequences with these lengths, on `device`."""
    ends = host_lengths("lengths", lengths, len(lengths), 0, MAX_TOKENS).cumsum(0)
    check_values(ends <= MAX_TOKENS, f"a batch holds at most {MAX_TOKENS} tokens")
    return to_device(F.pad(ends, (1, 0)).int(), torch.device(device))


def _checked_packing(name: str, bounds: Tensor, limit_name: str, limit: int, tokens: Tensor) -> Tensor:
    check_tensor(name, bounds, ("sequences + 1",), INTEGERS, tokens.device)
    if not isinstance(limit, int | torch.SymInt):
        raise TypeError(f"{limit_name} must be an int, not {type(limit).__name__}")
    if bounds.shape[0] == 0 or limit < 0:
        raise ValueError(f"{name} must not be empty, and {limit_name} must not be negative")
    # Every layer of a model passes the same tensor, and on a GPU each check is several launches.
    may_skip, sizes = bounds.is_cuda and not torch.compiler.is_compiling(), (tokens.shape[0], limit)
    if not (may_skip and getattr(bounds, "_checked_for", None) == sizes):
        lengths = bounds.diff()
        rises = (bounds[0] == 0) & (bounds[-1] == tokens.shape[0]) & (lengths >= 0).all()
        check_values(rises, f"{name} must rise from 0 to the number of tokens")
        check_values(lengths <= limit, f"{limit_name} is less than the longest sequence in {name}")
        if may_skip:
            bounds._checked_for = sizes  # type: ignore[attr-defined]
    return bounds.int()


def _attend(packed: Tensor, *others: Any) -> Tensor:
    return run(OP, packed.shape[-1:], packed.device, packed.dtype, packed, *others)


def _refuses(variant: Variant) -> str | None:
    return None if variant[0] in KERNEL_HEAD_SIZES else f"the kernel takes head sizes {KERNEL_HEAD_SIZES}"


def _library(
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, max_keys: int, max_queries: int
) -> Any:
    q, k, v = parts(packed, queries)
    if q.shape[0] == 0 or k.shape[0] == 0:
        return reference(packed, queries, cu_keys, cu_queries)
    return varlen_attn(q, k, v, cu_queries, cu_keys, max_queries, max_keys)


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    ends = itertools.accumulate(itertools.cycle((33, 520, 1, 2081, 1568)), initial=0)
    bounds = torch.tensor([*itertools.takewhile(lambda end: end < tokens, ends), tokens], dtype=torch.int32)
    longest, bounds = int(bounds.diff().max()), bounds.to(draw.device)
    return draw.leaf(tokens, 3, 12, *variant), None, bounds, bounds, longest, longest


OP = define(
    Op(
        "attention",
        reference,
        lambda *arguments: kernels.attention(*arguments)[0],
        _example,
        base_variants=((64,), (32,)),
        library=_library,
        needs_half=True,
        refuses=_refuses,
    )
)
