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

# These run once an optimiser step, on the weights alone, so one configuration serves every GPU.
FOLD = {"BLOCK_M": 8, "BLOCK_N": 256, "num_warps": 4}
UNFOLD = {"BLOCK_M": 32, "BLOCK_N": 128, "num_warps": 4}


@triton.jit(do_not_specialize=["outputs"])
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
    tl.store(FOLDED_BIAS + rows, bias.to(FOLDED_BIAS.dtype.element_ty), present)


@triton.jit(do_not_specialize=["outputs"])
def unfold_norm_kernel(
    D_FOLDED_WEIGHT: tensor, D_FOLDED_BIAS: tensor, WEIGHT: tensor, NORM_WEIGHT: tensor, NORM_BIAS: tensor,
    D_WEIGHT: tensor, D_BIAS: tensor, D_NORM_WEIGHT: tensor, D_NORM_BIAS: tensor, outputs: tensor,
    WIDTH: constexpr, ACCUMULATE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Adds to the four gradients if ACCUMULATE. Else it writes the weight's, and partial sums of the norm's two."""
    row_tile, rows, first_column, columns = locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    present = rows < outputs
    weight = load_tile(WEIGHT, rows, present, columns, WIDTH).to(tl.float32)
    d_folded = load_tile(D_FOLDED_WEIGHT, rows, present, columns, WIDTH).to(tl.float32)
    d_bias = tl.load(D_FOLDED_BIAS + rows, present, 0.0).to(tl.float32)
    d_weight = d_folded * load_row(NORM_WEIGHT, 0, columns, WIDTH)
    d_weight += d_bias[:, None] * load_row(NORM_BIAS, 0, columns, WIDTH)
    if ACCUMULATE:
        d_weight += load_tile(D_WEIGHT, rows, present, columns, WIDTH)
        tl.atomic_add(D_NORM_WEIGHT + columns, tl.sum(d_folded * weight, 0), columns < WIDTH, sem="relaxed")
        tl.atomic_add(D_NORM_BIAS + columns, tl.sum(d_bias[:, None] * weight, 0), columns < WIDTH, sem="relaxed")
        if D_BIAS is not None:
            tl.atomic_add(D_BIAS + rows, d_bias, present & (first_column == 0), sem="relaxed")
    else:
        store_column_sums(D_NORM_WEIGHT, row_tile, columns, WIDTH, d_folded * weight)
        store_column_sums(D_NORM_BIAS, row_tile, columns, WIDTH, d_bias[:, None] * weight)
    store_tile(D_WEIGHT, rows, present, columns, WIDTH, d_weight)


@RegisteredOp
def fold_norm(
    weight: Tensor, bias: Tensor | None, norm_weight: Tensor, norm_bias: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    outputs, width = weight.shape
    folded_weight = weight.new_empty(weight.shape, dtype=dtype)
    folded_bias = weight.new_empty(outputs, dtype=dtype)
    launch(
        fold_norm_kernel, divide_up(outputs, FOLD["BLOCK_M"]),
        contiguous(weight), contiguous(bias), contiguous(norm_weight), contiguous(norm_bias),
        folded_weight, folded_bias, outputs, WIDTH=width, **FOLD,
    )  # fmt: skip
    return folded_weight, folded_bias


def launch_unfold(
    d_folded_weight: Tensor, d_folded_bias: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor,
    gradients: list[Tensor | None], accumulate: bool,
) -> None:  # fmt: skip
    """`gradients` are those of the weight, the bias, and the norm's weight and bias."""
    outputs, width = weight.shape
    launch(
        unfold_norm_kernel, count_tiles(outputs, width, UNFOLD),
        contiguous(d_folded_weight), contiguous(d_folded_bias),
        contiguous(weight), contiguous(norm_weight), contiguous(norm_bias), *gradients, outputs,
        WIDTH=width, ACCUMULATE=accumulate, **UNFOLD,
    )  # fmt: skip


@RegisteredOp
def fold_norm_backward(
    d_folded_weight: Tensor, d_folded_bias: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight's gradient, and the norm's two."""
    outputs, width = weight.shape
    d_weight = weight.new_empty(weight.shape)
    partial_sums = weight.new_empty((2, divide_up(outputs, UNFOLD["BLOCK_M"]), width), dtype=torch.float32)
    gradients = [d_weight, None, partial_sums[0], partial_sums[1]]
    launch_unfold(d_folded_weight, d_folded_bias, weight, norm_weight, norm_bias, gradients, accumulate=False)
    return d_weight, partial_sums.sum(1)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    weight, _bias, norm_weight, norm_bias, _dtype = inputs
    ctx.save_for_backward(weight, norm_weight, norm_bias)


def _backward(ctx: Any, d_folded_weight: Tensor, d_folded_bias: Tensor) -> tuple:
    d_weight, (d_norm_weight, d_norm_bias) = fold_norm_backward(d_folded_weight, d_folded_bias, *ctx.saved_tensors)
    return d_weight, d_folded_bias if ctx.needs_input_grad[1] else None, d_norm_weight, d_norm_bias, None


fold_norm.register_autograd(_backward, setup_context=_save)
