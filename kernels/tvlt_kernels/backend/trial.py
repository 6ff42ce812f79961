"""The trial that a back end must win before it is used on a card: match the reference, and be the fastest."""

import dataclasses
import functools
import os
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from .measure import Accuracy, device_milliseconds, synchronised_clock, training_work, wall_milliseconds
from .op import Backend, Config, Draw, Op, Problem, Route
from .requirements import architecture

FEWEST_TIMED_TOKENS = 4000
BATCHES = 8  # each of another size; the first three are not timed


@dataclasses.dataclass(frozen=True)
class Score:
    """How one back end did. It has a time only if it was right."""

    configs: dict[str, Config] = dataclasses.field(default_factory=dict)
    milliseconds: float | None = None
    error_share: float | None = None  # its error over what is allowed
    refusal: str | None = None  # why it did not take part
    fault: str | None = None  # how it failed, or how wrong it was


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    route: Route
    reason: str
    scores: dict[str, Score] = dataclasses.field(default_factory=dict)  # by back end; empty without a trial

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        scores = {name: Score(**score) for name, score in fields["scores"].items()}
        return cls(fields["backend"], fields["route"], fields["reason"], scores)


class TrialInterrupted(Exception):
    """The machine stopped the trial, which says nothing about a back end and must not be remembered."""


def refusals(op: Op, problem: Problem) -> dict[str, str | None]:
    """For each back end, why it takes no part in the trial, if there is a reason."""
    excluded = os.environ.get("TVLT_EXCLUDE", "").split(",")
    return {
        backend.name: "TVLT_EXCLUDE names it" if f"{op.name}:{backend.name}" in excluded else backend.refusal(problem)
        for backend in op.backends
    }


class Trial:
    def __init__(self, op: Op, problem: Problem, tokens: int | None = None) -> None:
        """`tokens` stands in for the sizes of a real step, where a rehearsal must be quick."""
        self.op = op
        self.problem = problem
        self.checked_tokens = tokens or op.checked_tokens
        self.timed_tokens = tokens or op.timed_tokens(problem.variant)
        self.sweep: list[dict[str, Any]] = []  # every configuration that tuning tried, with its outcome

    def run(self, seeds: dict[str, dict[str, Config]] | None = None, tune: bool = False) -> Choice:
        """Race the back ends, each from its `seeds` or else its defaults. With `tune`, try all their candidates."""
        try:
            return self._race_all(seeds or {}, tune)
        except torch.OutOfMemoryError as error:
            if self.timed_tokens < FEWEST_TIMED_TOKENS * 4:
                raise TrialInterrupted("too little memory was free for the trial") from error
        self.timed_tokens //= 4  # a small card, or one that a model has nearly filled
        self.sweep.clear()
        return self.run(seeds, tune)

    def _race_all(self, seeds: dict[str, dict[str, Config]], tune: bool) -> Choice:
        scores = {}
        references = [self.op.backend("reference")] if self.op.races_reference else []
        refused = refusals(self.op, self.problem)
        for backend in (*self.op.backends, *references):
            if refusal := refused.get(backend.name):
                scores[backend.name] = Score(refusal=refusal)
                continue
            configs = self._starting_configs(backend, seeds.get(backend.name, {}))
            if tune:
                configs = self._tuned(backend, configs)
            scores[backend.name] = self.score(backend, configs, self._race)
        return _winner(self.op, scores)

    def score(
        self, backend: Backend, configs: dict[str, Config], clock: Callable[[Callable], float] | None = None
    ) -> Score:
        """Check a back end and, if it is right, time it by `clock`."""
        function = self.op.observed(backend.configured(configs))
        try:
            share = max(accuracy.share_used(function) for accuracy in self._accuracies)
            if share > 1:
                return Score(configs, error_share=share, fault=f"its error is {share:.3g} times what is allowed")
            return Score(configs, clock(function) if clock else None, share)
        except torch.OutOfMemoryError:
            raise  # says nothing about the back end
        except (OSError, subprocess.CalledProcessError) as error:
            if backend.route == "kernel":  # a full disk or a broken C compiler, not a faulty kernel
                raise TrialInterrupted(f"Triton could not build its launcher or write its cache: {error}") from error
            return Score(configs, fault=_described(error))
        except Exception as error:  # a compiler, a driver or a launch can each refuse in its own way
            self._raise_if_crashed(backend)
            return Score(configs, fault=_described(error))

    def _raise_if_crashed(self, backend: Backend) -> None:
        """After an illegal access nothing runs on the card, and the other back ends must not be blamed for it."""
        try:
            synchronised_clock()
        except RuntimeError as error:
            name = f"{self.op.name}:{backend.name}"
            raise RuntimeError(f"{name} crashed on this card. Set TVLT_EXCLUDE={name} to run without it") from error

    @functools.cached_property
    def _accuracies(self) -> list[Accuracy]:
        variant, device, dtype = self.problem
        examples = self.op.examples(Draw(device, dtype), variant, self.checked_tokens)
        return [Accuracy(self.op, arguments) for arguments in examples]

    def _starting_configs(self, backend: Backend, seed: dict[str, Config]) -> dict[str, Config]:
        """A seed from another version of a kernel may name a configuration that is gone."""
        candidates = self._candidates(backend)
        return {kernel: seed[kernel] if seed.get(kernel) in own else own[0] for kernel, own in candidates.items()}

    def _candidates(self, backend: Backend) -> dict[str, list[Config]]:
        if not backend.candidates:
            return {}
        return backend.candidates(self.problem.variant, architecture(self.problem.device))

    def _tuned(self, backend: Backend, configs: dict[str, Config]) -> dict[str, Config]:
        """One kernel at a time, as their times add up."""
        for kernel, candidates in self._candidates(backend).items():
            times = []
            for config in candidates:
                score = self.score(backend, configs | {kernel: config}, self._time_on_device)
                self.sweep.append({"backend": backend.name, "kernel": kernel} | dataclasses.asdict(score))
                times.append(score.milliseconds or float("inf"))
            configs = configs | {kernel: candidates[times.index(min(times))]}
        return configs

    def _time_on_device(self, function: Callable) -> float:
        return device_milliseconds(next(self._batches(function)), self.problem.device)

    def _race(self, function: Callable) -> float:
        return wall_milliseconds(self._batches(function), warm_up=3)

    def _batches(self, function: Callable) -> Iterator[Callable[[], object]]:
        """No two have the same number of tokens, so a library that plans anew for each size pays for it."""
        variant, device, dtype = self.problem
        for seed in range(BATCHES):
            tokens = self.timed_tokens + 7 * seed
            yield training_work(function, self.op.example(Draw(device, dtype, seed), variant, tokens))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def _winner(op: Op, scores: dict[str, Score]) -> Choice:
    times = {name: score.milliseconds for name, score in scores.items() if score.milliseconds}
    ranking = sorted(times, key=lambda name: times[name]) or ["reference"]
    best = ranking[0]
    notes = []
    if len(ranking) > 1:
        notes.append(f"{best} runs at {times[ranking[1]] / times[best]:.2f} times the speed of {ranking[1]}")
    for name, score in scores.items():
        if score.fault:
            notes.append(f"{name} failed its check: {score.fault}")
        elif score.refusal and op.backend(name).route == "kernel":
            notes.append(f"{name} cannot run: {score.refusal}")
    return Choice(best, op.backend(best).route, "; ".join(notes) or "no other back end applies", scores)
