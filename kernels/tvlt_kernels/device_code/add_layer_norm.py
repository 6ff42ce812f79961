"""Residual add, bias, LayerNorm and cast in one pass over the tokens, and their backward in another.

Without a weight, the rows are only standardised. The backward then reads that half-precision result, which the next
GEMM keeps anyway, and the float32 stream need not be kept at all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..backend.op import Candidates, Variant, config_table
from ..main_grad import bias_gradient, main_grad_of
from .addressing import load_row, load_tile, store_column_sums, store_tile
from .launch import contiguous, divide_up, launch, power_of_two_above, read_configs
from .registration import RegisteredOp


def candidates(variant: Variant, _architecture: int) -> Candidates:
    columns = power_of_two_above(variant[0])
    warps = min(max(columns // 256, 1), 16)  # eight values a thread in each row
    rows = max(256 // columns, 1)
    forward = [(2 * rows, warps, 1), (rows, warps, 1), (rows, max(warps // 2, 1), 1)]
    backward = [(2 * rows, 16, warps, 1), (rows, 32, warps, 1), (rows, 64, warps, 3)]
    return {
        "forward": config_table("BLOCK_M num_warps num_stages", *forward),
        "backward": config_table("BLOCK_M STEPS num_warps num_stages", *backward),
    }


@triton.jit
def _standardise(stream: tensor, columns: tensor, eps: tensor, WIDTH: constexpr) -> tuple:
    centred = tl.where((columns < WIDTH)[None, :], stream - tl.sum(stream, 1)[:, None] / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)
    return centred * rstd[:, None], rstd


@triton.jit
def _dropped(
    branch: tensor, KEEP: tensor, SCALE: tensor, rows: tensor, present: tensor, columns: tensor, WIDTH: constexpr
) -> tensor:
    """Dropout and stochastic depth, which are their own backward too."""
    if KEEP is not None:
        branch *= load_tile(KEEP, rows, present, columns, WIDTH).to(tl.float32)
    if SCALE is not None:
        branch *= tl.load(SCALE + rows, present, 0.0)[:, None]
    return branch


@triton.jit(do_not_specialize=["tokens"])
def add_layer_norm_forward_kernel(
    RESIDUAL: tensor, BRANCH: tensor, BRANCH_BIAS: tensor, KEEP: tensor, SCALE: tensor, WEIGHT: tensor, BIAS: tensor,
    STREAM: tensor, NORMED: tensor, RSTD: tensor, tokens: tensor, eps: tensor,
    WIDTH: constexpr, BLOCK_N: constexpr, BLOCK_M: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    present = rows < tokens
    stream = load_tile(RESIDUAL, rows, present, columns, WIDTH).to(tl.float32)
    if BRANCH is not None:
        branch = load_tile(BRANCH, rows, present, columns, WIDTH).to(tl.float32)
        if BRANCH_BIAS is not None:
            branch += load_row(BRANCH_BIAS, 0, columns, WIDTH)
        stream += _dropped(branch, KEEP, SCALE, rows, present, columns, WIDTH)
        stream = stream.to(STREAM.dtype.element_ty).to(tl.float32)  # what the backward will read
        store_tile(STREAM, rows, present, columns, WIDTH, stream)
    normed, rstd = _standardise(stream, columns, eps, WIDTH)
    if WEIGHT is not None:
        normed = normed * load_row(WEIGHT, 0, columns, WIDTH) + load_row(BIAS, 0, columns, WIDTH)
    else:
        tl.store(RSTD + rows, rstd, present)
    store_tile(NORMED, rows, present, columns, WIDTH, normed)


@triton.jit(do_not_specialize=["tokens", "stream_tokens"])
def add_layer_norm_backward_kernel(
    D_NORMED: tensor, D_STREAM: tensor, SAVED: tensor, RSTD: tensor, WEIGHT: tensor, KEEP: tensor, SCALE: tensor,
    D_RESIDUAL: tensor, D_BRANCH: tensor, PARTIAL_SUMS: tensor, tokens: tensor, stream_tokens: tensor, eps: tensor,
    WIDTH: constexpr, BLOCK_N: constexpr, BLOCK_M: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """SAVED is the stream if there is a WEIGHT, and else the standardised rows.

    `stream_tokens` is 0 where the stream has no gradient. A caller learns that only in the backward, after its trial,
    so one binary serves both cases.
    """
    program = tl.program_id(0)
    columns = tl.arange(0, BLOCK_N)
    if WEIGHT is not None:
        weight = load_row(WEIGHT, 0, columns, WIDTH)
    d_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    d_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    d_branch_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        rows = (program * STEPS + step) * BLOCK_M + tl.arange(0, BLOCK_M)
        present = rows < tokens
        standard = load_tile(SAVED, rows, present, columns, WIDTH).to(tl.float32)
        d_standard = load_tile(D_NORMED, rows, present, columns, WIDTH).to(tl.float32)
        # Loaded before the reductions, which then hide its latency.
        d_residual = load_tile(D_STREAM, rows, rows < stream_tokens, columns, WIDTH).to(tl.float32)
        if WEIGHT is not None:
            standard, rstd = _standardise(standard, columns, eps, WIDTH)
            d_weight += d_standard * standard
            d_bias += d_standard
            d_standard *= weight
        else:
            rstd = tl.load(RSTD + rows, present, 0.0)
        mean = tl.sum(d_standard, 1)[:, None]
        along = tl.sum(d_standard * standard, 1)[:, None]
        d_residual += rstd[:, None] * (d_standard - (mean + along * standard) / WIDTH)
        store_tile(D_RESIDUAL, rows, present, columns, WIDTH, d_residual)
        d_branch = _dropped(d_residual, KEEP, SCALE, rows, present, columns, WIDTH)
        if D_BRANCH is not None:
            store_tile(D_BRANCH, rows, present, columns, WIDTH, d_branch)
        d_branch_bias += d_branch
    store_column_sums(PARTIAL_SUMS, program, columns, WIDTH, d_branch_bias)
    if WEIGHT is not None:
        store_column_sums(PARTIAL_SUMS, tl.num_programs(0) + program, columns, WIDTH, d_weight)
        store_column_sums(PARTIAL_SUMS, 2 * tl.num_programs(0) + program, columns, WIDTH, d_bias)


def _as_bytes(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else contiguous(keep).view(torch.uint8)


@RegisteredOp
def add_layer_norm(
    residual: Tensor, branch: Tensor | None, branch_bias: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, dtype: torch.dtype, keep: Tensor | None, scale: Tensor | None, configs: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The new stream (empty without a branch), its norm in `dtype`, and each row's 1 / std (empty with a weight)."""
    tokens, width = residual.shape
    stream = residual.new_empty(0 if branch is None else residual.shape)
    normed = residual.new_empty(residual.shape, dtype=dtype)
    rstd = residual.new_empty(tokens if weight is None else 0, dtype=torch.float32)
    config = read_configs(configs)["forward"]
    launch(
        add_layer_norm_forward_kernel, divide_up(tokens, config["BLOCK_M"]),
        contiguous(residual), contiguous(branch), contiguous(branch_bias), _as_bytes(keep), contiguous(scale),
        contiguous(weight), contiguous(bias), stream, normed, rstd, tokens, float(eps),
        WIDTH=width, BLOCK_N=power_of_two_above(width), **config,
    )  # fmt: skip
    return stream, normed, rstd


@RegisteredOp
def add_layer_norm_backward(
    d_normed: Tensor, d_stream: Tensor | None, saved: Tensor, rstd: Tensor, weight: Tensor | None,
    keep: Tensor | None, scale: Tensor | None,
    eps: float, residual_dtype: torch.dtype, branch_dtype: torch.dtype | None, configs: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the residual and the branch, and partial sums of the branch bias's, weight's and bias's."""
    tokens, width = saved.shape
    d_residual = saved.new_empty(saved.shape, dtype=residual_dtype)
    d_branch = saved.new_empty(0 if branch_dtype is None else saved.shape, dtype=branch_dtype)
    config = read_configs(configs)["backward"]
    programs = divide_up(tokens, config["BLOCK_M"] * config["STEPS"])
    partial_sums = rstd.new_empty((1 if weight is None else 3, programs, width))
    launch(
        add_layer_norm_backward_kernel, programs,
        contiguous(d_normed), d_residual if d_stream is None else contiguous(d_stream), contiguous(saved), rstd,
        contiguous(weight), _as_bytes(keep), contiguous(scale),
        d_residual, None if branch_dtype is None else d_branch, partial_sums,
        tokens, 0 if d_stream is None else tokens, float(eps), WIDTH=width, BLOCK_N=power_of_two_above(width), **config,
    )  # fmt: skip
    return d_residual, d_branch, partial_sums


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    residual, branch, branch_bias, weight, _bias, eps, _dtype, keep, scale, configs = inputs
    stream, normed, rstd = output
    whole_stream = residual if branch is None else stream
    ctx.save_for_backward(normed if weight is None else whole_stream, rstd, weight, keep, scale)
    ctx.settings = eps, residual.dtype, None if branch is None else branch.dtype, configs
    ctx.has_branch = branch is not None
    ctx.has_stream = stream.shape == residual.shape
    ctx.branch_bias_main_grad = main_grad_of(branch_bias)
    ctx.set_materialize_grads(False)  # a stack's last stream has no gradient; do not make and read zeros
    if ctx.has_stream:
        ctx.mark_non_differentiable(rstd)
    else:
        ctx.mark_non_differentiable(stream, rstd)


def _backward(ctx: Any, d_stream: Tensor | None, d_normed: Tensor | None, _d_rstd: None) -> tuple:
    saved, rstd, weight, keep, scale = ctx.saved_tensors
    d_residual, d_branch, partial_sums = add_layer_norm_backward(
        torch.zeros_like(saved) if d_normed is None else d_normed, d_stream if ctx.has_stream else None,
        saved, rstd, weight, keep, scale, *ctx.settings,
    )  # fmt: skip
    d_branch_bias = bias_gradient(partial_sums[0], ctx.branch_bias_main_grad) if ctx.needs_input_grad[2] else None
    d_weight, d_bias = (None, None) if weight is None else partial_sums[1:].sum(1)
    return d_residual, d_branch if ctx.has_branch else None, d_branch_bias, d_weight, d_bias, *[None] * 5


add_layer_norm.register_autograd(_backward, setup_context=_save)


class PassingStreamThrough(torch.autograd.Function):
    """`add_layer_norm` without a branch, where the stream is the residual itself, which an op may not return.

    The stream's gradient then comes through the backward kernel, which adds it on the way; autograd would take a pass.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        _empty, normed, rstd = add_layer_norm(*inputs)
        output = inputs[0], normed, rstd
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)
