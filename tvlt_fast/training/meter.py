"""Speed and memory between two logged steps."""

import functools
import resource
import time

import torch

from tvlt_kernels import matmul_flops_per_second

from ..recipes.runtime import compute_dtype
from .feed import Feed
from .step import Trainer

_ceiling = functools.cache(matmul_flops_per_second)  # a sweep in one process measures it once


class Meter:
    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self._trainer = trainer
        self._feed = feed
        self._device = trainer.ranks.device
        self._ceiling = _ceiling(self._device, compute_dtype(trainer.settings.precision, self._device))
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self._feed.seconds_waited = 0.0
        self.steps = 0
        self._trainer.take_flops()

    def read(self) -> dict[str, float]:
        """Measure, once the device has caught up. All but `clips_per_s` describe this rank."""
        seconds = time.perf_counter() - self._since
        if self._device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "clips_per_s": self.steps * self._trainer.settings.batch / seconds,
            "flop_utilisation": self._trainer.take_flops() / seconds / self._ceiling,  # MFU
            "data_wait_share": self._feed.seconds_waited / seconds,
            "peak_gib": peak_bytes / 2**30,
        }
