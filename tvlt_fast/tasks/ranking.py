"""Recall over a whole set, for any model that can score a query against a clip's frames."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..batch import Batch
from ..ranks import Ranks

DEPTHS = (1, 5, 10)
TIE = 1e-5  # scores this close are equal but for rounding, and an equal score ranks above the right answer


class Ranker(Protocol):
    def queries(self, batch: Batch) -> list[Tensor]:
        """Each clip's sound or text as [tokens, width], with no tokens if it has none."""

    def candidates(self, batch: Batch) -> list[Any]:
        """What must be kept of each clip's frames."""

    def relevance(self, candidate: Any, queries: list[Tensor], at_once: int) -> Tensor:
        """float32 [queries]."""

    def search(self, query: Tensor, batch: Batch) -> Tensor:
        """float32 [clips]: one of `queries` against each clip's frames, in one pass."""


def recall(ranker: Ranker, batches: Iterable[Batch], ranks: Ranks, at_once: int) -> dict[str, float]:
    """Every rank gets all the queries and scores its own candidates, keeping only each query's best few."""
    queries = []
    origins = []
    candidates: dict[tuple[str, float], Any] = {}
    for batch in batches:
        queries += ranker.queries(batch)
        origins += [clip.origin for clip in batch.clips]
        candidates |= zip((clip.origin for clip in batch.clips), ranker.candidates(batch), strict=True)
    # Rows that show the same picture are one candidate, which the last rank to have it scores.
    gathered = ranks.gather([(origin, tuple(query.shape)) for origin, query in zip(origins, queries, strict=True)])
    owners = {origin: rank for rank, part in enumerate(gathered) for origin, _ in part}
    numbers = {origin: number for number, origin in enumerate(owners)}
    asked = [(numbers[origin], shape) for part in gathered for origin, shape in part if shape[0]]
    total = sum(map(len, gathered))
    if not asked:
        return dict.fromkeys((f"r{depth}" for depth in DEPTHS), 0.0)
    no_tokens = torch.empty(0, asked[0][1][1], device=ranks.device)
    all_tokens, _first = ranks.all_gather(torch.cat([no_tokens, *queries]))
    queries = list(all_tokens.split([shape[0] for _, shape in asked]))
    wanted = torch.tensor([number for number, _ in asked], device=ranks.device)

    right = torch.zeros(len(queries), device=ranks.device)
    rivals = torch.full((max(DEPTHS), len(queries)), -torch.inf, device=ranks.device)
    for origin, candidate in candidates.items():
        if owners[origin] == ranks.rank:
            scores = ranker.relevance(candidate, queries, at_once)
            is_right = wanted == numbers[origin]
            right = scores.where(is_right, right)
            rivals = torch.cat([rivals, scores.where(~is_right, -torch.inf)[None]]).topk(max(DEPTHS), 0).values
    right = ranks.sum_(right)
    rivals, _first = ranks.all_gather(rivals)
    above = (~(rivals < right - TIE * right.abs().clamp(min=1))).sum(0)  # NaN counts against the query
    return {f"r{depth}": int((above < depth).sum()) / total for depth in DEPTHS}  # a row with no query is a miss
