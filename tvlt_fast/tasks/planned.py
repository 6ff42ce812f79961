"""Objectives whose passes are TVLT plans, so that they can also run through a wrapper such as DDP."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..batch import Batch
from ..models.tvlt import Plan, Tvlt
from ..ranks import Ranks
from .task import Objective, Pass


class PlannedPass(NamedTuple):
    plan: Plan
    losses: Callable[[Any], dict[str, Tensor]]  # from what the model returns for the plan


class PlannedObjective(Objective):
    model: Tvlt

    def pieces(self, batch: Batch) -> int:
        """How many passes a batch takes."""
        return 1

    def plan(self, batch: Batch, piece: int) -> PlannedPass:
        raise NotImplementedError

    def passes(self, batch: Batch, ranks: Ranks) -> list[Pass]:
        """Each is planned only when its turn comes, while the device works on the one before."""
        return [functools.partial(self._run, batch, piece) for piece in range(self.pieces(batch))]

    def _run(self, batch: Batch, piece: int) -> dict[str, Tensor]:
        plan, losses = self.plan(batch, piece)
        return losses(self.model(plan=plan))
