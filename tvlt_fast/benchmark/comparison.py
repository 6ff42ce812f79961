"""Times our step and its peers' on one workload."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tvlt_kernels import backend_choices

from .workload import Workload, measure
from .yardstick import Yardstick

# What the yardstick, which needs more than our step, takes on the default workload, with a tenth to spare.
FIXED_BYTES = 3 * 2**30
CLIP_BYTES = 1.25 * 2**30


def batch_that_fits(device: torch.device) -> int:
    """Return the workload's own batch, halved until the yardstick should fit in the GPU's free memory."""
    free, _total = torch.cuda.mem_get_info(device)
    batch = Workload.batch
    while batch > 1 and FIXED_BYTES + batch * CLIP_BYTES > free:
        batch //= 2
    return batch


class Comparison:
    """Times our step when it is made. `show` gets a line for each result as it comes."""

    def __init__(self, workload: Workload, device: torch.device, show: Callable[[str], object]) -> None:
        self.workload = workload
        self.device = device
        self.show = show
        self.ours: dict[str, Any] = measure(functools.partial(workload.our_step, device), workload.batch)
        self.backends = {name: choice.backend for name, choice in backend_choices().items()}
        self.peers: dict[str, dict] = {}
        self.failures: dict[str, str] = {}
        show(f"{'tvlt-fast':40}{self.ours['samples_per_s']:9.1f} clips/s")

    def time_peers(self, peers: Iterable[Yardstick]) -> None:
        for peer in peers:
            try:
                self.add(peer, measure(functools.partial(peer.step, self.workload, self.device), self.workload.batch))
            except RuntimeError as error:  # out of memory, or the compiler failed; the other results still count
                self.failures[str(peer)] = f"{type(error).__name__}: {error}".splitlines()[0]
                self.show(f"{peer!s:40}failed: {self.failures[str(peer)]}")

    def add(self, peer: Yardstick, result: dict) -> None:
        speedup = self.ours["samples_per_s"] / result["samples_per_s"]
        self.peers[str(peer)] = result | {"speedup": speedup}
        self.show(f"{peer!s:40}{result['samples_per_s']:9.1f} clips/s; ours is {speedup:.2f}x")

    def summary(self) -> dict[str, Any]:
        sizes = {"batch": self.workload.batch, "mel_frames": sum(self.workload.mel_lengths)}
        details = {"workload": dataclasses.asdict(self.workload), "backends": self.backends}
        return self.ours | sizes | details | {"peers": self.peers, "failed_peers": self.failures}
