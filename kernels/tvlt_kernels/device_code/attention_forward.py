"""Flash attention's forward, which in bf16 keeps no running maximum.

bf16 has float32's range, so any shift near a row's maximum gives the same softmax. The shift is the maximum over a
sample of the keys. That takes the maximum, the rescaling and the wait for the last product out of the loop. A tile in
which anything overflows is done again with the online softmax, which fp16 always uses.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..backend.op import Config, config_table
from .attention_tiles import (
    LOG2_E,
    TAIL,
    VARYING,
    address,
    biased,
    load_masked,
    locate,
    span,
    store_masked,
    tail_keys,
    whole_keys,
)  # fmt: skip

SAMPLED_KEYS = tl.constexpr(16)
ONES = tl.constexpr(8)  # the narrowest product
# The shift is one of the row's own scores, so a row's sum is at least 1, and only overflow can spoil it.
LARGEST_SAFE = tl.constexpr(2.0**120)


def forward_candidates(head_dim: int, architecture: int, tma: int, is_weighted: bool) -> list[Config]:
    """`tma` is the default's, where the GPU has TMA. With SUM_BY_DOT the tensor cores add up the rows."""
    if architecture == 90:
        rows = [(128, 64, tma, 1, 8, 3), (128, 64, 1 - tma, 1, 8, 3), (128, 64, 1, 1, 4, 3)]
        rows += [(64, 64, 1, 1, 4, 3), (64, 128, 1, 1, 4, 3), (128, 128, 1, 1, 8, 3)]
        if head_dim == 64 and tma:
            rows.insert(0, (128, 128, 1, 0, 4, 3))  # the tile of inductor's flex attention
    elif is_weighted:  # the keys' bias leaves no registers for the largest tile
        rows = [(128, 64, 0, 1, 8, 3), (64, 64, 0, 1, 4, 3), (128, 32, 0, 0, 4, 3)]
    else:
        rows = [(128, 32, 0, 0, 4, 3), (64, 64, 0, 1, 4, 3), (128, 64, 0, 1, 8, 3)]
        rows.insert(0, (128, 64, 0, 1, 4, 3) if head_dim == 64 else (128, 32, 0, 1, 4, 3))  # likewise, for 64
    return config_table("BLOCK_M BLOCK_N TMA SUM_BY_DOT num_warps num_stages", *rows)


@triton.jit
def _softmax_step(
    scores: tensor, v: tensor, acc: tensor, row_max: tensor, row_sum: tensor,
    SCALE: constexpr, ONLINE: constexpr,
) -> tuple:  # fmt: skip
    if ONLINE:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * LOG2_E))
        alpha = tl.exp2(row_max - new_max)[:, None]
        acc *= alpha
        row_sum *= alpha
        row_max = new_max
    p = tl.exp2(scores * (SCALE * LOG2_E) - row_max[:, None])
    rounded = p.to(v.dtype)
    acc = tl.dot(rounded, v, acc)
    # The largest weight need not be exactly 1, so its rounding cancels only if the sum is of rounded weights too.
    if row_sum.shape[1] == ONES:
        row_sum = tl.dot(rounded, tl.full((v.shape[0], ONES), 1.0, tl.float32).to(v.dtype), row_sum)
    else:
        if v.dtype == tl.bfloat16:  # by integers, as a conversion would queue behind the exponentials
            p = ((p.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        row_sum += tl.sum(p, 1, keep_dims=True)
    return acc, row_max, row_sum


@triton.jit
def _attend(
    q: tensor, row_max: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, K_DESC: tensor, V_DESC: tensor,
    first_key: tensor, keys: tensor, head: tensor, stride: tensor,
    SCALE: constexpr, BLOCK_N: constexpr, ONLINE: constexpr, SUM_BY_DOT: constexpr,
) -> tuple:  # fmt: skip
    acc = tl.zeros(q.shape, tl.float32)
    row_sum = tl.zeros((q.shape[0], ONES if SUM_BY_DOT else 1), tl.float32)
    whole = keys - keys % BLOCK_N
    for at in range(0, whole, BLOCK_N):
        scores, _k, v = whole_keys(q, K, V, KEY_BIAS, K_DESC, V_DESC, first_key + at, head, stride, BLOCK_N)
        acc, row_max, row_sum = _softmax_step(scores, v, acc, row_max, row_sum, SCALE, ONLINE)
    for at in tl.range(whole, keys, TAIL, num_stages=1):
        tail_scores, _tail_k, tail_v = tail_keys(q, K, V, KEY_BIAS, first_key + at, keys - at, head, stride)
        acc, row_max, row_sum = _softmax_step(tail_scores, tail_v, acc, row_max, row_sum, SCALE, ONLINE)
    return acc, row_max, tl.sum(row_sum, 1) / row_sum.shape[1]  # its columns are all alike


@triton.jit
def _sampled_max(
    q: tensor, K: tensor, KEY_BIAS: tensor, first_key: tensor, keys: tensor, head: tensor, stride: tensor
) -> tensor:
    """Over keys from all along the sequence, as its start may hold one modality only."""
    rows = tl.arange(0, SAMPLED_KEYS).to(tl.int64) * keys // SAMPLED_KEYS
    k = tl.load(address(K, first_key, rows, head, stride, q.shape[1]), rows[:, None] < keys, 0.0)
    return tl.max(biased(tl.dot(q, tl.trans(k)), KEY_BIAS, first_key, rows, keys), 1)


@triton.jit(do_not_specialize=VARYING)
def attention_forward_kernel(
    Q: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, K_DESC: tensor, V_DESC: tensor, OUT: tensor, LSE: tensor,
    cu_queries: tensor, cu_keys: tensor, q_stride: tensor, kv_stride: tensor,
    tiles: tensor, heads: tensor, total_queries: tensor,
    DIM: constexpr, SCALE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, SUM_BY_DOT: constexpr,
) -> None:  # fmt: skip
    sequence, head, tile = locate(tiles, heads)
    first_query, queries = span(cu_queries, sequence)
    first_key, keys = span(cu_keys, sequence)
    row = first_query + tile * BLOCK_M
    left = queries - tile * BLOCK_M
    if left <= 0:
        return
    q = load_masked(Q, row, left, head, q_stride, BLOCK_M, DIM)
    IS_FP16: constexpr = q.dtype == tl.float16
    shift = _sampled_max(q, K, KEY_BIAS, first_key, keys, head, kv_stride) * (SCALE * LOG2_E)
    acc, row_max, row_sum = _attend(
        q, shift, K, V, KEY_BIAS, K_DESC, V_DESC, first_key, keys, head, kv_stride, SCALE, BLOCK_N, IS_FP16, SUM_BY_DOT
    )
    if not IS_FP16:
        # Overflows of both signs leave NaN, which a sum passes on and a maximum would drop.
        is_safe = tl.sum(row_sum + tl.sum(tl.abs(acc), 1)) <= LARGEST_SAFE
        if not is_safe:
            # In small tiles, so that this rare path does not set the kernel's registers.
            acc, row_max, row_sum = _attend(
                q, shift, K, V, KEY_BIAS, None, None, first_key, keys, head, kv_stride, SCALE, TAIL, True, False
            )
    row_sum = tl.where(keys > 0, row_sum, 1.0)  # queries with nothing to attend to get zeros
    store_masked(OUT, row, left, head, heads * DIM, acc * (1.0 / row_sum)[:, None])
    in_tile = tl.arange(0, BLOCK_M)
    tl.store(LSE + head.to(tl.int64) * total_queries + row + in_tile, row_max + tl.log2(row_sum), in_tile < left)
