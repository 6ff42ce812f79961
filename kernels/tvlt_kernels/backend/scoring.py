"""Checks and times an op's back ends on one problem, in this process."""

import contextlib
import dataclasses
import functools
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch

from ..device_code.launch import compiling_only
from .measure import Accuracy, device_milliseconds, synchronised_clock, training_work, wall_milliseconds
from .op import Config, Draw, Op, Problem

BATCHES = 8  # each of another size; the first three are not timed
Entrant = tuple[str, dict[str, Config]]  # a back end's name and configurations
Clock = Literal["device", "wall"]


@dataclasses.dataclass(frozen=True)
class Score:
    """How one back end did. It has a time only if it was right."""

    configs: dict[str, Config] = dataclasses.field(default_factory=dict)
    milliseconds: float | None = None
    error_share: float | None = None  # its error over what is allowed
    refusal: str | None = None  # why it did not take part
    fault: str | None = None  # how it failed, or how wrong it was


class TrialInterrupted(Exception):
    """The machine stopped the trial, which says nothing about a back end and must not be remembered."""


class TooLittleMemory(TrialInterrupted):
    pass


class Crashed(Exception):
    """A back end left the GPU unusable for the rest of this process, as an illegal access does."""


class Scorer:
    def __init__(self, op: Op, problem: Problem, checked_tokens: int | None = None) -> None:
        self.op = op
        self.problem = problem
        self.checked_tokens = checked_tokens or op.checked_tokens

    def set_up(self) -> None:
        """Run the reference, so that no back end is blamed if that fails."""
        try:
            self._accuracies  # noqa: B018
        except Exception as error:
            _raise_if_out_of_memory(error)
            raise TrialInterrupted(f"the reference could not run: {_described(error)}") from error

    def compile(self, entrants: Sequence[Entrant]) -> None:
        """Compile the entrants' Triton kernels on all cores. One that fails to compile fails again in `score`."""
        if self.problem.device.type != "cuda":
            return
        with compiling_only():
            for name, configs in entrants:
                if configs:
                    with contextlib.suppress(Exception):
                        training_work(self._function(name, configs), self._accuracies[0].arguments)()

    def score(self, name: str, configs: dict[str, Config], clock: Clock | None = None, tokens: int = 0) -> Score:
        """Check a back end and, if it is right, time it by `clock` on about that many tokens."""
        function = self._function(name, configs)
        self.set_up()
        try:
            share = max(accuracy.share_used(function) for accuracy in self._accuracies)
            if share > 1:
                return Score(configs, error_share=share, fault=f"its error is {share:.3g} times what is allowed")
            return Score(configs, self._time(function, clock, tokens) if clock else None, share)
        except (OSError, subprocess.CalledProcessError) as error:
            if self.op.backend(name).route == "kernel":  # a full disk or a broken C compiler, not a faulty kernel
                raise TrialInterrupted(f"Triton could not build its launcher or write its cache: {error}") from error
            return Score(configs, fault=_described(error))
        except Exception as error:  # a compiler, a driver or a launch can each refuse in its own way
            _raise_if_out_of_memory(error)
            _raise_if_crashed()
            return Score(configs, fault=_described(error))

    def _function(self, name: str, configs: dict[str, Config]) -> Callable:
        return self.op.observed(self.op.backend(name).configured(configs))

    @functools.cached_property
    def _accuracies(self) -> list[Accuracy]:
        draw = Draw(self.problem.device, self.problem.dtype)
        examples = self.op.examples(draw, self.problem.variant, self.checked_tokens)
        return [Accuracy(self.op, self.op.conformed(draw, arguments, self.problem)) for arguments in examples]

    def _time(self, function: Callable, clock: Clock, tokens: int) -> float:
        batches = self._batches(function, tokens)
        if clock == "device":
            return device_milliseconds(next(batches), self.problem.device)
        return wall_milliseconds(batches, self.problem.device, warm_up=3)

    def _batches(self, function: Callable, tokens: int) -> Iterator[Callable[[], object]]:
        """No two have the same number of tokens, so a library that plans anew for each size pays for it."""
        for seed in range(BATCHES):
            draw = Draw(self.problem.device, self.problem.dtype, seed)
            arguments = self.op.example(draw, self.problem.variant, tokens + 7 * seed)
            yield training_work(function, self.op.conformed(draw, arguments, self.problem))


def is_out_of_memory(error: Exception) -> bool:
    """Recognise a full GPU. Only torch's allocator has a class for it; the driver, cuBLAS and cuDNN say so in words."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "_ALLOC" in str(error)


def _raise_if_out_of_memory(error: Exception) -> None:
    if is_out_of_memory(error):
        raise TooLittleMemory("too little GPU memory was free for the trial") from error


def _raise_if_crashed() -> None:
    try:
        synchronised_clock()
    except RuntimeError as error:
        raise Crashed(f"it crashed: {str(error).splitlines()[0]}") from error


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"
