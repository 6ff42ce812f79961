"""Flash attention over packed sequences of any lengths.

A program owns one tile of one head of one sequence. Whole tiles run unmasked; what is left of a sequence
runs in small masked tiles. Scores are kept in log2 units, so the softmax scale folds into `exp2`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .launch import contiguous, divide_up, launch, read_tiles, registered

LOG2_E = tl.constexpr(math.log2(math.e))
TAIL = tl.constexpr(16)  # 520 = 8 x 64 + 8: a whole last tile would be mostly padding
# These change with every batch; specialising on them would recompile the kernels.
VARYING = ("tiles", "heads", "total_queries")


@triton.jit
def _locate(tiles: tensor, heads: tensor, cu_queries: tensor, cu_keys: tensor) -> tuple:
    """Tiles of one head are neighbours in the grid, so they share its keys and values in L2."""
    program = tl.program_id(0)
    sequence = program // tiles // heads
    first_query, first_key = tl.load(cu_queries + sequence), tl.load(cu_keys + sequence)
    queries = tl.load(cu_queries + sequence + 1) - first_query
    keys = tl.load(cu_keys + sequence + 1) - first_key
    head = (program // tiles % heads).to(tl.int64)
    return program % tiles, head, first_query.to(tl.int64), queries, first_key.to(tl.int64), keys


@triton.jit
def _rows(base: tensor, first: tensor, stride: tensor, ROWS: constexpr, DIM: constexpr) -> tensor:
    return base + first * stride + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, DIM)[None, :])


@triton.jit
def _load(
    base: tensor, first: tensor, stride: tensor, left: tensor,
    ROWS: constexpr, DIM: constexpr, MASKED: constexpr,
) -> tensor:  # fmt: skip
    """ROWS rows from row `first` on; if MASKED, only `left` of them exist and the rest are zeros."""
    pointers = _rows(base, first, stride, ROWS, DIM)
    if MASKED:
        rows = tl.load(pointers, tl.arange(0, ROWS)[:, None] < left, 0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def _store(base: tensor, first: tensor, stride: tensor, left: tensor, rows: tensor) -> None:
    pointers = _rows(base, first, stride, rows.shape[0], rows.shape[1])
    tl.store(pointers, rows.to(base.dtype.element_ty), tl.arange(0, rows.shape[0])[:, None] < left)


@triton.jit
def _score_keys(
    q: tensor, K: tensor, V: tensor, first: tensor, stride: tensor, left: tensor,
    KEYS: constexpr, MASKED: constexpr,
) -> tuple:  # fmt: skip
    k = _load(K, first, stride, left, KEYS, q.shape[1], MASKED)
    v = _load(V, first, stride, left, KEYS, q.shape[1], MASKED)
    scores = tl.dot(q, tl.trans(k))
    if MASKED:
        scores = tl.where(tl.arange(0, KEYS)[None, :] < left, scores, -float("inf"))
    return scores, k, v


@triton.jit
def _softmax_step(scores: tensor, v: tensor, mixed: tensor, peak: tensor, total: tensor, SCALE: constexpr) -> tuple:
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
    return mixed, new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit(do_not_specialize=VARYING)
def attention_forward_kernel(
    Q: tensor, K: tensor, V: tensor, OUT: tensor, LSE: tensor, cu_queries: tensor, cu_keys: tensor,
    q_stride: tensor, kv_stride: tensor, tiles: tensor, heads: tensor, total_queries: tensor,
    DIM: constexpr, SCALE: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    tile, head, first_query, queries, first_key, keys = _locate(tiles, heads, cu_queries, cu_keys)
    row, left = first_query + tile * QUERIES, queries - tile * QUERIES
    if left <= 0:
        return
    q = _load(Q + head * DIM, row, q_stride, left, QUERIES, DIM, True)
    K, V = K + head * DIM, V + head * DIM
    mixed = tl.zeros((QUERIES, DIM), tl.float32)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    whole = keys - keys % KEYS
    for at in range(0, whole, KEYS):
        scores, _k, v = _score_keys(q, K, V, first_key + at, kv_stride, KEYS, KEYS, False)
        mixed, peak, total = _softmax_step(scores, v, mixed, peak, total, SCALE)
    for at in tl.range(whole, keys, TAIL, num_stages=1):
        tail_scores, _tail_k, tail_v = _score_keys(q, K, V, first_key + at, kv_stride, keys - at, TAIL, True)
        mixed, peak, total = _softmax_step(tail_scores, tail_v, mixed, peak, total, SCALE)
    total = tl.where(keys > 0, total, 1.0)  # queries with nothing to attend to get zeros
    _store(OUT + head * DIM, row, heads * DIM, left, mixed * (1.0 / total)[:, None])
    in_tile = tl.arange(0, QUERIES)
    tl.store(LSE + head * total_queries + row + in_tile, peak + tl.log2(total), in_tile < left)


@triton.jit(do_not_specialize=VARYING[1:])
def attention_delta_kernel(
    OUT: tensor, D_OUT: tensor, DELTA: tensor, heads: tensor, total_queries: tensor,
    DIM: constexpr, QUERIES: constexpr,
) -> None:  # fmt: skip
    """Each query's output times its gradient: what the softmax's backward subtracts from every score."""
    program = tl.program_id(0).to(tl.int64)
    head, row = program % heads, program // heads * QUERIES
    left = total_queries - row
    out = _load(OUT + head * DIM, row, heads * DIM, left, QUERIES, DIM, True).to(tl.float32)
    d_out = _load(D_OUT + head * DIM, row, heads * DIM, left, QUERIES, DIM, True).to(tl.float32)
    in_tile = tl.arange(0, QUERIES)
    tl.store(DELTA + head * total_queries + row + in_tile, tl.sum(out * d_out, 1), in_tile < left)


@triton.jit
def _query_gradient_step(
    scores: tensor, k: tensor, v: tensor, d_out: tensor, lse: tensor, delta: tensor, d_q: tensor, SCALE: constexpr
) -> tensor:  # fmt: skip
    weights = tl.exp2(scores * (SCALE * LOG2_E) - lse[:, None])
    d_scores = weights * (tl.dot(d_out, tl.trans(v)) - delta[:, None])
    return tl.dot(d_scores.to(k.dtype), k, d_q)


@triton.jit(do_not_specialize=VARYING)
def attention_query_gradient_kernel(
    Q: tensor, K: tensor, V: tensor, D_OUT: tensor, LSE: tensor, DELTA: tensor, D_Q: tensor,
    cu_queries: tensor, cu_keys: tensor,
    q_stride: tensor, kv_stride: tensor, tiles: tensor, heads: tensor, total_queries: tensor,
    DIM: constexpr, SCALE: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    tile, head, first_query, queries, first_key, keys = _locate(tiles, heads, cu_queries, cu_keys)
    row, left = first_query + tile * QUERIES, queries - tile * QUERIES
    if left <= 0:
        return
    q = _load(Q + head * DIM, row, q_stride, left, QUERIES, DIM, True)
    d_out = _load(D_OUT + head * DIM, row, heads * DIM, left, QUERIES, DIM, True)
    in_tile = tl.arange(0, QUERIES)
    lse = tl.load(LSE + head * total_queries + row + in_tile, in_tile < left, 0.0)
    delta = tl.load(DELTA + head * total_queries + row + in_tile, in_tile < left, 0.0)
    K, V = K + head * DIM, V + head * DIM
    d_q = tl.zeros((QUERIES, DIM), tl.float32)
    whole = keys - keys % KEYS
    for at in range(0, whole, KEYS):
        scores, k, v = _score_keys(q, K, V, first_key + at, kv_stride, KEYS, KEYS, False)
        d_q = _query_gradient_step(scores, k, v, d_out, lse, delta, d_q, SCALE)
    for at in tl.range(whole, keys, TAIL, num_stages=1):
        tail_scores, tail_k, tail_v = _score_keys(q, K, V, first_key + at, kv_stride, keys - at, TAIL, True)
        d_q = _query_gradient_step(tail_scores, tail_k, tail_v, d_out, lse, delta, d_q, SCALE)
    _store(D_Q + head * DIM, row, q_stride, left, d_q * SCALE)


@triton.jit
def _key_gradient_step(
    k: tensor, v: tensor, d_k: tensor, d_v: tensor, keys_left: tensor,
    Q: tensor, D_OUT: tensor, LSE: tensor, DELTA: tensor, D_Q_SUM: tensor,
    row: tensor, left: tensor, q_stride: tensor, out_stride: tensor,
    SCALE: constexpr, QUERIES: constexpr, MASKED: constexpr, ONE_PASS: constexpr,
) -> tuple:  # fmt: skip
    """Works on transposed scores, [keys, queries], which feed both products without a transpose."""
    DIM: constexpr = k.shape[1]
    q = _load(Q, row, q_stride, left, QUERIES, DIM, MASKED)
    d_out = _load(D_OUT, row, out_stride, left, QUERIES, DIM, MASKED)
    in_tile = tl.arange(0, QUERIES)
    if MASKED:
        lse = tl.load(LSE + row + in_tile, in_tile < left, 0.0)
        delta = tl.load(DELTA + row + in_tile, in_tile < left, 0.0)
    else:
        lse, delta = tl.load(LSE + row + in_tile), tl.load(DELTA + row + in_tile)
    weights = tl.exp2(tl.dot(k, tl.trans(q)) * (SCALE * LOG2_E) - lse[None, :])
    d_v = tl.dot(weights.to(q.dtype), d_out, d_v)
    d_scores = (weights * (tl.dot(v, tl.trans(d_out)) - delta[None, :])).to(q.dtype)
    d_k = tl.dot(d_scores, q, d_k)
    if ONE_PASS:
        # The weights of absent keys can overflow. That spoils only their own rows of d_k, but all of d_q.
        d_scores = tl.where(tl.arange(0, k.shape[0])[:, None] < keys_left, d_scores, 0.0).to(q.dtype)
        d_q = tl.dot(tl.trans(d_scores), k) * SCALE
        tl.atomic_add(_rows(D_Q_SUM, row, out_stride, QUERIES, DIM), d_q, in_tile[:, None] < left, "relaxed")
    return d_k, d_v


@triton.jit(do_not_specialize=VARYING)
def attention_key_gradient_kernel(
    Q: tensor, K: tensor, V: tensor, D_OUT: tensor, LSE: tensor, DELTA: tensor,
    D_Q_SUM: tensor, D_K: tensor, D_V: tensor, cu_queries: tensor, cu_keys: tensor,
    q_stride: tensor, kv_stride: tensor, tiles: tensor, heads: tensor, total_queries: tensor,
    DIM: constexpr, SCALE: constexpr, QUERIES: constexpr, KEYS: constexpr, ONE_PASS: constexpr,
) -> None:  # fmt: skip
    """With ONE_PASS it also adds up the queries' gradients: fewer products, but atomics in no fixed order."""
    tile, head, first_query, queries, first_key, keys = _locate(tiles, heads, cu_queries, cu_keys)
    row, left = first_key + tile * KEYS, keys - tile * KEYS
    if left <= 0:
        return
    k = _load(K + head * DIM, row, kv_stride, left, KEYS, DIM, True)
    v = _load(V + head * DIM, row, kv_stride, left, KEYS, DIM, True)
    Q, D_OUT, D_Q_SUM = Q + head * DIM, D_OUT + head * DIM, D_Q_SUM + head * DIM
    LSE, DELTA = LSE + head * total_queries, DELTA + head * total_queries
    d_k, d_v = tl.zeros((KEYS, DIM), tl.float32), tl.zeros((KEYS, DIM), tl.float32)
    whole = queries - queries % QUERIES
    for at in range(0, whole, QUERIES):
        d_k, d_v = _key_gradient_step(
            k, v, d_k, d_v, left, Q, D_OUT, LSE, DELTA, D_Q_SUM,
            first_query + at, QUERIES, q_stride, heads * DIM, SCALE, QUERIES, False, ONE_PASS,
        )  # fmt: skip
    for at in tl.range(whole, queries, TAIL, num_stages=1):
        d_k, d_v = _key_gradient_step(
            k, v, d_k, d_v, left, Q, D_OUT, LSE, DELTA, D_Q_SUM,
            first_query + at, queries - at, q_stride, heads * DIM, SCALE, TAIL, True, ONE_PASS,
        )  # fmt: skip
    _store(D_K + head * DIM, row, kv_stride, left, d_k * SCALE)
    _store(D_V + head * DIM, row, kv_stride, left, d_v)


def split_qkv(packed: Tensor, queries: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`packed` ends in keys and values, and starts with the queries unless those come separately."""
    return packed[:, 0] if queries is None else queries, packed[:, -2], packed[:, -1]


def _launch_over_tiles(kernel: Any, tensors: tuple[Tensor, ...], tiles_per_sequence: int, tile: dict[str, int]) -> None:
    """`tensors` runs from the queries and keys to the cumulative lengths."""
    q, k, *_, cu_keys = tensors
    total_queries, heads, dim = q.shape
    sizes = q.stride(0), k.stride(0), tiles_per_sequence, heads, total_queries
    programs = (cu_keys.shape[0] - 1) * heads * tiles_per_sequence
    launch(kernel, programs, *tensors, *sizes, DIM=dim, SCALE=int(dim) ** -0.5, **tile)


@registered
def attention(
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor,
    max_keys: int, max_queries: int, tiles: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, k, v = split_qkv(packed.contiguous(), contiguous(queries))
    out, lse = q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    tile = read_tiles(tiles)["forward"]
    tensors = q, k, v, out, lse, cu_queries.contiguous(), cu_keys.contiguous()
    _launch_over_tiles(attention_forward_kernel, tensors, divide_up(max_queries, tile["QUERIES"]), tile)
    return out, lse


@registered
def attention_backward(
    d_out: Tensor, out: Tensor, lse: Tensor,
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor,
    max_keys: int, max_queries: int, tiles: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `packed` and of `queries`; the second is empty if there are no separate queries."""
    q, k, v = split_qkv(packed.contiguous(), contiguous(queries))
    d_packed, d_queries = packed.new_empty(packed.shape), q.new_empty(0 if queries is None else q.shape)
    d_q, d_k, d_v = split_qkv(d_packed, None if queries is None else d_queries)
    d_out, delta = d_out.contiguous(), torch.empty_like(lse)
    total_queries, heads, dim = q.shape
    programs = divide_up(total_queries, 64) * heads
    launch(attention_delta_kernel, programs, out, d_out, delta, heads, total_queries, DIM=dim, QUERIES=64)

    inputs, lengths = (q, k, v, d_out, lse, delta), (cu_queries.contiguous(), cu_keys.contiguous())
    tile = read_tiles(tiles)["key_gradient"]
    if torch.are_deterministic_algorithms_enabled():
        tile = tile | {"ONE_PASS": 0}
    d_q_sum = torch.zeros_like(out, dtype=torch.float32) if tile["ONE_PASS"] else delta  # else unused
    tensors = (*inputs, d_q_sum, d_k, d_v, *lengths)
    _launch_over_tiles(attention_key_gradient_kernel, tensors, divide_up(max_keys, tile["KEYS"]), tile)
    if tile["ONE_PASS"]:
        d_q.copy_(d_q_sum)
    else:
        tile = read_tiles(tiles)["query_gradient"]
        query_tiles = divide_up(max_queries, tile["QUERIES"])
        _launch_over_tiles(attention_query_gradient_kernel, (*inputs, d_q, *lengths), query_tiles, tile)
    return d_packed, d_queries


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.settings, ctx.has_queries = inputs[4:], inputs[1] is not None
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _d_lse: Tensor) -> tuple:
    d_packed, d_queries = attention_backward(d_out, *ctx.saved_tensors, *ctx.settings)
    return d_packed, d_queries if ctx.has_queries else None, *[None] * 5


attention.register_autograd(_backward, setup_context=_save)
