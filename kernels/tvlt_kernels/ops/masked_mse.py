"""The reconstruction loss, on hidden patches only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Variant, define
from ..device_code import masked_mse as kernels
from ..tensors import check_tensor, widened
from . import patches


def masked_mse(
    prediction: Tensor, source: Tensor, index: Tensor, patch_size: Sequence[int], heights: Tensor | None = None
) -> Tensor:
    """Each named patch's mean squared error, summed over the patches, in float32 or wider.

    `prediction` has a row for each entry of `index`, in channel, line, column order. The sum is left for the
    caller to divide, as the right count spans all micro-batches. ops/patches.py defines the numbering.
    """
    patches.check_source(source)
    index, heights = patches.checked_patches(source, index, heights, patch_size)
    values = source.shape[2] * patch_size[0] * patch_size[1]
    check_tensor("prediction", prediction, (index.shape[0], values), device=source.device)
    arguments = prediction, source, index, heights, list(patch_size)
    if torch.is_grad_enabled() and source.requires_grad:  # the kernel has no gradient for the target
        return reference(*arguments)
    return run(OP, patches.patch_variant(source, patch_size), source.device, prediction.dtype, *arguments)


def reference(
    prediction: Tensor, source: Tensor, index: Tensor, heights: Tensor | None, patch_size: list[int]
) -> Tensor:
    prediction = widened(prediction)
    target = patches.gather_patches(source, index, heights, patch_size, prediction.dtype)
    return (prediction - target).square().mean(1).sum()


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    channels, _source_width, patch_height, patch_width, _value_bytes = variant
    prediction = draw.leaf(tokens, channels * patch_height * patch_width)
    return prediction, *patches.example_patches(draw, variant, tokens), [patch_height, patch_width]


def _with_heights(draw: Draw, arguments: tuple) -> tuple:
    prediction, source, index, _heights, patch_size = arguments
    return prediction, source, index, patches.example_heights(draw, source), patch_size


OP = define(
    Op(
        "masked_mse",
        reference,
        (Backend("triton", "kernel", kernels.masked_mse, requirements.TRITON, kernels.candidates),),
        _example,
        base_variants=(patches.VIDEO_PATCHES, patches.AUDIO_PATCHES),
        timed_tokens=lambda variant: 3 * patches.count_in_step(variant) // 4,
        completed=_with_heights,
    )
)
