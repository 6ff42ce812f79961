"""MERLOT's attention-guided masking. It runs on the device, where the attention is, from noise drawn on the host."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

FAVOUR = 4  # the weight of the most attended words, beside 1 for the others
EXTENSIONS = (0.625, 0.25, 0.125)  # the chances that a span reaches 0, 1 or 2 words to each side


def count_masked(maskable: Tensor, share: float) -> Tensor:
    words = maskable.sum(1)
    return (share * words).round().long().clamp(min=1).minimum(words)


def choose_masked(attention: Tensor, maskable: Tensor, share: float, rngs: Sequence[np.random.Generator]) -> Tensor:
    """The flat places to mask in [groups, slots], group by group. `maskable` is on the host."""
    groups, slots = maskable.shape
    counts = count_masked(maskable, share)
    noise = np.stack(
        [[rng.gumbel(size=slots), *rng.choice(3, (2, slots), p=EXTENSIONS), rng.random(slots)] for rng in rngs]
    )
    gumbel, left, right, tie_break = ops.to_device(torch.from_numpy(noise).float(), attention.device).unbind(1)
    allowed = ops.to_device(maskable, attention.device)
    quota = ops.to_device(counts[:, None], attention.device)

    def places_by(keys: Tensor) -> Tensor:
        return keys.masked_fill(~allowed, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(1)

    is_favoured = places_by(attention) < quota
    turns = places_by(gumbel + is_favoured * np.log(FAVOUR))  # Gumbel's trick draws without replacement
    turns = turns.where(turns < quota, -1)
    spans = [
        F.pad(turns.where((right if step > 0 else left) >= abs(step), -1), (step, -step), value=-1)
        for step in range(-2, 3)
    ]
    latest = torch.stack(spans).amax(0)  # where spans overlap, the one drawn later counts
    order = (latest - 0.5 * is_favoured + 0.25 * tie_break).masked_fill((latest < 0) | ~allowed, torch.inf).argsort(1)
    taken = ops.to_device((torch.arange(slots) < counts[:, None]).flatten().nonzero()[:, 0], attention.device)
    return (order + slots * torch.arange(groups, device=order.device)[:, None]).flatten().index_select(0, taken)
