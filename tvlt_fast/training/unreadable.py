"""The files that a run cannot read, and when they are too many."""

import itertools
import logging

import torch

from ..batch import Batch
from ..data.loading.loader import load_batches
from ..data.loading.sampling import share_out
from ..data.sources.manifest import Manifest
from ..errors import DataError
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..tasks import Task

TOLERATED_FILES = 20  # so many may be unreadable however few there are
TELLING_READS = 1000  # a share of fewer could be bad luck

logger = logging.getLogger("tvlt_fast")


class Unreadable:
    def __init__(self, known: set[str]) -> None:
        self.files = set(known)
        self._new: dict[str, str] = {}
        self._reads = 0
        self._failed_reads = 0

    def note(self, batch: Batch) -> None:
        self._new |= {path: reason for path, reason in batch.skipped if path not in self.files}
        self._reads += len(batch.clips) + len(batch.skipped)
        self._failed_reads += len(batch.skipped)

    def take_new(self, ranks: Ranks) -> dict[str, str]:
        """Each file that any of these ranks has met since the last call, and why it failed."""
        reasons = {path: reason for part in ranks.gather(self._new) for path, reason in part.items()}
        for path, reason in itertools.islice(reasons.items(), max(TOLERATED_FILES - len(self.files), 0)):
            logger.warning("Skipping %s: %s", path, reason)
        self.files |= reasons.keys()
        self._new = {}
        return reasons

    def excess(self, ranks: Ranks, rows: int, most: float) -> float | None:
        """The share of the reads that have failed, if it is above `most`, and not by chance."""
        failed, tried = ranks.sum_(torch.tensor([self._failed_reads, self._reads])).tolist()
        is_telling = len(self.files) > TOLERATED_FILES and tried >= min(rows, TELLING_READS)
        return failed / tried if is_telling and failed > most * tried else None


def usable_for_validation(rows: Manifest, task: Task, recipe: Recipe, ranks: Ranks) -> bool:
    """Open every row, so that a wrong path shows before the first step and not at the first checkpoint."""
    spans = share_out(range(len(rows)), ranks.rank, ranks.world_size, 32)
    workers = min(ranks.loader_workers(recipe.training.workers), len(spans))
    batches = load_batches(
        rows,
        spans,
        recipe.clips,
        task.needs,
        seed=0,
        training=False,
        workers=workers,
        device=torch.device("cpu"),
        headers_only=True,
    )
    own = [failure for batch in batches for failure in batch.skipped]
    failures = [failure for part in ranks.gather(own) for failure in part]
    if not failures:
        return len(rows) > 0
    problem = f"{len(failures)} of the {len(rows)} validation rows cannot be read, such as {': '.join(failures[0])}"
    are_all = len(failures) == len(rows)
    are_many = len(failures) > max(TOLERATED_FILES, recipe.training.max_unreadable * len(rows))
    if are_all and rows.has("split"):
        raise DataError(f"{rows.name}: {problem}. Mend them")
    if are_many:
        raise DataError(f"{rows.name}: {problem}. Mend them, or raise --max-unreadable")
    logger.warning("%s", problem)
    return not are_all  # a small random hold-out can be unlucky
