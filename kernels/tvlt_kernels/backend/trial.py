"""The trial that a back end must win before it is used on a GPU: match the reference, and be the fastest."""

import dataclasses
import os
from typing import Any, Literal, Self

from .op import Backend, Config, Op, Problem, Route
from .requirements import architecture
from .scoring import Score, Scorer, TooLittleMemory

FEWEST_TIMED_TOKENS = 4000
# A first use races the back ends that are likely to win, `doctor` all of them, and `tune` all their tiles too.
Scope = Literal["likely", "all", "tune"]


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    route: Route
    reason: str
    scores: dict[str, Score] = dataclasses.field(default_factory=dict)  # by back end; empty without a trial
    shortfall: str | None = None  # why the trial could not run in full, in which case it is not saved

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        scores = {name: Score(**score) for name, score in fields["scores"].items()}
        return cls(fields["backend"], fields["route"], fields["reason"], scores)


def refusals(op: Op, problem: Problem) -> dict[str, str | None]:
    """For each back end, why it takes no part in the trial, if there is a reason."""
    excluded = os.environ.get("TVLT_EXCLUDE", "").split(",")
    return {
        backend.name: "TVLT_EXCLUDE names it" if f"{op.name}:{backend.name}" in excluded else backend.refusal(problem)
        for backend in op.backends
    }


class Trial:
    def __init__(self, scorer: Scorer, timed_tokens: int | None = None) -> None:
        """`timed_tokens` replaces the size of a real step, where a rehearsal must be quick."""
        self.scorer = scorer
        self.op = scorer.op
        self.problem = scorer.problem
        self.timed_tokens = timed_tokens or self.op.timed_tokens(self.problem.variant)
        self.sweep: list[dict[str, Any]] = []  # every configuration that tuning tried, with its outcome

    def run(self, seeds: dict[str, dict[str, Config]] | None = None, scope: Scope = "all") -> Choice:
        """Race the back ends, each with its `seeds` or else its default configurations."""
        tokens = self.timed_tokens
        while True:
            self.sweep.clear()
            try:
                choice = _winner(self.op, self._scores(seeds or {}, scope, tokens))
                break
            except TooLittleMemory:
                tokens //= 4
                if tokens < FEWEST_TIMED_TOKENS:
                    raise
        if tokens == self.timed_tokens:
            return choice
        shortfall = f"too little GPU memory was free, so it was timed on {tokens} tokens, not {self.timed_tokens}"
        return dataclasses.replace(choice, reason=f"{choice.reason}; {shortfall}", shortfall=shortfall)

    def _scores(self, seeds: dict[str, dict[str, Config]], scope: Scope, tokens: int) -> dict[str, Score]:
        refused = refusals(self.op, self.problem)
        backends = [*self.op.backends, *([self.op.backend("reference")] if self.op.races_reference else [])]
        starting = {backend.name: self._starting_configs(backend, seeds.get(backend.name, {})) for backend in backends}
        likely = [backend.name for backend in backends if scope != "likely" or not backend.is_reserve]
        self.scorer.compile([(name, starting[name]) for name in likely if not refused.get(name)])
        scores: dict[str, Score] = {}
        for backend in backends:
            if refusal := refused.get(backend.name):
                scores[backend.name] = Score(refusal=refusal)
            elif backend.name in likely or not any(score.milliseconds for score in scores.values()):
                configs = starting[backend.name]
                if scope == "tune":
                    configs = self._tuned(backend, configs, tokens)
                scores[backend.name] = self.scorer.score(backend.name, configs, "wall", tokens)
        return scores

    def _starting_configs(self, backend: Backend, seed: dict[str, Config]) -> dict[str, Config]:
        """A seed from another version of a kernel may name a configuration that is gone."""
        candidates = self._candidates(backend)
        return {kernel: seed[kernel] if seed.get(kernel) in own else own[0] for kernel, own in candidates.items()}

    def _candidates(self, backend: Backend) -> dict[str, list[Config]]:
        if not backend.candidates:
            return {}
        return backend.candidates(self.problem.variant, architecture(self.problem.device))

    def _tuned(self, backend: Backend, configs: dict[str, Config], tokens: int) -> dict[str, Config]:
        """Find the fastest configuration of one kernel at a time, as their times add up."""
        for kernel, candidates in self._candidates(backend).items():
            self.scorer.compile([(backend.name, configs | {kernel: config}) for config in candidates])
            times = []
            for config in candidates:
                score = self.scorer.score(backend.name, configs | {kernel: config}, "device", tokens)
                self.sweep.append({"backend": backend.name, "kernel": kernel} | dataclasses.asdict(score))
                times.append(score.milliseconds or float("inf"))
            configs = configs | {kernel: candidates[times.index(min(times))]}
        return configs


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
