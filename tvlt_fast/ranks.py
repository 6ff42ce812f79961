"""This process's place in a torchrun job. Without torchrun it is the only rank, and nothing is exchanged."""

import contextlib
import dataclasses
import datetime
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from . import torchrun
from .errors import RunError, TvltError

TIMEOUT = datetime.timedelta(minutes=20)  # the longest wait for a rank that hangs; one that dies ends the job at once
LEAVING_SECONDS = 3

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    group: dist.ProcessGroup | None = None  # None is the default one

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum in place. Host tensors travel by gloo, so summing them does not wait for the GPU."""
        if self.world_size > 1:
            with _reporting_lost_ranks():
                work = dist.all_reduce(tensor, group=self.group, async_op=True)
                began = time.perf_counter()
                while tensor.is_cpu and not work.is_completed():  # unlike `wait`, this lets a signal's handler run
                    time.sleep(min((time.perf_counter() - began) / 20, 0.05))
                work.wait()
        return tensor

    def broadcast_(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite every rank's tensors with the main rank's."""
        if self.world_size > 1:
            with _reporting_lost_ranks():
                for tensor in tensors:
                    dist.broadcast(tensor.detach(), 0, self.group)

    def barrier(self) -> None:
        """Wait for the other ranks' hosts, but not for their GPUs."""
        self.any(False)

    def any(self, flag: bool) -> bool:
        """Return whether any rank's flag is set."""
        return flag if self.world_size == 1 else bool(self.sum_(torch.tensor([int(flag)])))

    def first_to_differ(self, value: object) -> str | None:
        """Name the first rank whose value is not the main rank's, and its machine."""
        answers = self.gather((value, socket.gethostname()))
        others = (f"rank {rank} (on {host})" for rank, (theirs, host) in enumerate(answers) if theirs != answers[0][0])
        return next(others, None)

    def gather(self, value: Result) -> list[Result]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with _reporting_lost_ranks():
                dist.all_gather_object(values, value, self.group)
        return values

    def all_gather(self, rows: Tensor) -> tuple[Tensor, int]:
        """Return all ranks' rows in order, and where this rank's start. Gradients flow back to their owners."""
        if self.world_size == 1:
            return rows, 0
        counts = torch.zeros(self.world_size, dtype=torch.int64)
        counts[self.rank] = len(rows)
        self.sum_(counts)
        before = int(counts[: self.rank].sum())
        after = int(counts[self.rank + 1 :].sum())
        placed = torch.cat([rows.new_zeros(before, *rows.shape[1:]), rows, rows.new_zeros(after, *rows.shape[1:])])
        if torch.is_grad_enabled():  # every rank must take part in the backward, even one with no rows of its own
            placed.requires_grad_()
        return _AllReduce.apply(placed, self.group), before

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Only the main rank does `work`; every rank gets its result, or its error."""
        outcome: Any = None
        try:
            outcome = work() if self.is_main else None
        except TvltError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, TvltError):
            raise outcome
        return outcome

    def loader_workers(self, asked: int) -> int:
        """Return `asked`, or by default this rank's share of the cores, less one for itself."""
        cores = usable_cores() // (torchrun.number("LOCAL_WORLD_SIZE", dist.is_initialized()) or 1)
        return asked if asked >= 0 else min(max(cores - 1, 1), 32 if self.device.type == "cuda" else 4)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"another rank has stopped or cannot be reached; its own messages say why ({cause})") from error


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        with _reporting_lost_ranks():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.forward(ctx, grad, ctx.group), None


def find_device(kind: str = "auto") -> torch.device:
    """Return the GPU that torchrun gave this rank, else the current one."""
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = torchrun.number("LOCAL_RANK", dist.is_initialized())
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    if index >= torch.cuda.device_count():
        raise RunError(f"this process needs GPU {index}, and torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def pick_device(kind: str = "auto") -> torch.device:
    """Find the device and make it the current one for good: for programs, not for functions that others call."""
    device = find_device(kind)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def init_distributed(device_kind: str) -> Iterator[Ranks]:
    """Join the job; every rank must. A process group that the caller has made is left as it is."""
    device = find_device(device_kind)
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        world_size = dist.get_world_size() if dist.is_initialized() else torchrun.world_size()
        if world_size == 1:
            yield Ranks(device)
            return
        group = _new_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        try:
            yield Ranks(device, dist.get_rank(), world_size, group)
        except BaseException:
            # This could wait for the other ranks for ever. Without it, gloo's threads can abort the process on exit.
            closer = threading.Thread(target=dist.destroy_process_group, args=[group], daemon=True)
            closer.start()
            closer.join(LEAVING_SECONDS)
            raise
        dist.destroy_process_group(group)


def _new_group(backend: str) -> dist.ProcessGroup | None:
    if dist.is_initialized():  # the caller's group may lack gloo, and must outlive ours
        return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=TIMEOUT))
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(_agree_on_prefix(dist.PrefixStore("tvlt_fast", store), rank, world_size), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
    return None


def _agree_on_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """Return a prefix that is new to the store, which outlives groups and restarts and keeps their dead addresses.

    torchrun's own count of restarts can differ between nodes. So each rank takes a new ticket, and rank 0 answers it.
    """
    if rank > 0:
        prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"joined/{prefix}", 1)
        return prefix
    prefix = uuid.uuid4().hex
    answered = 0
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while (missing := world_size - 1 - store.add(f"joined/{prefix}", 0)) > 0:
        if time.monotonic() > deadline:
            raise RunError(f"{missing} of the {world_size} ranks have not started")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer/{ticket}", prefix)
        answered = tickets
        time.sleep(0.01)
    return prefix
