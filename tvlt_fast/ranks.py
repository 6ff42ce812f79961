"""This process's place in a torchrun job. Without torchrun it is the only rank, and nothing is exchanged."""

import contextlib
import dataclasses
import datetime
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import RunError, TvltError

TIMEOUT = datetime.timedelta(minutes=20)  # the longest wait for a rank that hangs; one that dies ends the job at once
LEAVING_SECONDS = 3

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """In place. Host tensors travel by gloo, so summing them does not wait for the GPU."""
        if self.world_size > 1:
            with _reporting_lost_ranks():
                work = dist.all_reduce(tensor, async_op=True)
                began = time.perf_counter()
                while tensor.is_cpu and not work.is_completed():  # unlike `wait`, this lets a signal's handler run
                    time.sleep(min((time.perf_counter() - began) / 20, 0.05))
                work.wait()
        return tensor

    def barrier(self) -> None:
        """Of the hosts only."""
        self.sum_(torch.zeros(1))

    def gather(self, value: Result) -> list[Result]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with _reporting_lost_ranks():
                dist.all_gather_object(values, value)
        return values

    def all_gather(self, rows: Tensor) -> tuple[Tensor, int]:
        """All ranks' rows in order, with gradients flowing back to their owners, and where this rank's start."""
        if self.world_size == 1:
            return rows, 0
        counts = self.sum_(
            torch.zeros(self.world_size, dtype=torch.int64).index_fill(0, torch.tensor(self.rank), len(rows))
        )
        first, total = int(counts[: self.rank].sum()), int(counts.sum())
        placed = torch.cat(
            [rows.new_zeros(first, *rows.shape[1:]), rows, rows.new_zeros(total - first - len(rows), *rows.shape[1:])]
        )
        # Every rank must take part in the backward, even one with no rows of its own.
        return _Sum.apply(placed.requires_grad_() if torch.is_grad_enabled() else placed), first

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Only the leader does `work`; every rank gets its result, or its error."""
        outcome: Any = None
        try:
            outcome = work() if self.is_main else None
        except TvltError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], TvltError):
            raise outcome
        return outcome

    def loader_workers(self, asked: int) -> int:
        """By default this rank's share of the cores, less one for itself."""
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return asked if asked >= 0 else min(max(cores - 1, 1), 32 if self.device.type == "cuda" else 4)


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"another rank has stopped or cannot be reached; its own messages say why ({cause})") from error


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        with _reporting_lost_ranks():
            dist.all_reduce(total)
        return total

    backward = forward  # type: ignore[assignment]


def pick_device(kind: str = "auto") -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise RunError(f"this process needs GPU {index}, and torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def init_distributed(device_kind: str) -> Iterator[Ranks]:
    device = pick_device(device_kind)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    except BaseException:
        # This could wait for the other ranks for ever. Without it, gloo's threads can abort the process as it exits.
        closer = threading.Thread(target=dist.destroy_process_group, daemon=True)
        closer.start()
        closer.join(LEAVING_SECONDS)
        raise
    dist.destroy_process_group()
