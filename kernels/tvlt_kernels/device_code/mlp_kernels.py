"""The MLP's two GEMMs that touch the activation, with it in their epilogues; cuBLAS runs the other four.

Only the activation's input is kept for the backward, whose epilogue rebuilds the output beside the slope. Where cuBLAS
is faster at these two GEMMs as well, a configuration with BLOCK_K = 0 leaves them to it and runs the epilogue alone.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..backend.op import Candidates, Variant, config_table
from .activations import activate
from .addressing import load_row, load_tile, locate_tile, prefetch_tile, store_column_sums, store_tile

# A tile's epilogue runs in PARTS, side by side, to stay within the registers. With PER_SM above 0 the kernel is
# persistent: that many programs a processor share the tiles, and load the next tile's operands during an epilogue.
HEADER = "BLOCK_M BLOCK_N BLOCK_K PARTS TMA PER_SM num_warps num_stages"
EPILOGUE_ALONE = [(64, 128, 0, 1, 0, 0, 8, 1), (32, 256, 0, 1, 0, 0, 8, 1)]


def fused_candidates(variant: Variant, architecture: int) -> Candidates:
    if architecture == 90:
        wide = [(128, 256, 64, 4, 1, 1, 8, 3), (128, 256, 64, 4, 1, 1, 8, 4)]
        # Two programs a processor, so that one's epilogue runs behind the other's product.
        paired = [(128, 128, 64, 4, 1, 0, 4, 3), (128, 128, 64, 2, 1, 2, 4, 2), (128, 128, 64, 4, 1, 2, 4, 3)]
        forward = [*wide, *paired, (128, 128, 64, 2, 1, 0, 8, 3)]
        backward = [paired[0], wide[0], (128, 128, 64, 4, 1, 0, 8, 3)]
    else:
        forward = [(128, 128, 32, 2, 0, 0, 4, 3), (128, 128, 64, 2, 0, 0, 8, 3), (128, 128, 32, 2, 0, 0, 4, 4)]
        backward = [(128, 128, 32, 4, 0, 0, 4, 3), (128, 256, 32, 4, 0, 0, 8, 3), (64, 128, 32, 2, 0, 0, 4, 4)]
        if variant[0] < 512:  # below this width, tiles of 128 rows on 4 warps spill
            forward.insert(0, (64, 128, 32, 1, 0, 0, 4, 3))
            backward.reverse()
    prefetch = {"PREFETCH": int(architecture != 86)}  # whose 6 MB of L2 would lose the tile before it is used
    return {
        "forward": config_table(HEADER, *forward, EPILOGUE_ALONE[0]),
        "backward": [config | prefetch for config in config_table(HEADER, *backward, EPILOGUE_ALONE[0])],
    }


def unfused_candidates(_variant: Variant, _architecture: int) -> Candidates:
    return dict.fromkeys(("forward", "backward"), config_table(HEADER, *EPILOGUE_ALONE))


@triton.jit
def _load(
    base: tensor, descriptor: tensor, row: tensor, column: tensor, height: tensor,
    WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> tensor:  # fmt: skip
    """The tile at (row, column) of a [height, WIDTH] matrix, with zeros past its edges."""
    if descriptor is not None:
        tile = descriptor.load([row, column])
    else:
        rows = row + tl.arange(0, ROWS)
        tile = load_tile(base, rows, rows < height, column + tl.arange(0, COLUMNS), WIDTH)
    return tile


@triton.jit
def _store(
    base: tensor, descriptor: tensor, row: tensor, column: tensor, height: tensor, WIDTH: constexpr, tile: tensor
) -> None:
    if descriptor is not None:
        descriptor.store([row, column], tile.to(base.dtype.element_ty))
    else:
        rows = row + tl.arange(0, tile.shape[0])
        store_tile(base, rows, rows < height, column + tl.arange(0, tile.shape[1]), WIDTH, tile)


@triton.jit
def _height_at(column: tensor, tokens: tensor, HIDDEN: constexpr) -> tensor:
    """A part of the last tile can lie wholly past the last column, where the matrix has no rows."""
    return tl.where(column < HIDDEN, tokens, 0)


@triton.jit
def _halves(tile: tensor) -> tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _part(tile: tensor, PART: constexpr, PARTS: constexpr) -> tensor:
    """One of 1, 2 or 4 groups of columns. They are already apart in the registers, so this costs nothing."""
    if PARTS == 4:
        tile = _halves(tile)[PART // 2]
    if PARTS >= 2:
        tile = _halves(tile)[PART % 2]
    return tile


@triton.jit(do_not_specialize=["tokens"])
def mlp_forward_kernel(
    X: tensor, WEIGHT: tensor, BIAS: tensor, PRE: tensor, POST: tensor,
    X_DESC: tensor, WEIGHT_DESC: tensor, PRE_DESC: tensor, POST_DESC: tensor, tokens: tensor,
    WIDTH: constexpr, HIDDEN: constexpr, ACTIVATION: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, PARTS: constexpr, PERSISTENT: constexpr,
) -> None:  # fmt: skip
    """PRE = X @ WEIGHT.T + BIAS, which is stored only if given, and POST = activation(PRE)."""
    ACROSS: constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    PART_N: constexpr = BLOCK_N // PARTS
    first_tile = tl.program_id(0)
    end = tl.cdiv(tokens, BLOCK_M) * ACROSS if PERSISTENT else first_tile + 1
    for tile in tl.range(first_tile, end, tl.num_programs(0) if PERSISTENT else 1, flatten=PERSISTENT):
        row = tile // ACROSS * BLOCK_M
        column = tile % ACROSS * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for at in range(0, WIDTH, BLOCK_K):
            x = _load(X, X_DESC, row, at, tokens, WIDTH, BLOCK_M, BLOCK_K)
            weight = _load(WEIGHT, WEIGHT_DESC, column, at, HIDDEN, WIDTH, BLOCK_N, BLOCK_K)
            acc = tl.dot(x, tl.trans(weight), acc)
        for part in tl.static_range(PARTS):
            first = column + part * PART_N
            bias = load_row(BIAS, 0, first + tl.arange(0, PART_N), HIDDEN)
            pre = _part(acc, part, PARTS) + bias
            height = _height_at(first, tokens, HIDDEN)
            if PRE is not None:
                _store(PRE, PRE_DESC, row, first, height, HIDDEN, pre)
            post, _slope = activate(pre, ACTIVATION, POST.dtype.element_ty)
            _store(POST, POST_DESC, row, first, height, HIDDEN, post)


@triton.jit
def _backward_epilogue(
    d_post: tensor, PRE: tensor, D_PRE: tensor, POST: tensor, PARTIAL_D_BIAS: tensor,
    PRE_DESC: tensor, D_PRE_DESC: tensor, POST_DESC: tensor,
    row: tensor, column: tensor, tokens: tensor, HIDDEN: constexpr, ACTIVATION: constexpr,
) -> None:  # fmt: skip
    height = _height_at(column, tokens, HIDDEN)
    pre = _load(PRE, PRE_DESC, row, column, height, HIDDEN, d_post.shape[0], d_post.shape[1])
    # Adding zero ties `pre` to the product's register layout. Without it, the activation is computed in two layouts.
    post, slope = activate(pre.to(tl.float32) + 0.0 * d_post, ACTIVATION, POST.dtype.element_ty)
    d_pre = d_post * slope
    _store(POST, POST_DESC, row, column, height, HIDDEN, post)
    _store(D_PRE, D_PRE_DESC, row, column, height, HIDDEN, d_pre)
    if D_PRE_DESC is not None:
        # A product with ones, where shuffles would take six instructions a value. Each column holds an eighth.
        eighths = tl.full((d_post.shape[0], 8), 0.125, tl.float32).to(pre.dtype)
        d_pre = tl.trans(tl.dot(tl.trans(d_pre.to(pre.dtype)), eighths))
    store_column_sums(PARTIAL_D_BIAS, row // d_post.shape[0], column + tl.arange(0, d_post.shape[1]), HIDDEN, d_pre)


@triton.jit(do_not_specialize=["tokens"])
def mlp_backward_kernel(
    D_OUT: tensor, WEIGHT: tensor, PRE: tensor, D_PRE: tensor, POST: tensor, PARTIAL_D_BIAS: tensor,
    D_OUT_DESC: tensor, WEIGHT_DESC: tensor, PRE_DESC: tensor, D_PRE_DESC: tensor, POST_DESC: tensor, tokens: tensor,
    WIDTH: constexpr, HIDDEN: constexpr, ACTIVATION: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, PARTS: constexpr, PERSISTENT: constexpr,
    PREFETCH: constexpr,
) -> None:  # fmt: skip
    """D_PRE = (D_OUT @ WEIGHT) * slope(PRE), with its column sums for each tile, and POST = activation(PRE)."""
    ACROSS: constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    first_tile = tl.program_id(0)
    end = tl.cdiv(tokens, BLOCK_M) * ACROSS if PERSISTENT else first_tile + 1
    for tile in tl.range(first_tile, end, tl.num_programs(0) if PERSISTENT else 1, flatten=PERSISTENT):
        row = tile // ACROSS * BLOCK_M
        column = tile % ACROSS * BLOCK_N
        if PREFETCH:  # or the epilogue would wait for memory
            prefetch_tile(PRE, row, column, tokens, HIDDEN, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for at in range(0, WIDTH, BLOCK_K):
            d_out = _load(D_OUT, D_OUT_DESC, row, at, tokens, WIDTH, BLOCK_M, BLOCK_K)
            weight = _load(WEIGHT, WEIGHT_DESC, at, column, WIDTH, HIDDEN, BLOCK_K, BLOCK_N)
            acc = tl.dot(d_out, weight, acc)
        for part in tl.static_range(PARTS):
            _backward_epilogue(
                _part(acc, part, PARTS), PRE, D_PRE, POST, PARTIAL_D_BIAS, PRE_DESC, D_PRE_DESC, POST_DESC,
                row, column + part * (BLOCK_N // PARTS), tokens, HIDDEN, ACTIVATION,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def activation_forward_kernel(
    PRE: tensor, POST: tensor, tokens: tensor,
    WIDTH: constexpr, ACTIVATION: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    _row_tile, rows, _first_column, columns = locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    pre = load_tile(PRE, rows, rows < tokens, columns, WIDTH).to(tl.float32)
    post, _slope = activate(pre, ACTIVATION, POST.dtype.element_ty)
    store_tile(POST, rows, rows < tokens, columns, WIDTH, post)


@triton.jit(do_not_specialize=["tokens"])
def activation_backward_kernel(
    D_POST: tensor, PRE: tensor, D_PRE: tensor, POST: tensor, PARTIAL_D_BIAS: tensor, tokens: tensor,
    WIDTH: constexpr, ACTIVATION: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """D_PRE may be D_POST."""
    row_tile, rows, first_column, columns = locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    d_post = load_tile(D_POST, rows, rows < tokens, columns, WIDTH).to(tl.float32)
    _backward_epilogue(
        d_post, PRE, D_PRE, POST, PARTIAL_D_BIAS, None, None, None,
        row_tile * BLOCK_M, first_column, tokens, WIDTH, ACTIVATION,
    )  # fmt: skip
