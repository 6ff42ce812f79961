"""Keeping the ranks together while any of them may get a signal or run out of memory.

A GPU waits for ever in an exchange that another rank has left, and its weights can then not be saved. So a step
alternates between local work, which may be dropped, and exchanges, which every rank has promised to finish.
"""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from tvlt_kernels import is_out_of_memory

from ..errors import OutOfMemory
from ..ranks import Ranks
from .stopping import StopSignals


class Lockstep:
    def __init__(self, ranks: Ranks, signals: StopSignals) -> None:
        self._ranks = ranks
        self._signals = signals

    @contextlib.contextmanager
    def local_work(self) -> Iterator[None]:
        """Run work that involves no other rank. If any rank runs out of memory in it, all raise OutOfMemory."""
        with self._signals.interruptible():
            try:
                yield
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._ranks.any(True)
                raise OutOfMemory("the GPU ran out of memory") from error
            if self._ranks.any(False):  # this is the long wait, for the slowest rank
                raise OutOfMemory("another rank's GPU ran out of memory")

    @contextlib.contextmanager
    def exchange(self) -> Iterator[None]:
        """Run work that needs every rank's GPU. It follows `local_work` or `sum`, and signals wait until it ends."""
        self._ranks.barrier()
        with self.local_work() if self._ranks.world_size == 1 else contextlib.nullcontext():
            yield

    def sum(self, counts: Tensor) -> Tensor:
        """Sum a host tensor over the ranks."""
        with self._signals.interruptible():
            return self._ranks.sum_(counts.clone())
