"""Runs a `Scorer` in a child process, so that a kernel that crashes or hangs takes only that process with it."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .op import OPS, Config, Problem
from .scoring import Clock, Crashed, Entrant, Score, Scorer, TrialInterrupted

SECONDS_TO_PREPARE = 600
SECONDS_TO_RUN = 60  # for one back end's check and race, which take a second or so; TVLT_TRIAL_SECONDS overrides it
IDLE_SECONDS = 5  # after which the child ends, and gives back the GPU memory that its context holds
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Request(NamedTuple):
    op: str
    problem: Problem
    is_deterministic: bool
    seconds: int
    method: str | None  # of `Scorer`, or None to free its memory
    arguments: tuple


def serve(descriptor: int) -> None:
    """The child's main function."""
    # The default ends the process, even inside C code, and even if the parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    torch.autograd.set_multithreading_enabled(False)  # so that a backward's kernels compile in parallel too
    parent = Connection(descriptor)
    scorer = None
    with contextlib.suppress(EOFError, ConnectionError):
        while parent.poll(IDLE_SECONDS):
            request = parent.recv()
            signal.alarm(request.seconds)
            if request.is_deterministic != torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(request.is_deterministic, warn_only=True)
            if request.method is None:
                scorer = None
                torch.cuda.empty_cache()
                reply = None
            else:
                scorer = scorer or Scorer(OPS[request.op], request.problem)
                reply = _reply(scorer, request)
            signal.alarm(0)
            parent.send(reply)
    os._exit(0)


def _reply(scorer: Scorer, request: Request) -> Any:
    try:
        torch.cuda.set_device(request.problem.device)
    except RuntimeError as error:  # the GPU is full, or in exclusive mode
        return TrialInterrupted(f"a second process cannot use the GPU: {str(error).splitlines()[0]}")
    try:
        return getattr(scorer, request.method or "")(*request.arguments)
    except (TrialInterrupted, Crashed) as error:
        return type(error)(str(error))  # without the traceback, which holds tensors


class _Child:
    """The one child of this process, which is started when it is needed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen | None = None
        atexit.register(self.stop)

    def ask(self, request: Request) -> Any:
        try:
            while True:
                is_new = self.process is None
                process = self.process or self._start()
                with contextlib.suppress(EOFError, ConnectionError):
                    self._connection.send(request)
                    reply = self._connection.recv()
                    break
                status = process.wait()
                self.stop()
                if status or is_new:  # or else it had ended for lack of work
                    raise _why_it_ended(status, request.seconds)
        except BaseException:  # Ctrl-C too
            self.stop()
            raise
        if isinstance(reply, Crashed):
            self.stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self._connection.close()
            self.process = None

    def _start(self) -> subprocess.Popen:
        self._connection, theirs = multiprocessing.Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()})"
        # Some of torch's float64 ops are Triton kernels, which would need a C compiler and add to the wait.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TORCH_DISABLE_NATIVE_JIT": "1"}
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", program],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
            except OSError as error:
                raise TrialInterrupted(f"the trial's process could not start: {error}") from error
        return self.process


def _why_it_ended(status: int, seconds: int) -> Exception:
    if -status == signal.SIGALRM:
        return Crashed(f"it did not end within {seconds} s")
    if -status in FAULT_SIGNALS:
        return Crashed(f"it crashed: {signal.strsignal(-status)}")
    return TrialInterrupted(f"the trial's process ended with status {status}")


_child = _Child()
# By op, back end, configurations and direction. A crash costs a new child and a hang a minute, so none is repeated.
_crashes: dict[tuple[str, str, str, bool], str] = {}


class ScorerInChild(Scorer):
    """Use it in a `with` block, which has the child to itself."""

    def __enter__(self) -> Scorer:
        _child.lock.acquire()
        return self

    def __exit__(self, *_details: object) -> None:
        try:
            if _child.process and _child.process.poll() is None:
                with contextlib.suppress(TrialInterrupted, Crashed):
                    self._ask(SECONDS_TO_RUN, None)
        finally:
            _child.lock.release()

    def set_up(self) -> None:
        try:
            self._ask(SECONDS_TO_PREPARE, "set_up")
        except Crashed as error:
            raise TrialInterrupted(f"the reference could not run: {error}") from error

    def compile(self, entrants: Sequence[Entrant]) -> None:
        self.set_up()
        with contextlib.suppress(Crashed):  # `score` then finds out whose fault that was
            self._ask(SECONDS_TO_PREPARE, "compile", entrants)

    def score(self, name: str, configs: dict[str, Config], clock: Clock | None = None, tokens: int = 0) -> Score:
        key = self.op.name, name, str(configs), self.problem.is_inference
        if key not in _crashes:
            self.set_up()
            try:
                self._ask(SECONDS_TO_PREPARE, "compile", [(name, configs)])
                seconds = int(os.environ.get("TVLT_TRIAL_SECONDS", SECONDS_TO_RUN))
                return self._ask(seconds, "score", name, configs, clock, tokens)
            except Crashed as error:
                _crashes[key] = str(error)
        return Score(configs, fault=_crashes[key])

    def _ask(self, seconds: int, method: str | None, *arguments: object) -> Any:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return _child.ask(Request(self.op.name, self.problem, is_deterministic, seconds, method, arguments))
