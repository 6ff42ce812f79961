"""Decoding in worker processes that are replaced when they die, so that no file can end or hang a program."""

import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ..errors import DataError, MediaError, TvltError

MAX_RESTARTS = 8  # in a row, with no result between them
DECODE_SECONDS = 120  # after which a decoder counts as hung

logger = logging.getLogger("tvlt_fast")
Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def still_alive() -> None:
    """Work that is long by nature calls this between its pieces, so as not to count as hung."""
    if torch.utils.data.get_worker_info() is not None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the default ends the process, even inside C code
        signal.alarm(DECODE_SECONDS)


class Workers:
    """`count` forked processes, which share the parent's memory. With 0, work is done in this process, unguarded."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._suspects: set[int] = set()
        self._banned: set[int] = set()
        self._busy_with = torch.full((count, 2), -1).share_memory_()  # each worker's process id and row

    @contextlib.contextmanager
    def reading(self, row: int, path: str) -> Iterator[None]:
        """Says which row this worker has in hand, so that a crash or a hang can be blamed on it."""
        if row in self._banned:
            raise MediaError(path, "it crashes or hangs the decoder")
        if not self.count or (worker := torch.utils.data.get_worker_info()) is None:
            yield
            return
        self._busy_with[worker.id] = torch.tensor([os.getpid(), row])
        still_alive()
        try:
            yield
        finally:
            signal.alarm(0)
            self._busy_with[worker.id] = -1

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], *, in_order: bool = True, pin_memory: bool = False
    ) -> Generator[Result, None, None]:
        numbered, unanswered = enumerate(jobs), {}

        def handed_out(again: list[tuple[int, Job]]) -> Iterator[tuple[int, Job]]:
            yield from again
            for number, job in numbered:
                unanswered[number] = job
                yield number, job

        restarts = itertools.count(1)
        while True:
            answers = self._start(_Work(work), handed_out(list(unanswered.items())), in_order, pin_memory)
            try:
                for number, answer in answers:
                    if isinstance(answer, TvltError):
                        raise answer
                    del unanswered[number]
                    restarts = itertools.count(1)
                    yield answer
                return
            except (RuntimeError, OSError, EOFError) as error:  # the ways in which a DataLoader reports a death
                if "shared memory" in str(error) or "shm" in str(error):
                    raise DataError(
                        f"/dev/shm is too small (in Docker, pass --shm-size); or use --workers 0: {error}"
                    ) from error
                if not self.count or next(restarts) > MAX_RESTARTS:
                    raise
                self._blame()
                logger.warning("A worker died, so the workers are being restarted: %s", str(error).partition("\n")[0])
            finally:
                if self.count:
                    answers._shutdown_workers()

    def _start(self, work: "_Work", jobs: Iterable[Any], in_order: bool, pin_memory: bool) -> Any:
        loader = torch.utils.data.DataLoader(
            work,
            batch_size=None,
            sampler=jobs,
            num_workers=self.count,
            collate_fn=lambda answer: answer,
            pin_memory=pin_memory,
            multiprocessing_context="fork" if self.count else None,  # so that the manifest is shared, not copied
            generator=torch.Generator(),  # or it would draw from the global one
            in_order=in_order,
        )
        with _sparing_garbage():
            answers = iter(loader)
        if self.count and threading.current_thread() is threading.main_thread():
            # torch's handler would raise a worker's death wherever the trainer happens to be, even mid-save.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return answers

    def _blame(self) -> None:
        """A row is banned the second time that a worker dies on it; the first may have been a kill from outside."""
        alive = {process.pid for process in multiprocessing.active_children()}
        rows = {row for process, row in self._busy_with.tolist() if row >= 0 and process not in alive}
        self._banned |= rows & self._suspects
        self._suspects |= rows
        self._busy_with = torch.full_like(self._busy_with, -1).share_memory_()


class _Work(torch.utils.data.Dataset):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def __getitem__(self, numbered_job: tuple[int, Any]) -> tuple[int, Any]:
        number, job = numbered_job
        try:
            return number, self._work(job)
        except TvltError as error:  # returned, as the DataLoader would wrap its message in a traceback
            return number, error


@contextlib.contextmanager
def _sparing_garbage() -> Iterator[None]:
    """Processes forked in here never collect the parent's garbage.

    An FFmpeg object that is freed waits for its threads, which a forked process lacks, and so for ever.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
