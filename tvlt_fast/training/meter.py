"""Speed and memory between two logged steps."""

import contextlib
import resource
import time
from collections.abc import Iterator

import torch

from tvlt_kernels import matmul_flops_per_second

from ..batch import Batch
from ..recipes.runtime import autocast
from .step import Trainer


class Meter:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._device = trainer.ranks.device
        with autocast(trainer.settings.precision, self._device):
            self._ceiling = matmul_flops_per_second(self._device)
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self._waited = 0.0
        self.steps = 0
        self._trainer.take_flops()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def waiting_for(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            with self.waiting_for_data():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def read(self) -> dict[str, float]:
        """Call it once the device has caught up. All but `clips_per_s` describe this rank."""
        seconds = time.perf_counter() - self._since
        if self._device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "clips_per_s": self.steps * self._trainer.settings.batch / seconds,
            "flop_utilisation": self._trainer.take_flops() / seconds / self._ceiling,  # MFU
            "data_wait_share": self._waited / seconds,
            "peak_gib": peak_bytes / 2**30,
        }
