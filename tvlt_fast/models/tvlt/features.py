"""Reads packed states by the grids that their patches came from: as token features, or pooled."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from .plan import Modality, Plan


class Features(NamedTuple):
    """A modality that was left out is None. Tokens past a clip's end are zeros."""

    cls: Tensor  # [clips, width]
    video: Tensor | None  # [clips, frames, 14, 14, width] for frames of 224 x 224
    audio: Tensor | None  # [clips, time steps, frequency patches, width]
    layers: "dict[int, Features]"  # for each layer that was asked for, that block's output, which is not normalised


def unpack_features(states: Sequence[Tensor], plan: Plan) -> Features:
    """Put the final states, and then those of each layer that was asked for, on their grids."""
    grids = plan.grids
    assert grids is not None
    assert plan.levels is not None

    def unpack(level: int, layers: dict[int, Features]) -> Features:
        on_grids = {name: _on_grid(states[level], grid) for name, grid in grids.items()}
        cls = _on_grid(states[level], plan.places[: plan.cls_tokens])
        return Features(cls, on_grids.get("video"), on_grids.get("language"), layers)

    return unpack(0, {layer: unpack(level, {}) for layer, level in plan.levels.items()})


def mean_pool(states: Tensor, grids: dict[Modality, Tensor]) -> Tensor:
    """Return the mean of each modality's own mean, so that hundreds of video tokens do not drown a few of sound."""
    dtype = torch.promote_types(states.dtype, torch.float32)
    counts = torch.stack([(grid >= 0).sum(1) for grid in grids.values()])
    divisors = (counts * (counts > 0).sum(0)).clamp(min=1)
    sums = torch.stack([_on_grid(states, grid).sum(1, dtype=dtype) for grid in grids.values()])
    return (sums / ops.to_device(divisors, sums.device)[..., None]).sum(0).to(states.dtype)


def _on_grid(tokens: Tensor, grid: Tensor) -> Tensor:
    after_zeros = F.pad(tokens, (0, 0, 1, 0))
    rows = ops.to_device(grid.flatten() + 1, tokens.device)
    return after_zeros.index_select(0, rows).unflatten(0, grid.shape)
