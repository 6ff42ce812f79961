"""Recall over a whole set, for any model that can score a query against a clip's frames."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..ranks import Ranks

DEPTHS = (1, 5, 10)
QUERIES_AT_ONCE = 256  # against all the candidates' vectors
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


class Shortlist(NamedTuple):
    """Vectors whose cosines choose each query's best candidates. Only those get the ranker's own score."""

    vectors: Callable[[Batch], tuple[Tensor, Tensor]]  # of each clip as a query, and as a candidate
    length: int


def recall(
    ranker: Ranker, batches: Iterable[Batch], ranks: Ranks, at_once: int, shortlist: Shortlist | None = None
) -> dict[str, float]:
    """Every rank gets all the queries and scores its own candidates, keeping only each query's best few."""
    queries = []
    origins = []
    candidates: dict[tuple[str, float], Any] = {}
    vectors: list[np.ndarray] = []  # arrays, as a tensor would travel with its whole storage
    for batch in batches:
        queries += ranker.queries(batch)
        origins += [clip.origin for clip in batch.clips]
        candidates |= zip((clip.origin for clip in batch.clips), ranker.candidates(batch), strict=True)
        if shortlist:
            vectors += list(torch.stack(shortlist.vectors(batch), 1).numpy())
    # Rows that show the same picture are one candidate, which the last rank to have it scores.
    gathered = ranks.gather([(origin, tuple(query.shape)) for origin, query in zip(origins, queries, strict=True)])
    owners = {origin: rank for rank, part in enumerate(gathered) for origin, _ in part}
    numbers = {origin: number for number, origin in enumerate(owners)}
    rows = [(numbers[origin], shape) for part in gathered for origin, shape in part]
    asked = [(number, shape) for number, shape in rows if shape[0]]
    if not asked:
        return dict.fromkeys((f"r{depth}" for depth in DEPTHS), 0.0)
    no_tokens = torch.empty(0, asked[0][1][1], device=ranks.device)
    all_tokens, _first = ranks.all_gather(torch.cat([no_tokens, *queries]))
    queries = list(all_tokens.split([shape[0] for _, shape in asked]))
    wanted = torch.tensor([number for number, _ in asked])
    own = {numbers[origin]: candidate for origin, candidate in candidates.items() if owners[origin] == ranks.rank}
    if shortlist is None:
        above = _rivals_above(ranker, own, queries, wanted, ranks, at_once, None)
    else:
        pairs = torch.from_numpy(np.stack([pair for part in ranks.gather(vectors) for pair in part]))
        shown = pairs[list({number: row for row, (number, _) in enumerate(rows)}.values()), 1]
        said = pairs[[row for row, (_, shape) in enumerate(rows) if shape[0]], 0]
        above, listed = _by_cosine(said, shown, wanted, shortlist.length)
        reranked = _rivals_above(ranker, own, queries, wanted, ranks, at_once, listed)
        above = reranked.where((listed == wanted[:, None]).any(1), above)
    return {f"r{depth}": int((above < depth).sum()) / len(rows) for depth in DEPTHS}  # a row with no query is a miss


def _by_cosine(queries: Tensor, candidates: Tensor, wanted: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Count the candidates above each query's own, and list its best."""
    above = []
    listed = []
    for some, own in zip(queries.split(QUERIES_AT_ONCE), wanted.split(QUERIES_AT_ONCE), strict=True):
        with torch.autocast("cpu", enabled=False):
            cosines = some @ candidates.T
        above.append(_is_above(cosines, cosines.gather(1, own[:, None])).sum(1) - 1)
        lowered = cosines - TIE * F.one_hot(own, len(candidates))  # so that no tie lets the right one in
        listed.append(lowered.topk(min(length, len(candidates))).indices)
    return torch.cat(above), torch.cat(listed)


def _rivals_above(
    ranker: Ranker,
    own: dict[int, Any],
    queries: list[Tensor],
    wanted: Tensor,
    ranks: Ranks,
    at_once: int,
    listed: Tensor | None,
) -> Tensor:
    """Count, up to the largest depth, the candidates that the ranker puts above each query's own, of those `listed`."""
    wanted = wanted.to(ranks.device)
    right = torch.zeros(len(queries), device=ranks.device)
    rivals = torch.full((max(DEPTHS), len(queries)), -torch.inf, device=ranks.device)
    for number, candidate in own.items():
        places = torch.arange(len(queries)) if listed is None else (listed == number).any(1).nonzero()[:, 0]
        if len(places):
            scores = torch.full_like(right, -torch.inf)
            scores[places] = ranker.relevance(candidate, [queries[place] for place in places.tolist()], at_once)
            is_right = wanted == number
            right = scores.where(is_right & (scores != -torch.inf), right)
            rivals = torch.cat([rivals, scores.where(~is_right, -torch.inf)[None]]).topk(max(DEPTHS), 0).values
    right = ranks.sum_(right)
    rivals, _first = ranks.all_gather(rivals)
    return _is_above(rivals, right).sum(0).cpu()


def _is_above(rivals: Tensor, right: Tensor) -> Tensor:
    return ~(rivals < right - TIE * right.abs().clamp(min=1))  # NaN counts against the query
