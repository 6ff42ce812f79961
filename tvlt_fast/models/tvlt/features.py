"""Token features: from packed states back to the grids that their patches came from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops


class Features(NamedTuple):
    """A modality that was left out is None. Tokens past a clip's end are zeros."""

    cls: Tensor  # [clips, width]
    video: Tensor | None  # [clips, frames, 14, 14, width]
    audio: Tensor | None  # [clips, time steps, frequency patches, width]
    layers: "dict[int, Features]"  # for each layer that was asked for, that block's output, which is not normalised


class FeaturePlan(NamedTuple):
    """Each grid holds the row of the packed states that goes in each of its cells, or -1."""

    clips: int
    video_grid: Tensor | None
    audio_grid: Tensor | None
    levels: dict[int, int]  # from a layer as it was asked for to its place among the states


def unpack_features(states: Sequence[Tensor], plan: FeaturePlan) -> Features:
    """From the final states and then the layers', each [tokens, width] with all the [CLS] tokens first."""

    def unpack(level: int, layers: dict[int, Features]) -> Features:
        tokens = states[level]
        video = _on_grid(tokens, plan.video_grid)
        return Features(tokens[: plan.clips], video, _on_grid(tokens, plan.audio_grid), layers)

    return unpack(0, {layer: unpack(level, {}) for layer, level in plan.levels.items()})


def _on_grid(tokens: Tensor, grid: Tensor | None) -> Tensor | None:
    if grid is None:
        return None
    after_zeros = F.pad(tokens, (0, 0, 1, 0))
    rows = ops.to_device(grid.flatten() + 1, tokens.device)
    return after_zeros.index_select(0, rows).unflatten(0, grid.shape)
