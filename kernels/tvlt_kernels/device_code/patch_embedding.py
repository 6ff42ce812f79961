"""A GEMM whose left operand is gathered from the frames as it is read, with the positions in its epilogue."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..backend.op import Candidates, Variant, config_table
from .addressing import add_to_tile, load_tile, locate_tile, store_tile
from .launch import count_tiles, divide_up, read_configs
from .patches import VARYING, launch_on_patches, load_patches, locate_patches
from .registration import RegisteredOp


@triton.jit(do_not_specialize=VARYING)
def patch_embedding_forward_kernel(
    SOURCE: tensor, INDEX: tensor, HEIGHTS: tensor, count: tensor, frames: tensor, height: tensor,
    WEIGHT: tensor, POSITIONS: tensor, OUT: tensor,
    SHAPE: constexpr, VALUES: constexpr, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    _row_tile, rows, _first_column, columns = locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    present = rows < count
    offsets, lines, positions = locate_patches(INDEX, HEIGHTS, rows, present, frames, height, SHAPE)
    product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for at in range(0, VALUES, BLOCK_K):
        values = at + tl.arange(0, BLOCK_K)
        weight = load_tile(WEIGHT, columns, columns < WIDTH, values, VALUES)
        patches = load_patches(SOURCE, offsets, lines, values, height, SHAPE)
        product = tl.dot(patches.to(weight.dtype), tl.trans(weight), product)
    product += load_tile(POSITIONS, positions, present, columns, WIDTH).to(tl.float32)
    store_tile(OUT, rows, present, columns, WIDTH, product)


@triton.jit(do_not_specialize=VARYING)
def patch_embedding_backward_kernel(
    SOURCE: tensor, INDEX: tensor, HEIGHTS: tensor, count: tensor, frames: tensor, height: tensor,
    D_OUT: tensor, D_POSITIONS: tensor, D_PRODUCT: tensor, PATCHES: tensor,
    SHAPE: constexpr, VALUES: constexpr, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Sums the positions' gradients and lays out both operands of the weight's, which is left to cuBLAS."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    present = rows < count
    offsets, lines, positions = locate_patches(INDEX, HEIGHTS, rows, present, frames, height, SHAPE)
    for at in range(0, VALUES, BLOCK_N):
        values = at + tl.arange(0, BLOCK_N)
        patches = load_patches(SOURCE, offsets, lines, values, height, SHAPE)
        store_tile(PATCHES, rows, present, values, VALUES, patches)
    for at in range(0, WIDTH, BLOCK_N):
        columns = at + tl.arange(0, BLOCK_N)
        d_out = load_tile(D_OUT, rows, present, columns, WIDTH).to(tl.float32)
        store_tile(D_PRODUCT, rows, present, columns, WIDTH, d_out)
        add_to_tile(D_POSITIONS, positions, present, columns, WIDTH, d_out)


def candidates(_variant: Variant, architecture: int) -> Candidates:
    if architecture == 90:
        # One stage, or the next patches can overwrite the registers of a product in flight (triton-lang/triton#9433).
        forward = [(64, 128, 64, 4, 1), (128, 128, 32, 8, 1), (64, 256, 64, 8, 1), (64, 128, 32, 4, 1)]
    else:
        forward = [(128, 128, 32, 8, 3), (64, 128, 32, 4, 3), (64, 256, 32, 8, 3)]
    return {
        "forward": config_table("BLOCK_M BLOCK_N BLOCK_K num_warps num_stages", *forward),
        "backward": config_table("BLOCK_M BLOCK_N num_warps num_stages", (16, 128, 4, 1), (8, 128, 4, 1)),
    }


@RegisteredOp
def patch_embedding(
    source: Tensor, index: Tensor, heights: Tensor | None, weight: Tensor, positions: Tensor, configs: str
) -> Tensor:
    count = index.shape[0]
    width = weight.shape[0]
    out = positions.new_empty((count, width))
    config = read_configs(configs)["forward"]
    launch_on_patches(
        patch_embedding_forward_kernel, count_tiles(count, width, config), source, index, heights,
        list(weight.shape[2:]), weight, positions, out, WIDTH=width, **config,
    )  # fmt: skip
    return out


@RegisteredOp
def patch_embedding_backward(
    d_out: Tensor, source: Tensor, index: Tensor, heights: Tensor | None, weight: Tensor, positions: Tensor,
    configs: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, width = d_out.shape
    d_positions = d_out.new_zeros(positions.shape, dtype=torch.float32)
    d_product = weight.new_empty((count, width))
    patches = weight.new_empty((count, weight[0].numel()))
    config = read_configs(configs)["backward"]
    launch_on_patches(
        patch_embedding_backward_kernel, divide_up(count, config["BLOCK_M"]), source, index, heights,
        list(weight.shape[2:]), d_out, d_positions, d_product, patches, WIDTH=width, **config,
    )  # fmt: skip
    return (d_product.T @ patches).view(weight.shape), d_positions


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.configs = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    return None, None, None, *patch_embedding_backward(d_out, *ctx.saved_tensors, ctx.configs), None


patch_embedding.register_autograd(_backward, setup_context=_save)
