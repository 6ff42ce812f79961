"""Builds the decoder's input. A program owns one position across all clips, so its embedding is read once
and its gradient is summed in registers, without atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..backend.op import Candidates, Config, Variant, config_table
from .addressing import load_row, load_tile, locate_tile, store_column_sums, store_tile
from .launch import contiguous, divide_up, launch, read_configs
from .registration import RegisteredOp

VARYING = ("clips", "slots")


@triton.jit
def _load_plan(SOURCES: tensor, TARGETS: tensor, clip: tensor, clips: tensor, slot: tensor, slots: tensor) -> tuple:
    at = clip.to(tl.int64) * slots + slot
    sources = tl.load(SOURCES + at, clip < clips, -1)
    targets = tl.load(TARGETS + at, clip < clips, -1)
    return sources, targets


@triton.jit(do_not_specialize=VARYING)
def unmask_forward_kernel(
    KEPT: tensor, MASK_TOKENS: tensor, POSITIONS: tensor, SOURCES: tensor, TARGETS: tensor, OUT: tensor,
    clips: tensor, slots: tensor, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    slot, _rows, _first_column, columns = locate_tile(WIDTH, 1, BLOCK_N)
    mask_token = load_row(MASK_TOKENS, slot, columns, WIDTH)
    position = load_row(POSITIONS, slot, columns, WIDTH)
    for at in range(0, clips, BLOCK_M):
        sources, targets = _load_plan(SOURCES, TARGETS, at + tl.arange(0, BLOCK_M), clips, slot, slots)
        kept = load_tile(KEPT, sources, sources >= 0, columns, WIDTH).to(tl.float32)
        tokens = tl.where(sources[:, None] >= 0, kept, mask_token)
        store_tile(OUT, targets, targets >= 0, columns, WIDTH, tokens + position)


@triton.jit(do_not_specialize=VARYING)
def unmask_backward_kernel(
    D_OUT: tensor, SOURCES: tensor, TARGETS: tensor, D_KEPT: tensor, D_MASK_TOKENS: tensor, D_POSITIONS: tensor,
    clips: tensor, slots: tensor, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    slot, _rows, _first_column, columns = locate_tile(WIDTH, 1, BLOCK_N)
    d_mask_token = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    d_position = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for at in range(0, clips, BLOCK_M):
        sources, targets = _load_plan(SOURCES, TARGETS, at + tl.arange(0, BLOCK_M), clips, slot, slots)
        d_out = load_tile(D_OUT, targets, targets >= 0, columns, WIDTH).to(tl.float32)
        store_tile(D_KEPT, sources, sources >= 0, columns, WIDTH, d_out)
        d_mask_token += tl.where(sources[:, None] >= 0, 0.0, d_out)
        d_position += d_out
    store_column_sums(D_MASK_TOKENS, slot, columns, WIDTH, d_mask_token)
    store_column_sums(D_POSITIONS, slot, columns, WIDTH, d_position)


def candidates(_variant: Variant, _architecture: int) -> Candidates:
    configs = config_table("BLOCK_M BLOCK_N num_warps num_stages", (4, 512, 4, 1), (8, 256, 4, 1), (8, 512, 4, 1))
    return {"forward": configs, "backward": configs}


def _launch_over_slots(kernel: Any, tensors: tuple[Tensor, ...], plan: Tensor, config: Config) -> None:
    clips, slots = plan.shape
    width = tensors[0].shape[1]
    programs = slots * divide_up(width, config["BLOCK_N"])
    launch(kernel, programs, *map(contiguous, tensors), clips, slots, WIDTH=width, **config)


@RegisteredOp
def unmask(
    kept: Tensor, mask_tokens: Tensor, positions: Tensor, sources: Tensor, targets: Tensor, tokens: int, configs: str
) -> Tensor:  # fmt: skip
    out = positions.new_empty((tokens, positions.shape[1]))
    tensors = kept, mask_tokens, positions, sources, targets, out
    _launch_over_slots(unmask_forward_kernel, tensors, sources, read_configs(configs)["forward"])
    return out


@RegisteredOp
def unmask_backward(
    d_out: Tensor, sources: Tensor, targets: Tensor, kept_count: int, kept_dtype: torch.dtype, configs: str
) -> tuple[Tensor, Tensor, Tensor]:
    slots = sources.shape[1]
    width = d_out.shape[1]
    d_kept = d_out.new_empty((kept_count, width), dtype=kept_dtype)
    d_mask_tokens, d_positions = (d_out.new_empty((slots, width), dtype=torch.float32) for _ in range(2))
    tensors = d_out, sources, targets, d_kept, d_mask_tokens, d_positions
    _launch_over_slots(unmask_backward_kernel, tensors, sources, read_configs(configs)["backward"])
    return d_kept, d_mask_tokens, d_positions


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    kept, _mask_tokens, _positions, sources, targets, _tokens, configs = inputs
    ctx.save_for_backward(sources, targets)
    ctx.settings = kept.shape[0], kept.dtype, configs


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    return *unmask_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 4


unmask.register_autograd(_backward, setup_context=_save)
