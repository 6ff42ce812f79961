"""Batches in order from worker processes, which are replaced when they die."""

import collections
import contextlib
import gc
import itertools
import logging
import multiprocessing
import signal
import threading
from collections.abc import Generator, Iterable, Iterator

import torch

from ..batch import Batch, ClipSettings
from ..errors import DataError
from .manifest import Manifest
from .reader import Reader
from .sampling import Job, make_jobs

MAX_RESTARTS = 8  # in a row, with no batch between them

logger = logging.getLogger("tvlt_fast")


def load_batches(
    manifest: Manifest,
    spans: Iterable[range],
    settings: ClipSettings,
    *,
    seed: int,
    training: bool,
    workers: int,
    device: torch.device,
) -> Generator[Batch, None, None]:
    """A batch for each span of positions (see sampling.py), on the host. 0 workers decodes in this process."""
    reader = Reader(manifest, settings, seed, training, workers)
    jobs = make_jobs(spans, len(manifest), seed, None if training else len(manifest))
    unanswered: collections.deque[Job] = collections.deque()
    suspects: set[int] = set()

    def handed_out(again: list[Job]) -> Generator[Job, None, None]:
        yield from again
        for job in jobs:
            unanswered.append(job)
            yield job

    restarts = itertools.count(1)
    while True:
        batches = _start(reader, handed_out(list(unanswered)), workers, device)
        try:
            for batch in batches:
                if isinstance(batch, DataError):
                    raise batch
                unanswered.popleft()
                restarts = itertools.count(1)
                yield batch
            return
        except (RuntimeError, OSError, EOFError) as error:  # the ways in which a DataLoader reports a death
            if "shared memory" in str(error) or "shm" in str(error):
                raise DataError(
                    f"/dev/shm is too small (in Docker, pass --shm-size); or use --workers 0: {error}"
                ) from error
            if not workers or next(restarts) > MAX_RESTARTS:
                raise
            _blame(reader, suspects)
            logger.warning("A loader worker died, so the workers are being restarted: %s", str(error).splitlines()[0])
        finally:
            if workers:
                batches._shutdown_workers()  # type: ignore[attr-defined]


def _start(reader: Reader, jobs: Iterable[Job], workers: int, device: torch.device) -> Iterable[Batch | DataError]:
    loader = torch.utils.data.DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if workers else None,  # so that the manifest is shared, not copied
        generator=torch.Generator(),  # or it would draw from the global one
    )
    with sparing_garbage():
        batches = iter(loader)
    if workers and threading.current_thread() is threading.main_thread():
        # torch's handler would raise a worker's death wherever the trainer happens to be, even mid-save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return batches


@contextlib.contextmanager
def sparing_garbage() -> Iterator[None]:
    """Processes forked in here never collect the parent's garbage.

    An FFmpeg object that is freed waits for its threads, which a forked process lacks, and so for ever.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _blame(reader: Reader, suspects: set[int]) -> None:
    """A row is banned the second time that a worker dies on it; the first may have been a kill from outside."""
    alive = {process.pid for process in multiprocessing.active_children()}
    rows = {row for process, row in reader.busy_with.tolist() if row >= 0 and process not in alive}
    reader.banned |= rows & suspects
    suspects |= rows
    reader.busy_with = torch.full_like(reader.busy_with, -1).share_memory_()
