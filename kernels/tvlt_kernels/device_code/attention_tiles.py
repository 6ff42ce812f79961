"""How the attention kernels find, load and store their tiles of packed sequences.

A program owns one tile of one head of one sequence. It walks the sequence in whole tiles, unmasked, and then in
small masked ones, so it never reads another sequence's rows. Scores are in log2 units, ready for `exp2`.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = tl.constexpr(math.log2(math.e))
TAIL = tl.constexpr(16)  # 520 = 8 x 64 + 8: a whole last tile would be mostly padding
# These change with every batch; specialising on them would recompile the kernels.
VARYING = ("tiles", "heads", "total_queries")


@triton.jit
def locate(tiles: tensor, heads: tensor) -> tuple:
    """This program's sequence, head and tile. A head's tiles are neighbours, so they share its rows in L2."""
    program = tl.program_id(0)
    return program // tiles // heads, program // tiles % heads, program % tiles


@triton.jit
def span(cu_seqlens: tensor, sequence: tensor) -> tuple:
    """A sequence's first row and its length."""
    first = tl.load(cu_seqlens + sequence)
    return first, tl.load(cu_seqlens + sequence + 1) - first


@triton.jit
def address(base: tensor, first: tensor, rows: tensor, head: tensor, stride: tensor, DIM: constexpr) -> tensor:
    """One head of the `rows` that count from row `first`. Only the scalar part needs 64 bits."""
    corner = base + head * DIM + tl.cast(first, tl.int64) * stride
    return corner + (rows[:, None] * stride + tl.arange(0, DIM)[None, :])


@triton.jit
def load_whole(
    base: tensor, descriptor: tensor, first: tensor, head: tensor, stride: tensor, ROWS: constexpr, DIM: constexpr
) -> tensor:
    if descriptor is not None:
        tile = descriptor.load([first, head * DIM])
    else:
        tile = tl.load(address(base, first, tl.arange(0, ROWS), head, stride, DIM))
    return tile


@triton.jit
def load_masked(
    base: tensor, first: tensor, left: tensor, head: tensor, stride: tensor, ROWS: constexpr, DIM: constexpr
) -> tensor:
    """Only `left` of the rows exist, and the rest are zeros."""
    rows = tl.arange(0, ROWS)
    return tl.load(address(base, first, rows, head, stride, DIM), rows[:, None] < left, 0.0)


@triton.jit
def store_masked(base: tensor, first: tensor, left: tensor, head: tensor, stride: tensor, tile: tensor) -> None:
    rows = tl.arange(0, tile.shape[0])
    pointers = address(base, first, rows, head, stride, tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), rows[:, None] < left)


@triton.jit
def biased(scores: tensor, KEY_BIAS: tensor, first: tensor, keys: tensor, left: tensor) -> tensor:
    """Add any bias to the scores of the `keys` that count from `first`, of which only those below `left` exist."""
    if KEY_BIAS is not None:
        scores += tl.load(KEY_BIAS + first + keys, keys < left, 0.0)[None, :]
    return scores


@triton.jit
def whole_keys(
    q: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, K_DESC: tensor, V_DESC: tensor,
    first: tensor, head: tensor, stride: tensor, BLOCK_N: constexpr,
) -> tuple:  # fmt: skip
    """The scores, keys and values of a whole tile."""
    k = load_whole(K, K_DESC, first, head, stride, BLOCK_N, q.shape[1])
    v = load_whole(V, V_DESC, first, head, stride, BLOCK_N, q.shape[1])
    return biased(tl.dot(q, tl.trans(k)), KEY_BIAS, first, tl.arange(0, BLOCK_N), BLOCK_N), k, v


@triton.jit
def tail_keys(
    q: tensor, K: tensor, V: tensor, KEY_BIAS: tensor, first: tensor, left: tensor, head: tensor, stride: tensor
) -> tuple:
    """The same for a small tile, of which only `left` keys exist."""
    k = load_masked(K, first, left, head, stride, TAIL, q.shape[1])
    v = load_masked(V, first, left, head, stride, TAIL, q.shape[1])
    keys = tl.arange(0, TAIL)
    scores = biased(tl.dot(q, tl.trans(k)), KEY_BIAS, first, keys, left)
    return tl.where(keys[None, :] < left, scores, -float("inf")), k, v
