"""Attention within each sequence of a packed batch."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from ..backend import requirements
from ..backend.choice import choose, run
from ..backend.op import Backend, Op, Problem, define
from ..device_code import attention as kernels
from ..tensors import FLOATS, INTEGERS, check_tensor, check_values, compute_dtype
from . import attention_variants as variants
from .attention_libraries import LIBRARIES, needs_any_order
from .attention_reference import reference
from .linear import linear
from .packing import checked_packing

KERNEL_HEAD_SIZES = (16, 32, 64)


def attention(
    qkv: Tensor, cu_seqlens: Tensor, max_len: int, qk_scale: Tensor | None = None, key_weights: Tensor | None = None
) -> Tensor:
    """Softmax attention, [tokens, 3, heads, dim] -> [tokens, heads, dim], scaled by dim ** -0.5.

    Sequence i is rows cu_seqlens[i] to cu_seqlens[i + 1]; none is longer than `max_len`. A constant `qk_scale`,
    [tokens, channels], multiplies the first channels of each token's queries and keys. With constant, positive
    `key_weights`, float32 [tokens], each key counts as so many copies of itself.
    """
    check_tensor("qkv", qkv, ("tokens", 3, "heads", "dim"))
    cu_seqlens = checked_packing("cu_seqlens", cu_seqlens, "max_len", max_len, qkv)
    check_key_weights(key_weights, qkv)
    qkv = qkv.to(compute_dtype(qkv))
    if qk_scale is not None:
        _check_scale(qk_scale, qkv, qkv.shape[3])
        qkv = qkv.clone()
        qkv[:, :2, :, : qk_scale.shape[1]].mul_(qk_scale[:, None, None])
    variant = variants.variant_of(
        qkv.shape[0], qkv.shape[3], cu_seqlens.shape[0] - 1, max_len, None, key_weights is not None
    )
    return run(
        OP, variant, qkv.device, qkv.dtype, qkv, None, cu_seqlens, cu_seqlens, max_len, max_len, None, key_weights
    )


def qkv_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    heads: int,
    cu_seqlens: Tensor,
    max_len: int,
    qk_scale: Tensor | None = None,
    key_weights: Tensor | None = None,
) -> Tensor:
    """`attention` on the output of a linear layer, whose `weight` is [3 * heads * dim, width].

    Our backward kernels sum that layer's bias gradient on the way, which spares a pass over the QKV's gradient.
    """
    check_tensor("x", x, ("tokens", "width"))
    check_tensor("weight", weight, ("3 * heads * dim", x.shape[1]), device=x.device)
    if heads < 1 or weight.shape[0] % (3 * heads):
        raise ValueError(f"weight's {weight.shape[0]} rows are not queries, keys and values for {heads} heads")
    head_dim = weight.shape[0] // (3 * heads)
    qkv_shape = 3, heads, head_dim
    if qk_scale is not None:
        return attention(linear(x, weight, bias).unflatten(1, qkv_shape), cu_seqlens, max_len, qk_scale, key_weights)
    check_key_weights(key_weights, x)
    cu_seqlens = checked_packing("cu_seqlens", cu_seqlens, "max_len", max_len, x)
    variant = variants.variant_of(x.shape[0], head_dim, cu_seqlens.shape[0] - 1, max_len, None, key_weights is not None)
    backend, _configs = choose(OP, variant, x.device, compute_dtype(x), x, weight, bias)
    if bias is not None and OP.backend(backend).route == "kernel":
        qkv = linear(x, weight, bias.detach())
        qkv_bias = bias
    else:
        qkv = linear(x, weight, bias)
        qkv_bias = None
    arguments = qkv.unflatten(1, qkv_shape), None, cu_seqlens, cu_seqlens, max_len, max_len, qkv_bias, key_weights
    return run(OP, variant, qkv.device, qkv.dtype, *arguments)


def _check_scale(qk_scale: Tensor, tokens: Tensor, head_dim: int) -> None:
    check_tensor("qk_scale", qk_scale, (tokens.shape[0], "channels"), FLOATS, tokens.device)
    if not 1 <= qk_scale.shape[1] <= head_dim:
        raise ValueError(f"qk_scale must have 1 to {head_dim} channels, not {qk_scale.shape[1]}")
    if qk_scale.requires_grad:
        raise ValueError("qk_scale gets no gradient, so it must not require one")


def check_key_weights(key_weights: Tensor | None, tokens: Tensor) -> None:
    if key_weights is None:
        return
    check_tensor("key_weights", key_weights, tokens.shape[:1], (torch.float32,), tokens.device)
    if key_weights.requires_grad:
        raise ValueError("key_weights get no gradient, so they must not require one")
    if key_weights.is_cpu:  # on a GPU this would add three launches to every layer
        check_values(key_weights > 0, "key_weights must be positive")


def subset_attention(
    queries: Tensor,
    cu_queries: Tensor,
    max_queries: int,
    kv: Tensor,
    cu_seqlens: Tensor,
    max_len: int,
    key_weights: Tensor | None = None,
) -> Tensor:
    """Attention for some queries only: [queries, heads, dim], packed like `kv` [tokens, 2, heads, dim]."""
    check_tensor("kv", kv, ("tokens", 2, "heads", "dim"))
    check_tensor("queries", queries, ("queries", *kv.shape[2:]), (kv.dtype,), kv.device)
    cu_seqlens = checked_packing("cu_seqlens", cu_seqlens, "max_len", max_len, kv)
    check_tensor("cu_queries", cu_queries, cu_seqlens.shape, INTEGERS)
    cu_queries = checked_packing("cu_queries", cu_queries, "max_queries", max_queries, queries)
    check_key_weights(key_weights, kv)
    dtype = compute_dtype(kv)
    variant = variants.variant_of(
        kv.shape[0], kv.shape[3], cu_seqlens.shape[0] - 1, max_len, max_queries, key_weights is not None
    )
    arguments = kv.to(dtype), queries.to(dtype), cu_seqlens, cu_queries, max_len, max_queries, None, key_weights
    return run(OP, variant, kv.device, dtype, *arguments)


def _kernel(*arguments: Any) -> Tensor:
    return kernels.attention(*arguments)[0]


def _needs_head_size(problem: Problem) -> str | None:
    return None if problem.variant[0] in KERNEL_HEAD_SIZES else f"it takes head sizes {KERNEL_HEAD_SIZES}"


def _needs_coalesced_atomics(problem: Problem) -> str | None:
    """The one-pass backward adds up the queries' gradient by atomics, except on Hopper (triton-lang/triton#10059)."""
    uses_atomics = problem.device.type == "cuda" and requirements.architecture(problem.device) != 90
    if uses_atomics and TorchVersion(triton.__version__) < "3.8":
        return "its atomics are uncoalesced before Triton 3.8"
    return None


_REQUIREMENTS = (*requirements.TRITON_DOT, _needs_head_size)
_ONE_PASS_REQUIREMENTS = (*_REQUIREMENTS, needs_any_order, _needs_coalesced_atomics)
OP = define(
    Op(
        "attention",
        reference,
        (
            Backend("triton", "kernel", _kernel, _ONE_PASS_REQUIREMENTS, kernels.one_pass_candidates),
            Backend("triton-two-pass", "kernel", _kernel, _REQUIREMENTS, kernels.two_pass_candidates, is_reserve=True),
            *LIBRARIES,
        ),
        variants.example,
        variants.BASE_VARIANTS,
        variants.OTHER_VARIANTS,
        timed_tokens=variants.timed_tokens,
        hard_examples=variants.hard_examples,
        completed=None,
        races_reference=False,  # it waits for the lengths, which would stall a step and rule out CUDA graphs
    )
)
