"""Masked loads and stores of row-major tiles, with offsets that do not overflow past 2^31 elements."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # where there is no inline assembly


@triton.jit
def _address(base: tensor, rows: tensor, present: tensor, columns: tensor, WIDTH: constexpr) -> tuple:
    mask = present[:, None]
    if constexpr(WIDTH) % columns.shape[0] != 0:
        mask = mask & (columns < WIDTH)[None, :]
    return base + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask


@triton.jit
def load_tile(base: tensor, rows: tensor, present: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    """Zeros stand in for rows that are not `present` and for columns past WIDTH."""
    pointers, mask = _address(base, rows, present, columns, WIDTH)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_tile(base: tensor, rows: tensor, present: tensor, columns: tensor, WIDTH: constexpr, values: tensor) -> None:
    pointers, mask = _address(base, rows, present, columns, WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), mask)


@triton.jit
def add_to_tile(base: tensor, rows: tensor, present: tensor, columns: tensor, WIDTH: constexpr, values: tensor) -> None:
    pointers, mask = _address(base, rows, present, columns, WIDTH)
    tl.atomic_add(pointers, values, mask, "relaxed")


@triton.jit
def prefetch_tile(
    base: tensor, row: tensor, column: tensor, height: tensor, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    """Start bringing a half-precision tile into L2, a line of 64 values at a time."""
    if not INTERPRETED:
        rows = tl.minimum(row + tl.arange(0, ROWS), height - 1)
        columns = tl.minimum(column + 64 * tl.arange(0, COLUMNS // 64), WIDTH - 1)
        lines = base + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def load_row(base: tensor, row: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    """One row as float32, shaped to broadcast over a tile."""
    return tl.load(base + tl.cast(row, tl.int64) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def store_column_sums(base: tensor, row: tensor, columns: tensor, WIDTH: constexpr, values: tensor) -> None:
    tl.store(base + tl.cast(row, tl.int64) * WIDTH + columns, tl.sum(values, 0), columns < WIDTH)


@triton.jit
def locate_tile(WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr) -> tuple:
    """This program's row tile, rows, first column and columns. Neighbours share their rows, in L2."""
    ACROSS: constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row_tile = tl.program_id(0) // ACROSS
    first_column = tl.program_id(0) % ACROSS * BLOCK_N
    return row_tile, row_tile * BLOCK_M + tl.arange(0, BLOCK_M), first_column, first_column + tl.arange(0, BLOCK_N)
