"""Masked loads and stores of row-major tiles, with offsets that do not overflow past 2^31 elements."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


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
def load_row(base: tensor, row: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    """One row as float32, shaped to broadcast over a tile."""
    return tl.load(base + tl.cast(row, tl.int64) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def store_column_sums(base: tensor, row: tensor, columns: tensor, WIDTH: constexpr, values: tensor) -> None:
    tl.store(base + tl.cast(row, tl.int64) * WIDTH + columns, tl.sum(values, 0), columns < WIDTH)


@triton.jit
def locate_tile(WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tuple:
    """This program's row tile, rows, first column and columns. Neighbours share their rows, in L2."""
    ACROSS: constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_tile, first_column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    return row_tile, row_tile * ROWS + tl.arange(0, ROWS), first_column, first_column + tl.arange(0, COLUMNS)
