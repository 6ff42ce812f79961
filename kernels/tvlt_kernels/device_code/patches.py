"""The patch gather that the embedding and the loss share: chosen patches, straight from frames or Mel."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .launch import contiguous, launch

# These change with every batch; specialising on them would recompile the kernels.
VARYING = ("count", "frames", "height")


@triton.jit
def locate_patches(
    INDEX: tensor, HEIGHTS: tensor, rows: tensor, present: tensor, frames: tensor, height: tensor, SHAPE: constexpr
) -> tuple:  # fmt: skip
    """Each patch's offset in the source, how many of its lines hold data, and its position in its clip."""
    CHANNELS: constexpr = SHAPE[0]
    WIDTH: constexpr = SHAPE[1]
    PATCH_HEIGHT: constexpr = SHAPE[2]
    PATCH_WIDTH: constexpr = SHAPE[3]
    index = tl.load(INDEX + rows, present, 0).to(tl.int32)
    per_frame = tl.cdiv(height, PATCH_HEIGHT) * (WIDTH // PATCH_WIDTH)
    frame = index // per_frame
    in_frame = index % per_frame
    top = in_frame // (WIDTH // PATCH_WIDTH) * PATCH_HEIGHT
    left = in_frame % (WIDTH // PATCH_WIDTH) * PATCH_WIDTH
    if HEIGHTS is not None:
        lines = tl.load(HEIGHTS + frame // frames).to(tl.int32) - top
    else:
        lines = height - top
    offsets = (frame.to(tl.int64) * CHANNELS * height + top) * WIDTH + left
    return offsets, tl.where(present, lines, 0), index % (frames * per_frame)


@triton.jit
def load_patches(
    SOURCE: tensor, offsets: tensor, lines: tensor, values: tensor, height: tensor, SHAPE: constexpr
) -> tensor:
    """[patches, values] as float32 in [-1, 1], in channel, line, column order. Absent data reads as -1."""
    CHANNELS: constexpr = SHAPE[0]
    WIDTH: constexpr = SHAPE[1]
    PATCH_HEIGHT: constexpr = SHAPE[2]
    PATCH_WIDTH: constexpr = SHAPE[3]
    channel = values // (PATCH_HEIGHT * PATCH_WIDTH)
    line = values // PATCH_WIDTH % PATCH_HEIGHT
    in_patch = (channel * height + line) * WIDTH + values % PATCH_WIDTH
    pointers = SOURCE + offsets[:, None] + in_patch[None, :]
    mask = (line[None, :] < lines[:, None]) & (channel < CHANNELS)[None, :]
    if SOURCE.dtype.element_ty == tl.uint8:
        patches = tl.load(pointers, mask, 0).to(tl.float32) * (2.0 / 255.0) - 1.0
    else:
        patches = tl.load(pointers, mask, -1.0).to(tl.float32)
    return patches


def launch_on_patches(
    kernel: Any, programs: int, source: Tensor, index: Tensor, heights: Tensor | None, patch_size: list[int],
    *others: Tensor | None, **constants: object,
) -> None:  # fmt: skip
    """For kernels whose arguments start with SOURCE, INDEX, HEIGHTS and the VARYING sizes."""
    _clips, frames, channels, height, width = source.shape
    launch(
        kernel, programs, contiguous(source), contiguous(index), contiguous(heights),
        index.shape[0], frames, height, *map(contiguous, others),
        SHAPE=(channels, width, *patch_size), VALUES=channels * patch_size[0] * patch_size[1], **constants,
    )  # fmt: skip
