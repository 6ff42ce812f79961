"""The one place that picks among an op's back ends."""

import contextlib
import dataclasses
import json
import logging
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..tensors import assume_constant_result
from . import cache
from .child import ScorerInChild
from .cpu import checked_on_cpu
from .op import CPU_OPS, OPS, Config, Op, Problem, needs_gradient
from .requirements import architecture, is_nvidia_gpu
from .scoring import Score, TrialInterrupted
from .tables import shipped_configs
from .trial import Choice, Scope, Trial, refusals

logger = logging.getLogger("tvlt_kernels")
_wanted = os.environ.get("TVLT_BACKEND", "auto")
# By op, problem and what was wanted: the choice, and the configurations that it runs with, as JSON.
_choices: dict[tuple[str, Problem, str], tuple[Choice, str]] = {}
_records: dict[int, dict[str, Choice]] = {}
_reported: set[tuple[str, str, int]] = set()  # so that a line is not repeated for each signature


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Override the trial for all threads, with a route or a back end's name. It runs unchecked, wherever it applies.

    Ops that have no back end of that name keep the trial's choice.
    """
    global _wanted
    previous = _wanted
    _wanted = _checked(backend)
    try:
        yield
    finally:
        _wanted = previous


def active_backend() -> str:
    """What `use_backend` or TVLT_BACKEND has asked for, or "auto"."""
    return _wanted


@contextlib.contextmanager
def recorded_choices() -> Iterator[dict[str, Choice]]:
    """Yields {op's name: choice}, which every op that runs inside fills in: with its first choice, or any fallback."""
    record: dict[str, Choice] = {}
    _records[id(record)] = record
    try:
        yield record
    finally:
        del _records[id(record)]


def backend_choices() -> dict[str, Choice]:
    """The back end of every op that has run in this process under the current `use_backend`, with the reason."""
    return {
        f"{(OPS | CPU_OPS)[name].label(problem, with_signature=True)} on {problem.device}": choice
        for (name, problem, wanted), (choice, _configs) in _choices.items()
        if wanted == _wanted
    }


def run(op: Op, variant: Sequence[Any], device: torch.device, dtype: torch.dtype, *arguments: Any) -> Any:
    name, configs = choose(op, variant, device, dtype, *arguments)
    if name == "reference":
        return op.reference(*arguments)
    backend = op.backend(name)
    return backend.run(*arguments, configs) if backend.candidates else backend.run(*arguments)


def choose(
    op: Op, variant: Sequence[Any], device: torch.device, dtype: torch.dtype, *arguments: Any
) -> tuple[str, str]:
    """The name of the back end for these arguments, and its configurations as JSON."""
    # `operator.index` pins a size that torch.compile would otherwise leave symbolic.
    pinned = tuple(part if isinstance(part, str) else operator.index(part) for part in variant)
    is_inference = False
    signature: tuple = ()
    if device.type == "cuda":
        is_inference = op.has_backward and not needs_gradient(arguments)
        if op.completed is not None:
            signature = tuple([each.dtype if isinstance(each, torch.Tensor) else None for each in arguments])
    return _chosen(op.name, _wanted, pinned, device, dtype, is_inference, signature)


def tried(op: Op, problem: Problem, scope: Scope = "likely") -> Choice:
    """The outcome of the trial on this GPU, or why there can be none. A first use takes it from disk if it can."""
    if op.name in CPU_OPS:
        return checked_on_cpu(op, problem)
    if not is_nvidia_gpu(problem.device):
        return Choice("reference", "reference", "the kernels need an NVIDIA GPU of sm_80 or later")
    refused = refusals(op, problem)
    if all(refused.values()):
        reason = "; ".join(f"{name} cannot run: {refusal}" for name, refusal in refused.items())
        return Choice("reference", "reference", reason)
    card = torch.cuda.get_device_name(problem.device)
    label = op.label(problem, with_signature=True)
    path = cache.outcome_path(card, label, is_surveyed=scope != "likely")

    def remembered() -> Choice | None:
        for choice in map(cache.stored, (cache.outcome_path(card, label, is_surveyed=True), path)):
            # Installing a library or a compiler changes who may take part, and so calls for a new trial.
            if choice and all(choice.scores.get(name, Score()).refusal == refused[name] for name in refused):
                return choice
        return None

    if scope == "likely" and (choice := remembered()):
        return choice
    # The child must have the GPU to itself. This comes before the lock, as it may wait for another rank.
    torch.cuda.synchronize(problem.device)
    torch.cuda.empty_cache()
    with cache.locked(path):
        if scope == "likely" and (choice := remembered()):
            return choice
        logger.info("Compiling, checking and timing %s", op.label(problem))
        try:
            with ScorerInChild(op, problem) as scorer:
                choice = Trial(scorer).run(_seeds(op, problem, card), scope)
        except TrialInterrupted as error:
            unchecked = _first_able(op, problem, "library", f"{error}; run `tvlt-fast doctor` once that is fixed")
            return dataclasses.replace(unchecked, shortfall=str(error))
        if not choice.shortfall:
            cache.store(path, choice)
        return choice


def _seeds(op: Op, problem: Problem, card: str) -> dict[str, dict[str, Config]]:
    """The configurations that `tune` found on this machine, or else those that ship for this GPU."""
    label = op.label(Problem(problem.variant, problem.device, problem.dtype))
    seeds = shipped_configs(card, architecture(problem.device), label)
    if surveyed := cache.stored(cache.outcome_path(card, label, is_surveyed=True)):
        seeds |= {name: score.configs for name, score in surveyed.scores.items() if score.configs}
    return seeds


def _checked(wanted: str) -> str:
    names = sorted({backend.name for op in (OPS | CPU_OPS).values() for backend in op.backends})
    allowed = ["auto", "kernel", "library", "reference", *names]
    if wanted not in allowed:
        raise ValueError(f"the back end (TVLT_BACKEND) must be one of {', '.join(allowed)}, not {wanted!r}")
    return wanted


def _first_able(op: Op, problem: Problem, wanted: str, reason: str) -> Choice:
    """The first back end of the wanted name or route that takes the problem, or else the reference."""
    refused = refusals(op, problem)
    reasons = []
    for backend in op.backends:
        if wanted in (backend.name, backend.route):
            if refused[backend.name] is None:
                return Choice(backend.name, backend.route, reason)
            reasons.append(f"{backend.name} cannot run: {refused[backend.name]}")
    return Choice("reference", "reference", "; ".join([reason, *reasons]))


def _decide(op: Op, problem: Problem, wanted: str) -> Choice:
    if _checked(wanted) == "kernel" and all(backend.route != "kernel" for backend in op.backends):
        return _first_able(op, problem, "library", "a kernel was asked for, and this op is a library call")
    is_route = wanted in ("kernel", "library", "reference")
    if is_route or any(backend.name == wanted for backend in op.backends):
        return _first_able(op, problem, wanted, f"{wanted} was asked for")
    if problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{op.name} must run once before it is captured in a CUDA graph")
    return tried(op, problem)


def _report(op: Op, problem: Problem, choice: Choice, wanted: str) -> None:
    """Warn of a fallback: the reference, or a replacement for a kernel that failed. A library may also just win."""
    kernels = [choice.scores.get(backend.name, Score()) for backend in op.backends if backend.route == "kernel"]
    won_fairly = choice.route != "reference" and not any(score.fault for score in kernels) and not choice.shortfall
    is_expected = won_fairly or wanted in (choice.route, choice.backend)
    level = logging.INFO if is_expected else logging.WARNING
    if (op.label(problem), choice.backend, level) not in _reported:
        _reported.add((op.label(problem), choice.backend, level))
        logger.log(level, "%s runs on %s: %s", op.label(problem), choice.backend, choice.reason)


@assume_constant_result
def _chosen(name: str, wanted: str, *fields: Any) -> tuple[str, str]:
    problem = Problem(*fields)
    key = name, problem, wanted
    if key not in _choices:
        op = (OPS | CPU_OPS)[name]
        choice = _decide(op, problem, wanted)
        if choice.backend in choice.scores:
            configs = choice.scores[choice.backend].configs
        else:
            configs = op.backend(choice.backend).default_configs(problem.variant, architecture(problem.device))
        _choices[key] = choice, json.dumps(configs)
        if problem.device.type == "cuda":
            _report(op, problem, choice, wanted)
    choice, encoded = _choices[key]
    for record in list(_records.values()):
        if name not in record or choice.route == "reference":
            record[name] = choice
    return choice.backend, encoded
