"""Squared error against patches gathered from the frames as they are read; no target is ever stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..backend.op import Candidates, Variant, config_table
from .addressing import load_tile, locate_tile, store_tile
from .launch import count_tiles, read_configs
from .patches import VARYING, launch_on_patches, load_patches, locate_patches
from .registration import RegisteredOp


@triton.jit(do_not_specialize=VARYING)
def masked_mse_kernel(
    SOURCE: tensor, INDEX: tensor, HEIGHTS: tensor, count: tensor, frames: tensor, height: tensor,
    PREDICTION: tensor, D_LOSS: tensor, OUT: tensor,
    SHAPE: constexpr, VALUES: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Writes this tile's share of the loss or, given D_LOSS, its gradient."""
    _row_tile, rows, _first_value, values = locate_tile(VALUES, BLOCK_M, BLOCK_N)
    present = rows < count
    offsets, lines, _positions = locate_patches(INDEX, HEIGHTS, rows, present, frames, height, SHAPE)
    prediction = load_tile(PREDICTION, rows, present, values, VALUES).to(tl.float32)
    error = prediction - load_patches(SOURCE, offsets, lines, values, height, SHAPE)
    if D_LOSS is None:
        squares = tl.where(present[:, None] & (values < VALUES)[None, :], error * error, 0.0)
        tl.store(OUT + tl.program_id(0), tl.sum(squares) / VALUES)
    else:
        store_tile(OUT, rows, present, values, VALUES, error * (tl.load(D_LOSS) * (2.0 / VALUES)))


def candidates(_variant: Variant, _architecture: int) -> Candidates:
    configs = config_table("BLOCK_M BLOCK_N num_warps num_stages", (16, 256, 4, 1), (8, 256, 4, 1), (32, 256, 8, 1))
    return {"forward": configs, "backward": configs}


@RegisteredOp
def masked_mse(
    prediction: Tensor, source: Tensor, index: Tensor, heights: Tensor | None, patch_size: list[int], configs: str
) -> Tensor:  # fmt: skip
    config = read_configs(configs)["forward"]
    programs = count_tiles(prediction.shape[0], prediction.shape[1], config)
    shares = prediction.new_empty(programs, dtype=torch.float32)
    launch_on_patches(
        masked_mse_kernel, programs, source, index, heights, patch_size, prediction, None, shares, **config
    )
    return shares.sum()


@RegisteredOp
def masked_mse_backward(
    d_loss: Tensor, prediction: Tensor, source: Tensor, index: Tensor, heights: Tensor | None,
    patch_size: list[int], configs: str,
) -> Tensor:  # fmt: skip
    config = read_configs(configs)["backward"]
    programs = count_tiles(prediction.shape[0], prediction.shape[1], config)
    gradient = prediction.new_empty(prediction.shape)
    launch_on_patches(
        masked_mse_kernel, programs, source, index, heights, patch_size, prediction, d_loss, gradient, **config
    )
    return gradient


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, d_loss: Tensor) -> tuple:
    return masked_mse_backward(d_loss, *ctx.saved_tensors, *ctx.settings), *[None] * 5


masked_mse.register_autograd(_backward, setup_context=_save)
