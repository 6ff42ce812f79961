"""Packed attention in PyTorch, sequence by sequence.

Its loop depends on tensor values, which torch.compile cannot trace, so there it runs inside an opaque op.
"""

import contextlib
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN would build a plan for each sequence's length, and gives NaN for some very negative scores.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def parts(packed: Tensor, queries: Tensor | None, qkv_bias: Tensor | None) -> tuple[Tensor, ...]:
    """The queries, keys and values. A `qkv_bias` is already part of `packed`, and is given only to get its gradient."""
    if qkv_bias is not None:
        packed = packed + (qkv_bias - qkv_bias.detach()).view(packed.shape[1:]).to(packed.dtype)
    # Unbound, not indexed, so that autograd stacks the three gradients instead of adding padded copies.
    return packed.unbind(1) if queries is None else (queries, *packed.unbind(1))


def reference(
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, _max_keys: int, _max_queries: int,
    qkv_bias: Tensor | None,
) -> Tensor:  # fmt: skip
    attend = _opaque if torch.compiler.is_compiling() else _each_sequence
    q, k, v = parts(packed, queries, qkv_bias)
    return attend(q, k, v, cu_keys, cu_queries)


def _each_sequence(q: Tensor, k: Tensor, v: Tensor, cu_keys: Tensor, cu_queries: Tensor) -> Tensor:
    sizes = zip(cu_queries.diff().tolist(), cu_keys.diff().tolist(), strict=True)
    runs = [(len(list(run)), *size) for size, run in itertools.groupby(sizes)]  # neighbours of one size share a call
    query_counts = [count * queries for count, queries, _keys in runs]
    key_counts = [count * keys for count, _queries, keys in runs]
    may_pick_cudnn = q.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
    outs = []
    with sdpa_kernel(WITHOUT_CUDNN) if may_pick_cudnn else contextlib.nullcontext():
        for run, *qkv in zip(runs, q.split(query_counts), k.split(key_counts), v.split(key_counts), strict=True):
            count = run[0]
            batched = [part.unflatten(0, (count, len(part) // count)).transpose(1, 2) for part in qkv]
            outs.append(F.scaled_dot_product_attention(*batched).transpose(1, 2).flatten(0, 1))
    if len(outs) == 1:
        return outs[0].contiguous()
    return (torch.cat(outs) if outs else q.clone()).contiguous()


_opaque = torch.library.custom_op("tvlt_kernels::attention_reference", _each_sequence, mutates_args=())
_opaque.register_fake(lambda q, *_others: q.new_empty(q.shape))


@torch.library.custom_op("tvlt_kernels::attention_reference_backward", mutates_args=())
def _opaque_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_keys: Tensor, cu_queries: Tensor
) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda *qkv: _each_sequence(*qkv, cu_keys, cu_queries), q, k, v)[1]  # type: ignore[call-arg]
    return [gradient.contiguous() for gradient in pull_back(d_out)]


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    return *_opaque_backward(d_out, *ctx.saved_tensors), None, None


_opaque_backward.register_fake(lambda _d_out, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_opaque.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
