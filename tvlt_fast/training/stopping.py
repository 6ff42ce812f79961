"""SIGTERM, SIGHUP and Ctrl-C end slow work at once, and wait while the weights or the run's files are being changed."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch import Tensor


class Stop(BaseException):
    """Not an Exception, so that no library's error handling swallows it."""


class StopSignals:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._may_interrupt = False
        self._process = os.getpid()
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup, a run outlives its terminal
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_details: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Put around work that can be dropped. Stop is raised in here, and nowhere else."""
        self._may_interrupt = True
        try:
            self.check()
            yield
        finally:
            self._may_interrupt = False

    @contextlib.contextmanager
    def checking_in_backward(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Listen during backward passes, which can take minutes on a CPU, as only Python code hears a signal."""
        with contextlib.ExitStack() as hooks:
            for param in parameters:
                if param.is_cpu:
                    hooks.enter_context(param.register_post_accumulate_grad_hook(lambda _: self.check()))
            yield

    def check(self) -> None:
        """Raise Stop if a signal has come. Long work asks now and then, as Python drops a Stop inside a destructor."""
        if self.received and self._may_interrupt:
            raise Stop

    def _handle(self, number: int, _frame: object) -> None:
        if os.getpid() == self._process and self.received is None:  # the loader's workers inherit this handler
            self.received = signal.Signals(number)
            self.check()
