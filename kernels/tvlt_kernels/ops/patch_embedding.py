"""Tokens from the chosen patches only; the others are never read."""

import torch
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Variant, define
from ..device_code import patch_embedding as kernels
from ..onednn import fastest_linear
from ..tensors import check_tensor, compute_dtype
from . import patches


def patch_embedding(
    source: Tensor, index: Tensor, weight: Tensor, positions: Tensor, heights: Tensor | None = None
) -> Tensor:
    """Project the patches of `source` that `index` names and add their positions -> [patches, width].

    `weight` is a convolution's, [width, channels, patch height, patch width]. `positions` has a row for each
    patch of a clip, bias included, and gives the result its dtype. ops/patches.py defines the numbering.
    """
    patches.check_source(source)
    weight_shape = "width", source.shape[2], "patch height", "patch width"
    check_tensor("weight", weight, weight_shape, device=source.device)
    width = weight.shape[0]
    patch_size = weight.shape[2:]
    dtype = compute_dtype(weight)
    positions_shape = patches.patches_per_clip(source, patch_size), width
    check_tensor("positions", positions, positions_shape, device=source.device)
    arguments = (source, *patches.checked_patches(source, index, heights, patch_size), weight.to(dtype), positions)
    # The kernel has no gradient for the pixels, and adds up the positions' in no fixed order.
    if torch.is_grad_enabled() and (source.requires_grad or torch.are_deterministic_algorithms_enabled()):
        return reference(*arguments)
    return run(OP, (*patches.patch_variant(source, patch_size), width), source.device, dtype, *arguments)


def reference(source: Tensor, index: Tensor, heights: Tensor | None, weight: Tensor, positions: Tensor) -> Tensor:
    chosen = patches.gather_patches(source, index, heights, weight.shape[2:], weight.dtype)
    slots = positions.shape[0]
    at = positions.index_select(0, index - index // slots * slots)  # not %, as in gather_patches
    return (at + fastest_linear(chosen, weight.flatten(1))).to(positions.dtype)


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    channels, _source_width, *patch_size, _value_bytes, width = variant
    source, index, heights = patches.example_patches(draw, variant, tokens)
    positions = draw.leaf(patches.patches_per_clip(source, patch_size), width, dtype=torch.float32)
    return source, index, heights, draw.leaf(width, channels, *patch_size, scale=0.05), positions


def _with_heights(draw: Draw, arguments: tuple) -> tuple:
    source, index, _heights, weight, positions = arguments
    return source, index, patches.example_heights(draw, source), weight, positions


OP = define(
    Op(
        "patch_embedding",
        reference,
        (Backend("triton", "kernel", kernels.patch_embedding, requirements.TRITON_DOT, kernels.candidates),),
        _example,
        base_variants=((*patches.VIDEO_PATCHES, 768), (*patches.AUDIO_PATCHES, 768)),
        other_variants=((1, 128, 8, 32, 4, 768),),  # the audio patches of `classify`
        timed_tokens=patches.count_in_step,
        completed=_with_heights,
    )
)
