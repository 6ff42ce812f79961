"""Packed attention in PyTorch, sequence by sequence.

Its loop depends on tensor values, which torch.compile cannot trace, so there it runs inside an opaque op.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def parts(packed: Tensor, queries: Tensor | None) -> tuple[Tensor, ...]:
    """Unbound, not indexed, so that autograd stacks the three gradients instead of adding padded copies."""
    return packed.unbind(1) if queries is None else (queries, *packed.unbind(1))


def reference(packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, *_limits: int) -> Tensor:
    attend = _opaque if torch.compiler.is_compiling() else _each_sequence
    q, k, v = parts(packed, queries)
    return attend(q, k, v, cu_keys, cu_queries)


def _each_sequence(q: Tensor, k: Tensor, v: Tensor, cu_keys: Tensor, cu_queries: Tensor) -> Tensor:
    sizes = zip(cu_queries.diff().tolist(), cu_keys.diff().tolist(), strict=True)
    runs = [(len(list(run)), *size) for size, run in itertools.groupby(sizes)]  # neighbours of one size share a call
    query_counts, key_counts = ([count * size[at] for count, *size in runs] for at in (0, 1))
    mixed = [
        F.scaled_dot_product_attention(
            *(each.unflatten(0, (count, len(each) // count)).transpose(1, 2) for each in qkv)
        )
        .transpose(1, 2)
        .flatten(0, 1)
        for (count, *_), *qkv in zip(runs, q.split(query_counts), k.split(key_counts), v.split(key_counts), strict=True)
    ]
    if len(mixed) == 1:
        return mixed[0].contiguous()
    return (torch.cat(mixed) if mixed else q.clone()).contiguous()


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
