"""Residual add, bias, LayerNorm and cast in one pass over the tokens, and their backward in another."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .addressing import load_row, load_tile, store_column_sums, store_tile
from .launch import contiguous, divide_up, launch, power_of_two_above, read_tiles, registered


@triton.jit
def _standardise(stream: tensor, columns: tensor, WIDTH: constexpr, EPS: constexpr) -> tuple:
    """Both passes hold whole rows, so the backward recomputes these instead of loading statistics."""
    centred = tl.where((columns < WIDTH)[None, :], stream - tl.sum(stream, 1)[:, None] / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + EPS)[:, None]
    return centred * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["tokens"])
def add_layer_norm_forward_kernel(
    RESIDUAL: tensor, BRANCH: tensor, BRANCH_BIAS: tensor, WEIGHT: tensor, BIAS: tensor,
    STREAM: tensor, NORMED: tensor, tokens: tensor,
    WIDTH: constexpr, COLUMNS: constexpr, EPS: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    present = rows < tokens
    stream = load_tile(RESIDUAL, rows, present, columns, WIDTH).to(tl.float32)
    if BRANCH is not None:
        stream += load_tile(BRANCH, rows, present, columns, WIDTH).to(tl.float32)
        if BRANCH_BIAS is not None:
            stream += load_row(BRANCH_BIAS, 0, columns, WIDTH)
        stream = stream.to(STREAM.dtype.element_ty).to(tl.float32)  # what the backward will read
        store_tile(STREAM, rows, present, columns, WIDTH, stream)
    standard, _ = _standardise(stream, columns, WIDTH, EPS)
    normed = standard * load_row(WEIGHT, 0, columns, WIDTH) + load_row(BIAS, 0, columns, WIDTH)
    store_tile(NORMED, rows, present, columns, WIDTH, normed)


@triton.jit(do_not_specialize=["tokens"])
def add_layer_norm_backward_kernel(
    D_NORMED: tensor, D_STREAM: tensor, STREAM: tensor, WEIGHT: tensor,
    D_RESIDUAL: tensor, D_BRANCH: tensor, PARTIAL_SUMS: tensor, tokens: tensor,
    WIDTH: constexpr, COLUMNS: constexpr, EPS: constexpr, ROWS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    weight = load_row(WEIGHT, 0, columns, WIDTH)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_branch_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        rows = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)
        present = rows < tokens
        stream = load_tile(STREAM, rows, present, columns, WIDTH).to(tl.float32)
        d_normed = load_tile(D_NORMED, rows, present, columns, WIDTH).to(tl.float32)
        d_residual = tl.zeros((ROWS, COLUMNS), tl.float32)
        if D_STREAM is not None:  # loaded before the reductions, which then hide its latency
            d_residual = load_tile(D_STREAM, rows, present, columns, WIDTH).to(tl.float32)
        standard, inverse_deviation = _standardise(stream, columns, WIDTH, EPS)
        d_standard = d_normed * weight
        mean, along = tl.sum(d_standard, 1)[:, None], tl.sum(d_standard * standard, 1)[:, None]
        d_residual += inverse_deviation * (d_standard - (mean + along * standard) / WIDTH)
        store_tile(D_RESIDUAL, rows, present, columns, WIDTH, d_residual)
        if D_BRANCH is not None:
            store_tile(D_BRANCH, rows, present, columns, WIDTH, d_residual)
        d_weight += d_normed * standard
        d_bias += d_normed
        d_branch_bias += d_residual
    store_column_sums(PARTIAL_SUMS, 3 * program, columns, WIDTH, d_weight)
    store_column_sums(PARTIAL_SUMS, 3 * program + 1, columns, WIDTH, d_bias)
    store_column_sums(PARTIAL_SUMS, 3 * program + 2, columns, WIDTH, d_branch_bias)


@registered
def add_layer_norm(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, weight: Tensor, bias: Tensor,
    eps: float, dtype: torch.dtype, tiles: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The new stream (empty without a branch, where it would be a copy) and its norm in `dtype`."""
    tokens, width = residual.shape
    stream = residual.new_empty(0 if branch is None else residual.shape)
    normed = residual.new_empty(residual.shape, dtype=dtype)
    tile = read_tiles(tiles)["forward"]
    launch(
        add_layer_norm_forward_kernel, divide_up(tokens, tile["ROWS"]),
        residual.contiguous(), *map(contiguous, (branch, branch_bias, weight, bias)), stream, normed, tokens,
        WIDTH=width, COLUMNS=power_of_two_above(width), EPS=eps, **tile,
    )  # fmt: skip
    return stream, normed


@registered
def add_layer_norm_backward(
    d_normed: Tensor, d_stream: Tensor | None, stream: Tensor, weight: Tensor,
    eps: float, branch_dtype: torch.dtype | None, tiles: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the residual, of the branch, and of the weight, bias and branch bias as three rows."""
    tokens, width = stream.shape
    d_residual = stream.new_empty(stream.shape)
    d_branch = stream.new_empty(0 if branch_dtype is None else stream.shape, dtype=branch_dtype)
    tile = read_tiles(tiles)["backward"]
    programs = divide_up(tokens, tile["ROWS"] * tile["STEPS"])
    partial_sums = stream.new_empty((programs, 3, width), dtype=torch.float32)
    launch(
        add_layer_norm_backward_kernel, programs,
        d_normed.contiguous(), *map(contiguous, (d_stream, stream, weight)),
        d_residual, None if branch_dtype is None else d_branch, partial_sums, tokens,
        WIDTH=width, COLUMNS=power_of_two_above(width), EPS=eps, **tile,
    )  # fmt: skip
    return d_residual, d_branch, partial_sums.sum(0)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    residual, branch, branch_bias, weight, _bias, ctx.eps, _dtype, ctx.tiles = inputs
    ctx.branch_dtype, ctx.has_branch_bias = None if branch is None else branch.dtype, branch_bias is not None
    ctx.save_for_backward(residual if branch is None else output[0], weight)
    ctx.set_materialize_grads(False)  # a stack's last stream has no gradient; do not make and read zeros
    if branch is None:
        ctx.mark_non_differentiable(output[0])


def _backward(ctx: Any, d_stream: Tensor | None, d_normed: Tensor | None) -> tuple:
    stream, weight = ctx.saved_tensors
    has_branch = ctx.branch_dtype is not None
    d_residual, d_branch, (d_weight, d_bias, d_branch_bias) = add_layer_norm_backward(
        torch.zeros_like(stream) if d_normed is None else d_normed, d_stream if has_branch else None,
        stream, weight, ctx.eps, ctx.branch_dtype, ctx.tiles,
    )  # fmt: skip
    of_branch = d_branch if has_branch else None, d_branch_bias if ctx.has_branch_bias else None
    return d_residual, *of_branch, d_weight, d_bias, None, None, None


add_layer_norm.register_autograd(_backward, setup_context=_save)
