"""Folds a LayerNorm's weight and bias into the linear layer after it, and takes the folded gradients apart again.

(x * norm_weight + norm_bias) @ weight.T + bias = x @ (weight * norm_weight).T + (weight @ norm_bias + bias).
Nothing is divided by the norm's weight, which in trained models goes down to 1e-6.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .addressing import load_row, load_tile, locate_tile, store_column_sums, store_tile
from .launch import contiguous, count_tiles, divide_up, launch
from .registration import RegisteredOp

# These run once an optimiser step, on the weights alone, so one configuration serves every card.
FOLD = {"BLOCK_M": 8, "BLOCK_N": 256, "num_warps": 4}
UNFOLD = {"BLOCK_M": 32, "BLOCK_N": 128, "num_warps": 4}


@triton.jit
def fold_norm_kernel(
    WEIGHT: tensor, BIAS: tensor, NORM_WEIGHT: tensor, NORM_BIAS: tensor, FOLDED_WEIGHT: tensor, FOLDED_BIAS: tensor,
    outputs: tensor, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    present = rows < outputs
    shifts = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for at in range(0, WIDTH, BLOCK_N):
        columns = at + tl.arange(0, BLOCK_N)
        weight = load_tile(WEIGHT, rows, present, columns, WIDTH).to(tl.float32)
        store_tile(FOLDED_WEIGHT, rows, present, columns, WIDTH, weight * load_row(NORM_WEIGHT, 0, columns, WIDTH))
        shifts += weight * load_row(NORM_BIAS, 0, columns, WIDTH)
    bias = tl.sum(shifts, 1)
    if BIAS is not None:
        bias += tl.load(BIAS + rows, present).to(tl.float32)
    tl.store(FOLDED_BIAS + rows, bias, present)


@triton.jit
def unfold_norm_kernel(
    D_FOLDED_WEIGHT: tensor, D_FOLDED_BIAS: tensor, WEIGHT: tensor, NORM_WEIGHT: tensor, NORM_BIAS: tensor,
    D_WEIGHT: tensor, D_BIAS: tensor, PARTIAL_D_NORM_WEIGHT: tensor, PARTIAL_D_NORM_BIAS: tensor, outputs: tensor,
    WIDTH: constexpr, ACCUMULATE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    row_tile, rows, first_column, columns = locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    present = rows < outputs
    d_folded = load_tile(D_FOLDED_WEIGHT, rows, present, columns, WIDTH).to(tl.float32)
    d_bias = tl.load(D_FOLDED_BIAS + rows, present, 0.0)
    d_weight = d_folded * load_row(NORM_WEIGHT, 0, columns, WIDTH)
    d_weight += d_bias[:, None] * load_row(NORM_BIAS, 0, columns, WIDTH)
    if ACCUMULATE:
        d_weight += load_tile(D_WEIGHT, rows, present, columns, WIDTH)
    store_tile(D_WEIGHT, rows, present, columns, WIDTH, d_weight)
    if D_BIAS is not None:
        # An atomic, since several threads hold each of these values and only one of them may add it.
        tl.atomic_add(D_BIAS + rows, d_bias, present & (first_column == 0), sem="relaxed")
    weight = load_tile(WEIGHT, rows, present, columns, WIDTH).to(tl.float32)
    store_column_sums(PARTIAL_D_NORM_WEIGHT, row_tile, columns, WIDTH, d_folded * weight)
    store_column_sums(PARTIAL_D_NORM_BIAS, row_tile, columns, WIDTH, d_bias[:, None] * weight)


@RegisteredOp
def fold_norm(
    weight: Tensor, bias: Tensor | None, norm_weight: Tensor, norm_bias: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    outputs, width = weight.shape
    folded_weight = weight.new_empty(weight.shape, dtype=dtype)
    folded_bias = weight.new_empty(outputs, dtype=torch.float32)
    launch(
        fold_norm_kernel, divide_up(outputs, FOLD["BLOCK_M"]),
        weight.contiguous(), contiguous(bias), norm_weight.contiguous(), norm_bias.contiguous(),
        folded_weight, folded_bias, outputs, WIDTH=width, **FOLD,
    )  # fmt: skip
    return folded_weight, folded_bias


def launch_unfold(
    d_folded_weight: Tensor, d_folded_bias: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor,
    d_weight: Tensor, d_bias: Tensor | None, accumulate: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Writes or adds to `d_weight`, and adds to any `d_bias`. Returns rows that add up to the norm's two gradients."""
    outputs, width = weight.shape
    partial_d_norm_weight = d_folded_bias.new_empty((divide_up(outputs, UNFOLD["BLOCK_M"]), width))
    partial_d_norm_bias = torch.empty_like(partial_d_norm_weight)
    launch(
        unfold_norm_kernel, count_tiles(outputs, width, UNFOLD),
        d_folded_weight.contiguous(), d_folded_bias.contiguous(),
        weight.contiguous(), norm_weight.contiguous(), norm_bias.contiguous(),
        d_weight, d_bias, partial_d_norm_weight, partial_d_norm_bias, outputs,
        WIDTH=width, ACCUMULATE=accumulate, **UNFOLD,
    )  # fmt: skip
    return partial_d_norm_weight, partial_d_norm_bias


@RegisteredOp
def fold_norm_backward(
    d_folded_weight: Tensor, d_folded_bias: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_weight = weight.new_empty(weight.shape)
    partial_d_norm_weight, partial_d_norm_bias = launch_unfold(
        d_folded_weight, d_folded_bias, weight, norm_weight, norm_bias, d_weight, None, accumulate=False
    )
    return d_weight, partial_d_norm_weight.sum(0), partial_d_norm_bias.sum(0)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    weight, _bias, norm_weight, norm_bias, _dtype = inputs
    ctx.save_for_backward(weight, norm_weight, norm_bias)


def _backward(ctx: Any, d_folded_weight: Tensor, d_folded_bias: Tensor) -> tuple:
    d_weight, d_norm_weight, d_norm_bias = fold_norm_backward(d_folded_weight, d_folded_bias, *ctx.saved_tensors)
    return d_weight, d_folded_bias if ctx.needs_input_grad[1] else None, d_norm_weight, d_norm_bias, None


fold_norm.register_autograd(_backward, setup_context=_save)
