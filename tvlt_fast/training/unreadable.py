"""The files that a run cannot read, and when they are too many."""

import itertools
import logging

import torch

from ..batch import Batch
from ..ranks import Ranks

TOLERATED_FILES = 20  # so many may be unreadable however few there are
TELLING_READS = 1000  # a share of fewer could be bad luck

logger = logging.getLogger("tvlt_fast")


class Unreadable:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.new: dict[str, str] = {}  # those that this rank has met and not yet logged, and why they failed
        self._reads = 0
        self._failed_reads = 0

    def note(self, batch: Batch) -> None:
        self.new |= {path: reason for path, reason in batch.skipped if path not in self.files}
        self._reads += len(batch.clips) + len(batch.skipped)
        self._failed_reads += len(batch.skipped)

    def take_new(self, ranks: Ranks) -> dict[str, str]:
        """Return each file that any of these ranks has met since the last call, and why it failed."""
        reasons = {path: reason for part in ranks.gather(self.new) for path, reason in part.items()}
        for path, reason in itertools.islice(reasons.items(), max(TOLERATED_FILES - len(self.files), 0)):
            logger.warning("Skipping %s: %s", path, reason)
        self.files |= reasons.keys()
        self.new = {}
        return reasons

    def excess(self, ranks: Ranks, rows: int, most: float) -> float | None:
        """Return the share of the reads that have failed, if it is above `most`, and not by chance."""
        failed, tried = ranks.sum_(torch.tensor([self._failed_reads, self._reads])).tolist()
        is_telling = len(self.files) > TOLERATED_FILES and tried >= min(rows, TELLING_READS)
        return failed / tried if is_telling and failed > most * tried else None
