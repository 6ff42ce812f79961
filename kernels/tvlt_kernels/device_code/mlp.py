"""The MLP's two GEMMs that touch the GELU, with it in their epilogues; cuBLAS runs the other four.

Only the GELU's input is kept for the backward, whose epilogue rebuilds the output beside the derivative.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .addressing import load_row, load_tile, locate_tile, store_column_sums, store_tile
from .launch import count_tiles, divide_up, launch, read_tiles, registered


@triton.jit
def _gelu(x: tensor) -> tuple:
    """The erf GELU and its derivative from one exponential (Abramowitz and Stegun 7.1.26, within 1.5e-7)."""
    size = tl.abs(x)
    bell = tl.exp2(-0.7213475204 * x * x)
    divisor = 1.0 + 0.2316418883 * size
    t = tl.rsqrt(divisor * divisor)  # two instructions; a division takes seven
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    return tl.maximum(x, 0.0) - size * tail, tl.where(x < 0, tail, 1.0 - tail) + 0.3989422804 * x * bell


@triton.jit
def _halves(tile: tensor) -> tuple:
    """The left and right columns. Finishing a tile in two parts keeps the epilogue from spilling."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _finish_forward(
    product: tensor, BIAS: tensor, GELU_IN: tensor, GELU_OUT: tensor,
    rows: tensor, present: tensor, first_column: tensor, HIDDEN: constexpr,
) -> None:  # fmt: skip
    columns = first_column + tl.arange(0, product.shape[1])
    # Rounded first, so that the backward rebuilds exactly this output.
    gelu_in = (product + load_row(BIAS, 0, columns, HIDDEN)).to(GELU_OUT.dtype.element_ty)
    if GELU_IN is not None:
        store_tile(GELU_IN, rows, present, columns, HIDDEN, gelu_in)
    gelu_out, _slope = _gelu(gelu_in.to(tl.float32))
    store_tile(GELU_OUT, rows, present, columns, HIDDEN, gelu_out)


@triton.jit(do_not_specialize=["tokens"])
def mlp_forward_kernel(
    X: tensor, WEIGHT: tensor, BIAS: tensor, GELU_IN: tensor, GELU_OUT: tensor, tokens: tensor,
    WIDTH: constexpr, HIDDEN: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    _row_tile, rows, first_column, columns = locate_tile(HIDDEN, ROWS, COLUMNS)
    present = rows < tokens
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        inner = at + tl.arange(0, DEPTH)
        weight = load_tile(WEIGHT, columns, columns < HIDDEN, inner, WIDTH)
        product = tl.dot(load_tile(X, rows, present, inner, WIDTH), tl.trans(weight), product)
    left, right = _halves(product)
    _finish_forward(left, BIAS, GELU_IN, GELU_OUT, rows, present, first_column, HIDDEN)
    _finish_forward(right, BIAS, GELU_IN, GELU_OUT, rows, present, first_column + COLUMNS // 2, HIDDEN)


@triton.jit
def _finish_backward(
    d_gelu_out: tensor, GELU_IN: tensor, D_GELU_IN: tensor, GELU_OUT: tensor, PARTIAL_D_BIAS: tensor,
    row_tile: tensor, rows: tensor, present: tensor, first_column: tensor, HIDDEN: constexpr,
) -> None:  # fmt: skip
    columns = first_column + tl.arange(0, d_gelu_out.shape[1])
    gelu_out, slope = _gelu(load_tile(GELU_IN, rows, present, columns, HIDDEN).to(tl.float32))
    store_tile(GELU_OUT, rows, present, columns, HIDDEN, gelu_out)
    store_tile(D_GELU_IN, rows, present, columns, HIDDEN, d_gelu_out * slope)
    store_column_sums(PARTIAL_D_BIAS, row_tile, columns, HIDDEN, d_gelu_out * slope)


@triton.jit(do_not_specialize=["tokens"])
def mlp_backward_kernel(
    D_OUT: tensor, WEIGHT: tensor, GELU_IN: tensor, D_GELU_IN: tensor, GELU_OUT: tensor,
    PARTIAL_D_BIAS: tensor, tokens: tensor,
    WIDTH: constexpr, HIDDEN: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    row_tile, rows, first_column, columns = locate_tile(HIDDEN, ROWS, COLUMNS)
    present = rows < tokens
    d_gelu_out = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        inner = at + tl.arange(0, DEPTH)
        weight = load_tile(WEIGHT, inner, inner < WIDTH, columns, HIDDEN)
        d_gelu_out = tl.dot(load_tile(D_OUT, rows, present, inner, WIDTH), weight, d_gelu_out)
    left, right = _halves(d_gelu_out)
    _finish_backward(left, GELU_IN, D_GELU_IN, GELU_OUT, PARTIAL_D_BIAS, row_tile, rows, present, first_column, HIDDEN)
    middle = first_column + COLUMNS // 2
    _finish_backward(right, GELU_IN, D_GELU_IN, GELU_OUT, PARTIAL_D_BIAS, row_tile, rows, present, middle, HIDDEN)


@registered
def mlp(
    x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, for_training: bool, tiles: str
) -> tuple[Tensor, Tensor]:
    """The output, and the GELU's input if `for_training`."""
    tokens, (hidden, width) = x.shape[0], up_weight.shape
    gelu_in, gelu_out = x.new_empty((tokens if for_training else 0, hidden)), x.new_empty((tokens, hidden))
    tile = read_tiles(tiles)["forward"]
    launch(
        mlp_forward_kernel, count_tiles(tokens, hidden, tile),
        x.contiguous(), up_weight.contiguous(), up_bias.contiguous(), gelu_in if for_training else None, gelu_out,
        tokens, WIDTH=width, HIDDEN=hidden, **tile,
    )  # fmt: skip
    return gelu_out @ down_weight.T, gelu_in


@registered
def mlp_backward(
    d_out: Tensor, x: Tensor, up_weight: Tensor, down_weight: Tensor, gelu_in: Tensor, tiles: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, hidden), width = gelu_in.shape, down_weight.shape[0]
    d_out, d_gelu_in, gelu_out = d_out.contiguous(), torch.empty_like(gelu_in), torch.empty_like(gelu_in)
    tile = read_tiles(tiles)["backward"]
    partial_d_bias = x.new_empty((divide_up(tokens, tile["ROWS"]), hidden), dtype=torch.float32)
    launch(
        mlp_backward_kernel, count_tiles(tokens, hidden, tile),
        d_out, down_weight.contiguous(), gelu_in, d_gelu_in, gelu_out, partial_d_bias,
        tokens, WIDTH=width, HIDDEN=hidden, **tile,
    )  # fmt: skip
    return d_gelu_in @ up_weight, d_gelu_in.T @ x, partial_d_bias.sum(0), d_out.T @ gelu_out


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, up_weight, _up_bias, down_weight, for_training, ctx.tiles = inputs
    if not for_training:
        raise RuntimeError("mlp: gradients need for_training=True")
    ctx.save_for_backward(x, up_weight, down_weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # zeros for the GELU's input would be the largest tensor in the layer


def _backward(ctx: Any, d_out: Tensor, _d_gelu_in: None) -> tuple:
    return *mlp_backward(d_out, *ctx.saved_tensors, ctx.tiles), None, None


mlp.register_autograd(_backward, setup_context=_save)
