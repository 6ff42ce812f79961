"""Gradient caching (Gao et al., 2021): a contrastive step's update, with one micro-batch's activations at a time.

A first pass keeps only the features. The whole step's loss then gives their gradients, and a second pass over the
same clips, with the same dropout, carries those back to the weights. A lone micro-batch keeps its graph instead.
"""

import collections
import dataclasses

import torch
from torch import Tensor

from ..batch import Batch, ClipInfo
from ..tasks import Task
from ..tasks.task import ContrastiveObjective, Features
from .process import seed_generators

Encoded = tuple[Features, dict[str, Tensor]]  # what an objective's `encode` returns


@dataclasses.dataclass(frozen=True)
class Cached:
    """What is kept of one micro-batch."""

    clips: list[ClipInfo]
    seed: int = 0
    features: list[Features] = dataclasses.field(
        default_factory=list
    )  # for each objective; leaves, which get a `.grad`
    graphs: list[Encoded] = dataclasses.field(default_factory=list)  # for each objective, if they are kept

    def is_of(self, batch: Batch) -> bool:
        """Check the second read. A file may fail in only one of the two, and another row then replaces it."""
        return self.clips == _identities(batch)


class GradientCache:
    def __init__(self, task: Task, device: torch.device, keep_graph: bool = False) -> None:
        self._task = task
        self._device = device
        self._keep_graph = keep_graph
        self.objectives = [objective for objective in task.objectives if isinstance(objective, ContrastiveObjective)]
        self.counts = task.count_terms([])  # this rank's
        self.micro_batches: collections.deque[Cached] = collections.deque()
        self.kept_batches: list[Batch] = []  # those whose graphs are kept, which need no second read

    def add(self, batch: Batch) -> None:
        """Run the first pass over a micro-batch."""
        self.counts += self._task.count_terms([batch])
        if self._keep_graph:
            graphs = [objective.encode(batch) for objective in self.objectives]
            cached = Cached(_identities(batch), features=[_leaves(features) for features, _ in graphs], graphs=graphs)
            self.kept_batches.append(batch)
        else:
            cached = Cached(_identities(batch), seed=int(torch.randint(2**62, ())))
            for number, objective in enumerate(self.objectives):
                seed_generators(cached.seed + number, self._device)
                with torch.no_grad():
                    cached.features.append(_leaves(objective.features(batch)))
        self.micro_batches.append(cached)

    def joined(self, number: int) -> Features:
        """Return all this rank's features for the objective of that number."""
        parts = [cached.features[number] for cached in self.micro_batches]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def replay(
        self, cached: Cached, number: int, batch: Batch
    ) -> tuple[dict[str, Tensor], list[tuple[Tensor, Tensor]]]:
        """Run the second pass. Returns the sums of the other terms, and each feature with its cached gradient."""
        if cached.graphs:
            features, sums = cached.graphs[number]
        else:
            seed_generators(cached.seed + number, self._device)
            features, sums = self.objectives[number].encode(batch)
        grads = {name: leaf.grad for name, leaf in cached.features[number].items() if leaf.grad is not None}
        return sums, [(features[name], grad) for name, grad in grads.items() if features[name].requires_grad]


def _leaves(features: Features) -> Features:
    """Copy the features, as a view would keep all of a stack's output alive."""
    return {name: rows.detach().clone().requires_grad_(rows.is_floating_point()) for name, rows in features.items()}


def _identities(batch: Batch) -> list[ClipInfo]:
    """Leave out the cells, as a NaN among them would differ from itself, and the partners, which are others' clips."""
    return [dataclasses.replace(clip, cells={}, partner=None, partner_seed=0) for clip in batch.clips]
