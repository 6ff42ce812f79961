"""Decoding in worker processes that are replaced when they die, so that no file can end or hang a program."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data._utils import signal_handling

from ...errors import DataError, MediaError, TvltError
from ...remote import store

MAX_RESTARTS = 8  # in a row, with no result between them
DECODE_SECONDS = 120  # after which a decoder counts as hung
EXIT_SECONDS = 1  # that workers get to end by themselves
SMALL_SHM = "/dev/shm is too small (in Docker, pass --shm-size); or lower --workers or --micro-batch"

logger = logging.getLogger("tvlt_fast")
_starting = threading.Lock()
_is_our_worker = False  # and not one of the user's own DataLoader, which must never be sent an alarm
Job = TypeVar("Job")
Result = TypeVar("Result")


def still_alive(pieces: int = 1) -> None:
    """Restart the hang timer for the next `pieces` of work that is long by nature."""
    if _is_our_worker:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the default ends the process, even inside C code
        signal.alarm(pieces * DECODE_SECONDS)


@contextlib.contextmanager
def _hang_timer_paused() -> Iterator[None]:
    is_decoding = threading.current_thread() is threading.main_thread()  # the others only fetch ahead
    left = signal.alarm(0) if is_decoding else 0
    try:
        yield
    finally:
        if left:
            signal.alarm(left)


class Workers:
    """`count` forked processes, which share the parent's memory. With 0, work is done in this process, unguarded.

    So it is in a daemonic process, such as a worker of a multiprocessing.Pool, which may not have children.
    """

    def __init__(self, count: int) -> None:
        self.count = 0 if multiprocessing.current_process().daemon else count
        self._suspects: set[int] = set()
        self._banned: set[int] = set()
        with _reporting_limits():
            self._busy_with = torch.full((self.count, 2), -1).share_memory_()  # each worker's process id and row

    @contextlib.contextmanager
    def reading(self, row: int, path: str) -> Iterator[None]:
        """Says which row this worker has in hand, so that a crash, a hang or an error can be blamed on it."""
        if row in self._banned:
            raise MediaError(path, "it crashes or hangs the decoder")
        worker = torch.utils.data.get_worker_info() if self.count else None
        if worker:
            self._busy_with[worker.id] = torch.tensor([os.getpid(), row])
            still_alive()
        try:
            yield
        except TvltError:
            raise
        except (MemoryError, torch.OutOfMemoryError) as error:  # which says nothing about the file
            raise DataError(f"memory ran out while {path} was read; lower --workers") from error
        except Exception as error:
            raise MediaError(path, f"reading it failed with {_describe(error)}") from error
        finally:
            if worker:
                signal.alarm(0)
                self._busy_with[worker.id] = -1

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], *, in_order: bool = True, pin_memory: bool = False
    ) -> Generator[Result, None, None]:
        """Yield `work` of each job. A job runs again only if its worker dies; an error in `work` is raised here."""
        numbered = enumerate(jobs)
        unanswered: dict[int, Job] = {}

        def handed_out(again: list[tuple[int, Job]]) -> Iterator[tuple[int, Job]]:
            yield from again
            for number, job in numbered:
                unanswered[number] = job
                yield number, job

        restarts = 0
        while True:
            with _reporting_limits():
                answers = self._start(_Work(work), handed_out(list(unanswered.items())), in_order, pin_memory)
            try:
                for number, answer in answers:
                    if isinstance(answer, TvltError):
                        raise answer
                    del unanswered[number]
                    restarts = 0
                    yield answer
                return
            except (RuntimeError, OSError, EOFError) as error:  # the ways in which a DataLoader reports a death
                death = _cause_of_death(answers._workers) if self.count else None
                if death is None:
                    raise _limit_error(error) from error
                restarts += 1
                if restarts > MAX_RESTARTS:
                    raise DataError(f"the loader's workers keep dying, the last {death}") from error
                self._blame()
                logger.warning("A worker died %s, so the workers are being restarted", death)
            finally:
                if self.count:
                    _shut_down(answers)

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
            worker_init_fn=_set_up_worker,
        )
        with _sparing_garbage():
            return _unwatched(loader) if self.count else iter(loader)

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
        """An error is returned, as the DataLoader would wrap its message in a traceback."""
        number, job = numbered_job
        try:
            return number, self._work(job)
        except TvltError as error:
            return number, error
        except Exception as error:
            failure = DataError(f"loading the data failed with {_describe(error)}")
            failure.add_note(traceback.format_exc())  # which Python shows, and the command line does not
            return number, failure


def _set_up_worker(_worker_id: int) -> None:
    global _is_our_worker
    _is_our_worker = True
    store.waiting = _hang_timer_paused
    _ignore_hang_ups()


def _ignore_hang_ups() -> None:
    """A stop can reach the parent while it fetches a tensor. The thread that serves it would print a traceback."""
    report = sys.excepthook

    def report_others(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if not isinstance(error, EOFError | ConnectionError):
            report(kind, error, trace)

    sys.excepthook = report_others


def _unwatched(loader: torch.utils.data.DataLoader) -> Any:
    """Its iterator, unknown to torch's SIGCHLD handler, which would raise a worker's death wherever the trainer
    happens to be, even mid-save. The process's own handler and its other loaders stay as they are.
    """
    with _starting:
        was_set = signal_handling._SIGCHLD_handler_set
        signal_handling._SIGCHLD_handler_set = True
        try:
            answers: Any = iter(loader)
        finally:
            signal_handling._SIGCHLD_handler_set = was_set
    signal_handling._remove_worker_pids(id(answers))
    answers._worker_pids_set = False
    return answers


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _limit_error(error: Exception) -> DataError:
    cause = str(error).partition("\n")[0]
    if "Too many open files" in cause:
        return DataError("the loader has too many open files; raise `ulimit -n`, or lower --workers")
    return DataError(f"the loader's workers cannot be run: {cause}. Fix that, or pass --workers 0")


@contextlib.contextmanager
def _reporting_limits() -> Iterator[None]:
    """Of processes, open files or shared memory."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise _limit_error(error) from error


def _cause_of_death(processes: list[multiprocessing.Process]) -> str | None:
    """None if all are alive. One that is dying may have broken its connection a moment before."""
    ended = multiprocessing.connection.wait([process.sentinel for process in processes], EXIT_SECONDS)
    dead = next((process for process in processes if process.sentinel in ended), None)
    if dead is None:
        return None
    dead.join()
    status = dead.exitcode or 0
    if status >= 0:
        return f"with exit status {status}"
    hints = {
        signal.SIGALRM: f"after {DECODE_SECONDS} s on one file",
        signal.SIGBUS: f"of SIGBUS, which usually means that {SMALL_SHM}",
        signal.SIGKILL: "of SIGKILL, which usually means that memory ran out",
    }
    return hints.get(-status, f"of signal {-status} ({signal.strsignal(-status)})")  # type: ignore[call-overload]


def _shut_down(answers: Any) -> None:
    """In bounded time, as a run that must save may be waiting. torch gives each busy worker five seconds in turn,
    and waits for ever on a message that a killed one left half written.
    """
    closer = threading.Thread(target=answers._shutdown_workers, daemon=True)
    closer.start()
    closer.join(EXIT_SECONDS)
    if closer.is_alive():
        for process in answers._workers:
            process.kill()
        closer.join(EXIT_SECONDS)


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
