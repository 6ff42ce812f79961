"""Gradient caching (Gao et al., 2021): a contrastive step's update, with one micro-batch's activations at a time.

A first pass keeps only the features. The whole step's loss then gives their gradients, and a second pass over the
same clips, with the same dropout, carries those back to the weights.
"""

import collections
import dataclasses

import torch
from torch import Tensor

from ..batch import Batch, ClipInfo
from ..tasks import Task
from ..tasks.task import ContrastiveObjective, Features
from .process import seed_generators


@dataclasses.dataclass(frozen=True)
class Cached:
    """What is kept of one micro-batch."""

    clips: list[ClipInfo]
    seed: int
    features: list[Features]  # for each objective; leaves, which the step's loss gives a `.grad`

    def is_of(self, batch: Batch) -> bool:
        """A file may fail in only one of its two reads, and another row then stands in for it."""
        return self.clips == _identities(batch)


class GradientCache:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._task = task
        self._device = device
        self.objectives = [objective for objective in task.objectives if isinstance(objective, ContrastiveObjective)]
        self.counts = task.count_terms([])  # this rank's
        self.micro_batches: collections.deque[Cached] = collections.deque()

    def add(self, batch: Batch) -> None:
        """The first pass over a micro-batch."""
        self.counts += self._task.count_terms([batch])
        seed = int(torch.randint(2**62, ()))
        features = []
        for number, objective in enumerate(self.objectives):
            seed_generators(seed + number, self._device)
            with torch.no_grad():
                features.append({name: _leaf(rows) for name, rows in objective.features(batch).items()})
        self.micro_batches.append(Cached(_identities(batch), seed, features))

    def joined(self, number: int) -> Features:
        """All that this rank has for the objective of that number."""
        parts = [cached.features[number] for cached in self.micro_batches]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def replay(
        self, cached: Cached, number: int, batch: Batch
    ) -> tuple[dict[str, Tensor], list[tuple[Tensor, Tensor]]]:
        """The second pass: the sums of the terms that contrast nothing, and each feature with its cached gradient."""
        seed_generators(cached.seed + number, self._device)
        features, sums = self.objectives[number].encode(batch)
        grads = {name: leaf.grad for name, leaf in cached.features[number].items() if leaf.grad is not None}
        return sums, [(features[name], grad) for name, grad in grads.items() if features[name].requires_grad]


def _leaf(rows: Tensor) -> Tensor:
    """A copy, as a view would keep all of a stack's output alive."""
    return rows.clone().requires_grad_(rows.is_floating_point())


def _identities(batch: Batch) -> list[ClipInfo]:
    """Without the cells, as a NaN among them would differ from itself, or the partners, which are others' clips."""
    return [dataclasses.replace(clip, cells={}, partner=None, partner_seed=0) for clip in batch.clips]
