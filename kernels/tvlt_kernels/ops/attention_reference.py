"""Packed attention in PyTorch, sequence by sequence.

Its loop depends on tensor values, which torch.compile cannot trace, so there it runs inside an opaque op.
An exported program must hold PyTorch's own ops alone, so there the sequences are padded instead.
"""

import contextlib
import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN would build a plan for each sequence's length, and gives NaN for some very negative scores.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _BiasGradient(torch.autograd.Function):
    """Gives a bias that is already in `packed` its gradient, at the cost that its own linear layer would have."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, bias: Tensor) -> Tensor:
        ctx.dtype = bias.dtype
        return packed.detach()

    @staticmethod
    def backward(ctx: Any, d_packed: Tensor) -> tuple[Tensor, Tensor]:
        return d_packed, d_packed.flatten(1).sum(0, dtype=ctx.dtype)


def parts(packed: Tensor, queries: Tensor | None, qkv_bias: Tensor | None) -> tuple[Tensor, ...]:
    """Split into queries, keys and values. A `qkv_bias` has already been added, and only needs its gradient."""
    if qkv_bias is not None:
        packed = _BiasGradient.apply(packed, qkv_bias)
    # Unbound, not indexed, so that autograd stacks the three gradients instead of adding padded copies.
    return packed.unbind(1) if queries is None else (queries, *packed.unbind(1))


def reference(
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, max_keys: int, max_queries: int,
    qkv_bias: Tensor | None, key_weights: Tensor | None,
) -> Tensor:  # fmt: skip
    q, k, v = parts(packed, queries, qkv_bias)
    key_bias = None if key_weights is None else key_weights.log().to(q.dtype)
    if torch.compiler.is_exporting():
        return _padded(q, k, v, cu_keys.long(), cu_queries.long(), max_keys, max_queries, key_bias)
    attend = _opaque if torch.compiler.is_compiling() else _each_sequence
    return attend(q, k, v, cu_keys, cu_queries, key_bias)


def _padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_keys: Tensor,
    cu_queries: Tensor,
    max_keys: int,
    max_queries: int,
    key_bias: Tensor | None,
) -> Tensor:
    def pad(tokens: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
        """[sequences, heads, max_len, dim], with zeros past each end."""
        rows = cu_seqlens[:-1, None] + torch.arange(max_len, device=tokens.device)
        rows = (rows + 1).where(rows < cu_seqlens[1:, None], 0)
        return F.pad(tokens, (0, 0, 0, 0, 1, 0))[rows].transpose(1, 2)

    # An empty sequence attends to one key of zeros, which gives zeros instead of NaN.
    key_counts = (cu_keys[1:] - cu_keys[:-1]).clamp(min=1)
    mask = torch.arange(max_keys, device=k.device) < key_counts[:, None, None, None]
    if key_bias is not None:
        mask = pad(key_bias[:, None, None], cu_keys, max_keys).mT.where(mask, -torch.inf)
    queries = pad(q, cu_queries, max_queries)
    out = F.scaled_dot_product_attention(queries, pad(k, cu_keys, max_keys), pad(v, cu_keys, max_keys), mask)
    rows = torch.arange(q.shape[0], device=q.device)
    sequences = (rows[:, None] >= cu_queries[1:]).long().sum(1)
    return out.transpose(1, 2)[sequences, rows - cu_queries[sequences]]


def _each_sequence(
    q: Tensor, k: Tensor, v: Tensor, cu_keys: Tensor, cu_queries: Tensor, key_bias: Tensor | None
) -> Tensor:
    sizes = zip(cu_queries.diff().tolist(), cu_keys.diff().tolist(), strict=True)
    runs = [(len(list(run)), *size) for size, run in itertools.groupby(sizes)]  # neighbours of one size share a call
    query_counts = [count * queries for count, queries, _keys in runs]
    key_counts = [count * keys for count, _queries, keys in runs]
    may_pick_cudnn = q.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
    biases = [None] * len(runs) if key_bias is None else key_bias.split(key_counts)
    parts_by_run = q.split(query_counts), k.split(key_counts), v.split(key_counts)
    outs = []
    with sdpa_kernel(WITHOUT_CUDNN) if may_pick_cudnn else contextlib.nullcontext():
        for (count, _queries, keys), bias, *qkv in zip(runs, biases, *parts_by_run, strict=True):
            mask = None if bias is None else bias.view(count, 1, 1, keys)
            batched = [part.unflatten(0, (count, len(part) // count)).transpose(1, 2) for part in qkv]
            out = F.scaled_dot_product_attention(batched[0], batched[1], batched[2], mask)
            outs.append(out.transpose(1, 2).flatten(0, 1))
    if len(outs) == 1:
        return outs[0].contiguous()
    return (torch.cat(outs) if outs else q.clone()).contiguous()


_opaque = torch.library.custom_op("tvlt_kernels::attention_reference", _each_sequence, mutates_args=())
_opaque.register_fake(lambda q, *_others: q.new_empty(q.shape))


@torch.library.custom_op("tvlt_kernels::attention_reference_backward", mutates_args=())
def _opaque_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_keys: Tensor, cu_queries: Tensor, key_bias: Tensor | None
) -> list[Tensor]:
    attend = functools.partial(_each_sequence, cu_keys=cu_keys, cu_queries=cu_queries, key_bias=key_bias)
    pull_back = torch.func.vjp(attend, q, k, v)[1]
    return [gradient.contiguous() for gradient in pull_back(d_out)]


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    return *_opaque_backward(d_out, *ctx.saved_tensors), None, None, None


_opaque_backward.register_fake(lambda _d_out, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_opaque.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
