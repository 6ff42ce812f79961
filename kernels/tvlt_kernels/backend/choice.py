"""The one place that picks among an op's back ends."""

import contextlib
import json
import logging
import operator
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..tensors import assume_constant_result
from .cache import cache_folder, remembered
from .cpu import checked_on_cpu
from .op import CPU_OPS, OPS, Op, Problem, Variant
from .requirements import architecture, needs_gpu
from .tables import shipped_configs
from .trial import Choice, Trial, TrialInterrupted, refusals

logger = logging.getLogger("tvlt_kernels")
_wanted = os.environ.get("TVLT_BACKEND", "auto")
# By op, problem and what was wanted: the choice, and the configurations that it runs with, as JSON.
_choices: dict[tuple[str, Problem, str], tuple[Choice, str]] = {}
_records: dict[int, dict[str, Choice]] = {}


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
        f"{(OPS | CPU_OPS)[name].label(problem.variant, problem.dtype)} on {problem.device}": choice
        for (name, problem, wanted), (choice, _configs) in _choices.items()
        if wanted == _wanted
    }


def run(op: Op, variant: Sequence[Any], device: torch.device, dtype: torch.dtype, *arguments: Any) -> Any:
    name, configs = choose(op, variant, device, dtype)
    if name == "reference":
        return op.reference(*arguments)
    backend = op.backend(name)
    return backend.run(*arguments, configs) if backend.candidates else backend.run(*arguments)


def choose(op: Op, variant: Sequence[Any], device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The back end's name, and its configurations as JSON."""
    # `operator.index` pins a size that torch.compile would otherwise leave symbolic.
    pinned = tuple(part if isinstance(part, str) else operator.index(part) for part in variant)
    return _chosen(op.name, pinned, device, dtype, _wanted)


def tried(op: Op, problem: Problem, refresh: bool = False, tune: bool = False) -> Choice:
    """The outcome of the trial on this card, from disk unless `refresh`; or why there can be no trial."""
    if op.name in CPU_OPS:
        return checked_on_cpu(op, problem)
    if needs_gpu(problem):
        return Choice("reference", "reference", "the kernels need an NVIDIA GPU of sm_80 or later")
    label = op.label(problem.variant, problem.dtype)
    card = torch.cuda.get_device_name(problem.device)
    refused = refusals(op, problem)
    if all(refused.values()):
        reason = "; ".join(f"{name} cannot run: {refusal}" for name, refusal in refused.items())
        return Choice("reference", "reference", reason)

    def on_this_card(seeds: dict) -> Choice:
        # The caller may be inside a backward, and hold the one thread that autograd has for this device.
        with torch.cuda.device(problem.device), torch.autograd.set_multithreading_enabled(False):
            return Trial(op, problem).run(seeds, tune)

    def decide(stored: Choice | None) -> Choice:
        # Installing a library or a compiler changes who may take part, and so calls for a new trial.
        if stored and not refresh and all(stored.scores[name].refusal == refused[name] for name in refused):
            return stored
        logger.info("Trying the back ends of %s on this card", label)
        seeds = shipped_configs(card, architecture(problem.device), label)
        seeds |= {name: score.configs for name, score in stored.scores.items() if score.configs} if stored else {}
        # A new thread is free of the caller's autocast, no_grad, inference mode and saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(on_this_card, seeds).result()

    try:
        return remembered(cache_folder(card) / f"{label}.json", decide)
    except TrialInterrupted as error:
        return _first_able(op, problem, "library", f"{error}; run `tvlt-fast doctor` once that is mended")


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
    """A library that won its race is no fallback; the reference, or a stand-in for a kernel that failed, is."""
    kernels = [choice.scores.get(backend.name) for backend in op.backends if backend.route == "kernel"]
    won_fairly = choice.route == "library" and all(score and not score.fault for score in kernels)
    is_expected = choice.route == "kernel" or won_fairly or wanted in (choice.route, choice.backend)
    level = logging.INFO if is_expected else logging.WARNING
    logger.log(level, "%s runs on %s: %s", op.label(problem.variant, problem.dtype), choice.backend, choice.reason)


@assume_constant_result
def _chosen(name: str, variant: Variant, device: torch.device, dtype: torch.dtype, wanted: str) -> tuple[str, str]:
    problem = Problem(variant, device, dtype)
    key = name, problem, wanted
    if key not in _choices:
        op = (OPS | CPU_OPS)[name]
        choice = _decide(op, problem, wanted)
        if choice.backend in choice.scores:
            configs = choice.scores[choice.backend].configs
        else:
            configs = op.backend(choice.backend).default_configs(variant, architecture(device))
        _choices[key] = choice, json.dumps(configs)
        if device.type == "cuda":
            _report(op, problem, choice, wanted)
    choice, encoded = _choices[key]
    for record in list(_records.values()):
        if name not in record or choice.route == "reference":
            record[name] = choice
    return choice.backend, encoded
