"""Packed attention for inference on a CPU, with both of its products in int8."""

from typing import Any

import torch
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define_for_cpu
from ..device_code import avx512 as kernels
from ..tensors import INTEGERS, check_tensor
from . import attention_reference
from .attention import check_key_weights
from .int8 import CPU, Product, avx512, checked_matrix, dequantized, example_product
from .packing import MAX_TOKENS, checked_packing, cumulative_lengths


def int8_attention(
    queries: Tensor | Product,
    cu_queries: Tensor,
    kv: Tensor | Product,
    cu_seqlens: Tensor,
    heads: int,
    key_weights: Tensor | None = None,
) -> Tensor:
    """`subset_attention` with flat heads: from [queries, width] and [tokens, 2 * width] to float32 [queries, width]."""
    q_fields = checked_matrix("queries", queries)
    width = q_fields[0].shape[1]
    kv_fields = checked_matrix("kv", kv, ("tokens", 2 * width))
    if not 1 <= heads <= width or width % heads:
        raise ValueError(f"a width of {width} cannot be divided among {heads} heads")
    is_self_attention = cu_queries is cu_seqlens and q_fields[0].shape[0] == kv_fields[0].shape[0]
    cu_seqlens = checked_packing("cu_seqlens", cu_seqlens, "max_len", MAX_TOKENS, kv_fields[0])
    if is_self_attention:
        cu_queries = cu_seqlens
    else:
        check_tensor("cu_queries", cu_queries, cu_seqlens.shape, INTEGERS)
        cu_queries = checked_packing("cu_queries", cu_queries, "max_queries", MAX_TOKENS, q_fields[0])
    check_key_weights(key_weights, kv_fields[0])
    arguments = *q_fields, *kv_fields, heads, cu_queries, cu_seqlens, key_weights
    return run(OP, (width // heads,), CPU, torch.float32, *arguments)


def reference(*arguments: Any) -> Tensor:
    """Exact attention. How the kernel rounds on the way is its own affair, as in the other dtypes."""
    heads, cu_queries, cu_keys, key_weights = arguments[8:]
    queries = dequantized(*arguments[:4]).unflatten(1, (heads, -1))
    kv = dequantized(*arguments[4:8]).unflatten(1, (2, heads, -1))
    with torch.autocast("cpu", enabled=False):
        out = attention_reference.reference(kv, queries, cu_keys, cu_queries, len(kv), len(queries), None, key_weights)
    return out.flatten(1)


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    width = 2 * variant[0]
    queries = example_product(draw, 27, width)
    kv = example_product(draw, tokens, 2 * width)
    bounds = cumulative_lengths([20, 7], CPU), cumulative_lengths([tokens - tokens // 8, tokens // 8], CPU)
    return *queries, *kv, 2, *bounds, draw.normal(tokens).exp()


OP = define_for_cpu(
    Op(
        "int8_attention",
        reference,
        avx512(kernels.int8_attention),
        _example,
        base_variants=((64,),),
        checked_tokens=400,  # more than one block of keys
        negligible_error=0.03,  # four operands are each rounded to 8 bits
    )
)
