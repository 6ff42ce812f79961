"""Which row is read at each position of a run. Nothing here depends on batch size, workers or ranks.

A run is one endless sequence of positions: epoch after epoch, each a new order of all rows. Positions 2i and
2i + 1 are partners: each lends the other its frames as a negative, so a negative needs no decode of its own.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np


@dataclasses.dataclass(frozen=True)
class Job:
    """One micro-batch for a worker."""

    positions: range
    rows: dict[int, int]  # by position, for its own clips and for any partner outside them
    upcoming: tuple[tuple[int, int], ...] = ()  # the positions and rows that the same worker reads next, if known


def partner_position(position: int, total: int | None = None) -> int:
    """Give the position whose frames are this one's negative. The last of an odd `total` takes the one before."""
    return max(position - 1, 0) if position ^ 1 == total else position ^ 1


def position_random(seed: int, position: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1, position])


def make_jobs(
    spans: Iterable[range], rows: int, seed: int, total: int | None = None, shuffled: bool = True
) -> Iterator[Job]:
    """Make a job of each span. Unless `shuffled`, rows come in their own order and borrow no partners."""
    if not shuffled:
        yield from (Job(span, dict(zip(span, span, strict=True))) for span in spans)
        return

    @functools.lru_cache(maxsize=4)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, 0, epoch]).permutation(rows)

    for span in spans:
        positions = dict.fromkeys([*span, *(partner_position(position, total) for position in span)])
        yield Job(span, {position: int(order(position // rows)[position % rows]) for position in positions})


def with_upcoming(jobs: Iterable[Job], workers: int, count: int) -> Iterator[Job]:
    """Tell each job the next `count` rows of its worker. Workers take jobs in turns."""
    turn = max(workers, 1)
    jobs = iter(jobs)
    queued = collections.deque(itertools.islice(jobs, 1))
    while queued:
        job = queued.popleft()
        needed = turn * math.ceil(count / max(len(job.rows), 1))
        queued.extend(itertools.islice(jobs, max(needed - len(queued), 0)))
        later = (item for other in itertools.islice(queued, turn - 1, None, turn) for item in other.rows.items())
        yield dataclasses.replace(job, upcoming=tuple(itertools.islice(later, count)))


def share_out(positions: range, rank: int, ranks: int, micro_batch: int) -> list[range]:
    """Split a step into this rank's micro-batches. Ranks' shares differ by at most one clip."""
    mine = positions[rank * len(positions) // ranks : (rank + 1) * len(positions) // ranks]
    return [mine[at : at + micro_batch] for at in range(0, len(mine), micro_batch)]
