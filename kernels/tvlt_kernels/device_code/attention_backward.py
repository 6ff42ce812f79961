"""Flash attention's backward, in three launches.

1. `prepare` finds each query's delta.
2. `key_gradient` walks the queries for a tile of keys. In one pass it also adds its share of the queries' gradient to
   a float32 sum, by TMA or by atomics: five products and one exponential a score, in no fixed order.
3. `finish` rounds that sum. In two passes, `query_gradient` walks the keys instead: seven products and two
   exponentials in all, and the same result every time.

The first and last also sum their tiles' columns, which is the gradient of a bias in the QKV layer. The keys' bias has
none, as it shifts all of a row's scores alike. The values' is the output's, as a row's weights add up to 1.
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
    load_masked,
    load_whole,
    locate,
    span,
    store_masked,
    tail_keys,
    whole_keys,
)  # fmt: skip

STATS_ALIGNMENT = tl.constexpr(16)  # each sequence's statistics start at a multiple of this, for vector loads


def key_gradient_candidates(head_dim: int, architecture: int, one_pass: bool) -> list[Config]:
    header = "BLOCK_M BLOCK_N TMA num_warps num_stages"
    if architecture == 90 and one_pass:
        rows = [(64, 128, 1, 8, 3), (64, 64, 1, 4, 3)]
        if head_dim <= 32:  # three small programs a processor hide one another's exponentials
            rows.reverse()
    elif architecture == 90:
        rows = [(64, 64, 0, 4, 3), (64, 64, 1, 4, 3), (64, 128, 1, 8, 3), (32, 128, 1, 8, 3)]
    elif one_pass:
        rows = [(64, 128, 0, 8, 2), (32, 128, 0, 8, 3), (32, 64, 0, 4, 2)]  # the first is FlashAttention-2's
        if head_dim <= 32:
            rows.insert(0, (32, 128, 0, 4, 2))
    else:
        rows = [(32, 64, 0, 4, 3), (32, 128, 0, 8, 3), (16, 64, 0, 4, 3)]
    return config_table(header, *rows)


def query_gradient_candidates(architecture: int) -> list[Config]:
    header = "BLOCK_M BLOCK_N TMA num_warps num_stages"
    if architecture == 90:
        return config_table(header, (128, 64, 0, 8, 3), (128, 64, 1, 8, 3), (64, 64, 1, 4, 3), (64, 128, 1, 4, 2))
    return config_table(header, (128, 32, 0, 8, 3), (64, 64, 0, 4, 3), (64, 32, 0, 4, 3))


@triton.jit
def _locate_stats(STATS: tensor, stats_stride: tensor, head: tensor, sequence: tensor, first_query: tensor) -> tuple:
    """Where a sequence's log-sum-exps and deltas start. STATS is [heads, 2, stats_stride]."""
    first = (first_query.to(tl.int64) // STATS_ALIGNMENT + sequence) * STATS_ALIGNMENT
    LSE = STATS + 2 * head.to(tl.int64) * stats_stride + first
    return LSE, LSE + stats_stride


@triton.jit
def _store_bias_gradient(D_BIAS: tensor, PART: constexpr, sums: tensor, tiles: tensor, heads: tensor) -> None:
    """D_BIAS is [sequences * tiles, 3, heads, dim], and PART picks the queries, keys or values."""
    sequence, head, tile = locate(tiles, heads)
    part = (sequence.to(tl.int64) * tiles + tile) * 3 + PART
    tl.store(D_BIAS + (part * heads + head) * sums.shape[0] + tl.arange(0, sums.shape[0]), sums)


@triton.jit(do_not_specialize=VARYING)
def attention_prepare_kernel(
    OUT: tensor, D_OUT: tensor, LSE: tensor, STATS: tensor, D_Q_SUM: tensor, D_BIAS: tensor, cu_queries: tensor,
    stats_stride: tensor, tiles: tensor, heads: tensor, total_queries: tensor, DIM: constexpr, BLOCK_M: constexpr,
) -> None:  # fmt: skip
    """Delta is a query's output times its gradient: what the softmax's backward subtracts from every score's."""
    sequence, head, tile = locate(tiles, heads)
    first_query, queries = span(cu_queries, sequence)
    row = first_query + tile * BLOCK_M
    left = queries - tile * BLOCK_M
    out = load_masked(OUT, row, left, head, heads * DIM, BLOCK_M, DIM).to(tl.float32)
    d_out = load_masked(D_OUT, row, left, head, heads * DIM, BLOCK_M, DIM).to(tl.float32)
    in_tile = tl.arange(0, BLOCK_M)
    lse = tl.load(LSE + head.to(tl.int64) * total_queries + row + in_tile, in_tile < left)
    ALIGNED_LSE, DELTA = _locate_stats(STATS, stats_stride, head, sequence, first_query)
    tl.store(ALIGNED_LSE + tile * BLOCK_M + in_tile, lse, in_tile < left)
    tl.store(DELTA + tile * BLOCK_M + in_tile, tl.sum(out * d_out, 1), in_tile < left)
    if D_Q_SUM is not None:
        store_masked(D_Q_SUM, row, left, head, heads * DIM, tl.zeros((BLOCK_M, DIM), tl.float32))
    _store_bias_gradient(D_BIAS, 1, tl.zeros((DIM,), tl.float32), tiles, heads)
    _store_bias_gradient(D_BIAS, 2, tl.sum(d_out, 0), tiles, heads)


@triton.jit
def _key_gradient_step(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor, bias: tensor,
    d_k: tensor, d_v: tensor, SCALE: constexpr,
) -> tuple:  # fmt: skip
    """Works on transposed scores, [keys, queries], which feed both products from registers."""
    scores = tl.dot(k, tl.trans(q))
    # In this order Hopper works on `d_p` during the exponentials, and on `d_v` while `d_scores` is made.
    d_p = tl.dot(v, tl.trans(d_out))
    if bias is not None:
        scores += bias[:, None]
    p = tl.exp2(scores * (SCALE * LOG2_E) - lse[None, :])
    d_v = tl.dot(p.to(q.dtype), d_out, d_v)
    d_scores = (p * (d_p - delta[None, :])).to(q.dtype)
    return tl.dot(d_scores, q, d_k), d_v, d_scores


@triton.jit
def _add_query_gradient(
    D_Q_SUM: tensor, d_scores: tensor, k: tensor, first: tensor, left: tensor, head: tensor, stride: tensor
) -> None:
    # Always true. In a branch, this product gets a split over the warps of its own. Otherwise it inherits the other
    # products' split along the keys, for which it has too few rows, and half of the warps repeat the others' work.
    if left > 0:
        rows = tl.arange(0, d_scores.shape[1])
        pointers = address(D_Q_SUM, first, rows, head, stride, k.shape[1])
        tl.atomic_add(pointers, tl.dot(tl.trans(d_scores), k), rows[:, None] < left, sem="relaxed")


@triton.jit(do_not_specialize=VARYING[:2])
def attention_key_gradient_kernel(
    Q: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, D_OUT: tensor, Q_DESC: tensor, D_OUT_DESC: tensor,
    STATS: tensor, D_Q_SUM: tensor, D_Q_DESC: tensor, D_K: tensor, D_V: tensor, cu_queries: tensor, cu_keys: tensor,
    q_stride: tensor, kv_stride: tensor, stats_stride: tensor, tiles: tensor, heads: tensor,
    DIM: constexpr, SCALE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    sequence, head, tile = locate(tiles, heads)
    first_query, queries = span(cu_queries, sequence)
    first_key, keys = span(cu_keys, sequence)
    row = first_key + tile * BLOCK_N
    left = keys - tile * BLOCK_N
    if left <= 0:
        return
    # Absent keys repeat the last one, so their weights cannot overflow, and the loop needs no mask:
    # they are zeros in the queries' product, and their own gradients are not stored.
    repeated = tl.minimum(tl.arange(0, BLOCK_N), left - 1)
    k = tl.load(address(K, row, repeated, head, kv_stride, DIM))
    v = tl.load(address(V, row, repeated, head, kv_stride, DIM))
    bias = None if KEY_BIAS is None else tl.load(KEY_BIAS + row + repeated)
    k_or_zero = load_masked(K, row, left, head, kv_stride, BLOCK_N, DIM)
    LSE, DELTA = _locate_stats(STATS, stats_stride, head, sequence, first_query)
    out_stride = heads * DIM
    d_k = tl.zeros((BLOCK_N, DIM), tl.float32)
    d_v = tl.zeros((BLOCK_N, DIM), tl.float32)

    whole = queries - queries % BLOCK_M
    in_tile = tl.arange(0, BLOCK_M)
    for at in range(0, whole, BLOCK_M):
        q = load_whole(Q, Q_DESC, first_query + at, head, q_stride, BLOCK_M, DIM)
        d_out = load_whole(D_OUT, D_OUT_DESC, first_query + at, head, out_stride, BLOCK_M, DIM)
        lse = tl.load(LSE + at + in_tile)
        delta = tl.load(DELTA + at + in_tile)
        d_k, d_v, d_scores = _key_gradient_step(q, d_out, lse, delta, k, v, bias, d_k, d_v, SCALE)
        if D_Q_DESC is not None:
            D_Q_DESC.atomic_add([first_query + at, head * DIM], tl.dot(tl.trans(d_scores), k_or_zero))
        elif D_Q_SUM is not None:
            _add_query_gradient(D_Q_SUM, d_scores, k_or_zero, first_query + at, queries - at, head, out_stride)

    in_tail = tl.arange(0, TAIL)
    for at in tl.range(whole, queries, TAIL, num_stages=1):
        present = in_tail < queries - at
        tail_q = load_masked(Q, first_query + at, queries - at, head, q_stride, TAIL, DIM)
        tail_d_out = load_masked(D_OUT, first_query + at, queries - at, head, out_stride, TAIL, DIM)
        tail_lse = tl.load(LSE + at + in_tail, present, 0.0)
        tail_delta = tl.load(DELTA + at + in_tail, present, 0.0)
        d_k, d_v, tail_d_scores = _key_gradient_step(
            tail_q, tail_d_out, tail_lse, tail_delta, k, v, bias, d_k, d_v, SCALE
        )
        if D_Q_SUM is not None:
            _add_query_gradient(D_Q_SUM, tail_d_scores, k_or_zero, first_query + at, queries - at, head, out_stride)

    store_masked(D_V, row, left, head, kv_stride, d_v)
    store_masked(D_K, row, left, head, kv_stride, d_k * SCALE)


@triton.jit(do_not_specialize=VARYING[:2])
def attention_finish_kernel(
    D_Q_SUM: tensor, D_Q: tensor, D_BIAS: tensor, cu_queries: tensor,
    q_stride: tensor, tiles: tensor, heads: tensor,
    DIM: constexpr, SCALE: constexpr, BLOCK_M: constexpr,
) -> None:  # fmt: skip
    sequence, head, tile = locate(tiles, heads)
    first_query, queries = span(cu_queries, sequence)
    row = first_query + tile * BLOCK_M
    left = queries - tile * BLOCK_M
    d_q = load_masked(D_Q_SUM, row, left, head, heads * DIM, BLOCK_M, DIM) * SCALE
    store_masked(D_Q, row, left, head, q_stride, d_q)
    _store_bias_gradient(D_BIAS, 0, tl.sum(d_q, 0), tiles, heads)


@triton.jit
def _query_gradient_step(
    scores: tensor, k: tensor, v: tensor, d_out: tensor, lse: tensor, delta: tensor, d_q: tensor, SCALE: constexpr
) -> tensor:
    d_p = tl.dot(d_out, tl.trans(v))
    p = tl.exp2(scores * (SCALE * LOG2_E) - lse[:, None])
    d_scores = p * (d_p - delta[:, None])
    return tl.dot(d_scores.to(k.dtype), k, d_q)


@triton.jit(do_not_specialize=VARYING[:2])
def attention_query_gradient_kernel(
    Q: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, D_OUT: tensor, K_DESC: tensor, V_DESC: tensor, STATS: tensor,
    D_Q: tensor, D_BIAS: tensor, cu_queries: tensor, cu_keys: tensor,
    q_stride: tensor, kv_stride: tensor, stats_stride: tensor, tiles: tensor, heads: tensor,
    DIM: constexpr, SCALE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    sequence, head, tile = locate(tiles, heads)
    first_query, queries = span(cu_queries, sequence)
    first_key, keys = span(cu_keys, sequence)
    row = first_query + tile * BLOCK_M
    left = queries - tile * BLOCK_M
    keys = tl.where(left > 0, keys, 0)  # a tile past the sequence's end only zeroes its share of the bias
    q = load_masked(Q, row, left, head, q_stride, BLOCK_M, DIM)
    d_out = load_masked(D_OUT, row, left, head, heads * DIM, BLOCK_M, DIM)
    LSE, DELTA = _locate_stats(STATS, stats_stride, head, sequence, first_query)
    in_sequence = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    lse = tl.load(LSE + in_sequence, in_sequence < queries, 0.0)
    delta = tl.load(DELTA + in_sequence, in_sequence < queries, 0.0)
    d_q = tl.zeros((BLOCK_M, DIM), tl.float32)
    whole = keys - keys % BLOCK_N
    for at in range(0, whole, BLOCK_N):
        scores, k, v = whole_keys(q, K, V, KEY_BIAS, K_DESC, V_DESC, first_key + at, head, kv_stride, BLOCK_N)
        d_q = _query_gradient_step(scores, k, v, d_out, lse, delta, d_q, SCALE)
    for at in tl.range(whole, keys, TAIL, num_stages=1):
        tail_scores, tail_k, tail_v = tail_keys(q, K, V, KEY_BIAS, first_key + at, keys - at, head, kv_stride)
        d_q = _query_gradient_step(tail_scores, tail_k, tail_v, d_out, lse, delta, d_q, SCALE)
    d_q *= SCALE
    store_masked(D_Q, row, left, head, q_stride, d_q)
    _store_bias_gradient(D_BIAS, 0, tl.sum(d_q, 0), tiles, heads)
