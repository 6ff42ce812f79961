"""A GEMM whose left operand is gathered from the frames as it is read, with the positions in its epilogue."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .addressing import add_to_tile, load_tile, locate_tile, store_tile
from .launch import count_tiles, divide_up, read_tiles, registered
from .patches import VARYING, launch_on_patches, load_patches, locate_patches


@triton.jit(do_not_specialize=VARYING)
def patch_embedding_forward_kernel(
    SOURCE: tensor, INDEX: tensor, HEIGHTS: tensor, count: tensor, frames: tensor, height: tensor,
    WEIGHT: tensor, POSITIONS: tensor, OUT: tensor,
    SHAPE: constexpr, VALUES: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    _row_tile, rows, _first_column, columns = locate_tile(WIDTH, ROWS, COLUMNS)
    present = rows < count
    offsets, lines, positions = locate_patches(INDEX, HEIGHTS, rows, present, frames, height, SHAPE)
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, VALUES, DEPTH):
        values = at + tl.arange(0, DEPTH)
        weight = load_tile(WEIGHT, columns, columns < WIDTH, values, VALUES)
        patches = load_patches(SOURCE, offsets, lines, values, height, SHAPE)
        product = tl.dot(patches.to(weight.dtype), tl.trans(weight), product)
    product += load_tile(POSITIONS, positions, present, columns, WIDTH).to(tl.float32)
    store_tile(OUT, rows, present, columns, WIDTH, product)


@triton.jit(do_not_specialize=VARYING)
def patch_embedding_backward_kernel(
    SOURCE: tensor, INDEX: tensor, HEIGHTS: tensor, count: tensor, frames: tensor, height: tensor,
    D_OUT: tensor, D_POSITIONS: tensor, D_PRODUCT: tensor, PATCHES: tensor,
    SHAPE: constexpr, VALUES: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Sums the positions' gradients and lays out both operands of the weight's, which is left to cuBLAS."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    offsets, lines, positions = locate_patches(INDEX, HEIGHTS, rows, present, frames, height, SHAPE)
    for at in range(0, VALUES, COLUMNS):
        values = at + tl.arange(0, COLUMNS)
        patches = load_patches(SOURCE, offsets, lines, values, height, SHAPE)
        store_tile(PATCHES, rows, present, values, VALUES, patches)
    for at in range(0, WIDTH, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)
        d_out = load_tile(D_OUT, rows, present, columns, WIDTH).to(tl.float32)
        store_tile(D_PRODUCT, rows, present, columns, WIDTH, d_out)
        add_to_tile(D_POSITIONS, positions, present, columns, WIDTH, d_out)


@registered
def patch_embedding(
    source: Tensor, index: Tensor, heights: Tensor | None, weight: Tensor, positions: Tensor, tiles: str
) -> Tensor:
    count, width = index.shape[0], weight.shape[0]
    out, tile = positions.new_empty((count, width)), read_tiles(tiles)["forward"]
    launch_on_patches(
        patch_embedding_forward_kernel, count_tiles(count, width, tile), source, index, heights,
        list(weight.shape[2:]), weight, positions, out, WIDTH=width, **tile,
    )  # fmt: skip
    return out


@registered
def patch_embedding_backward(
    d_out: Tensor, source: Tensor, index: Tensor, heights: Tensor | None, weight: Tensor, positions: Tensor,
    tiles: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, width = d_out.shape
    d_positions = d_out.new_zeros(positions.shape, dtype=torch.float32)
    d_product, patches = weight.new_empty((count, width)), weight.new_empty((count, weight[0].numel()))
    tile = read_tiles(tiles)["backward"]
    launch_on_patches(
        patch_embedding_backward_kernel, divide_up(count, tile["ROWS"]), source, index, heights,
        list(weight.shape[2:]), d_out, d_positions, d_product, patches, WIDTH=width, **tile,
    )  # fmt: skip
    return (d_product.T @ patches).view(weight.shape), d_positions


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.tiles = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    return None, None, None, *patch_embedding_backward(d_out, *ctx.saved_tensors, ctx.tiles), None


patch_embedding.register_autograd(_backward, setup_context=_save)
