"""How the embedding and the loss name patches: the checks, the reference gather, and example inputs.

A source is [clips, frames, channels, height, width]: video, or Mel as one frame of one channel. Patches are
numbered row by row through each frame, frame by frame, then clip by clip. uint8 is scaled to [-1, 1].
Lines from `heights[clip]` on, and those that a last row of patches has beyond `height`, read as -1.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend.op import Draw, Variant
from ..device_code.launch import divide_up
from ..tensors import FLOATS, INTEGERS, check_tensor, check_values, to_device

# Channels, source width, patch height, patch width, and the bytes in one value of the source.
VIDEO_PATCHES = (3, 224, 16, 16, 1)
AUDIO_PATCHES = (1, 128, 16, 16, 4)


def check_source(source: Tensor) -> None:
    check_tensor("source", source, ("clips", "frames", "channels", "height", "width"), (torch.uint8, *FLOATS))


def patches_per_clip(source: Tensor, patch_size: Sequence[int]) -> int:
    _clips, frames, _channels, height, width = source.shape
    if len(patch_size) != 2 or min(patch_size) < 1 or width % patch_size[1]:
        raise ValueError(f"patches of size {list(patch_size)} do not tile a source of width {width}")
    return frames * divide_up(height, patch_size[0]) * (width // patch_size[1])


def checked_patches(
    source: Tensor, index: Tensor, heights: Tensor | None, patch_size: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """`index` and `heights`, checked where they are (best on the host) and then moved to the source."""
    check_tensor("index", index, ("patches",), INTEGERS)
    total = source.shape[0] * patches_per_clip(source, patch_size)
    check_values((index >= 0) & (index < total), "index names a patch outside the source")
    if heights is not None:
        check_tensor("heights", heights, source.shape[:1], INTEGERS)
        check_values((heights >= 0) & (heights <= source.shape[3]), "heights must lie within the source's height")
        heights = to_device(heights.long(), source.device)
    return to_device(index.long(), source.device), heights


def patch_variant(source: Tensor, patch_size: Sequence[int]) -> Variant:
    return source.shape[2], source.shape[4], *patch_size, source.dtype.itemsize


def gather_patches(
    source: Tensor, index: Tensor, heights: Tensor | None, patch_size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """[patches, channels * patch height * patch width]."""
    (_clips, frames, _channels, height, width) = source.shape
    (patch_height, patch_width) = patch_size
    down = divide_up(height, patch_height)
    across = width // patch_width
    # Testing a dynamic height would tie an export to the outcome.
    is_padded = torch.compiler.is_exporting() or height % patch_height
    if is_padded:
        source = F.pad(source, (0, 0, 0, down * patch_height - height))
    grid = source.flatten(0, 1).unflatten(2, (down, patch_height)).unflatten(4, (across, patch_width))
    frame = index // (down * across)
    row = index // across - frame * down  # not %, which ONNX export cannot take with a dynamic size
    patches = grid[frame, :, row, :, index % across].to(torch.promote_types(dtype, torch.float32))
    if source.dtype == torch.uint8:
        patches = patches.div_(127.5).sub_(1)  # in the copy that the gather made
    if heights is not None or is_padded:
        lines = row[:, None] * patch_height + torch.arange(patch_height, device=source.device)
        absent = lines >= (height if heights is None else heights[frame // frames, None])
        patches = patches.masked_fill(absent[:, None, :, None], -1)
    return patches.flatten(1).to(dtype)


def count_in_step(variant: Variant) -> int:
    """The patches of 32 clips: of their Mel if the variant has one channel, else of their frames."""
    return 32 * (512 if variant[0] == 1 else 1568)


def example_patches(draw: Draw, variant: Variant, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """A source and half of its patches. One channel stands for Mel, whose clips have their own heights."""
    channels, width, patch_height, patch_width, value_bytes = variant[:5]
    frames, height = (1, 1000) if channels == 1 else (2, divide_up(width, patch_height) * patch_height)
    per_clip = frames * divide_up(height, patch_height) * (width // patch_width)
    shape = divide_up(2 * count, per_clip), frames, channels, height, width
    float_type = {2: draw.dtype if draw.dtype.itemsize == 2 else torch.float16, 8: torch.float64}
    dtype = float_type.get(value_bytes, torch.float32)
    source = draw.pixels(*shape) if value_bytes == 1 else draw.normal(*shape, scale=0.5, dtype=dtype)
    heights = example_heights(draw, source) if channels == 1 else None
    return source, draw.permutation(shape[0] * per_clip)[:count].sort().values, heights


def example_heights(draw: Draw, source: Tensor) -> Tensor:
    clips, _frames, _channels, height, _width = source.shape
    return height - draw.permutation(clips) * 37 % height
