"""The trial for every op of the base model at once, as `doctor` and `tune` show it."""

from collections.abc import Iterator

import torch

from .choice import tried
from .op import OPS, Op, Problem
from .trial import Choice


def base_problems(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Op, Problem]]:
    """By label."""
    problems = [
        (op, Problem(variant, device, op.dtype or dtype)) for op in OPS.values() for variant in op.base_variants
    ]
    return {op.label(problem.variant, problem.dtype): (op, problem) for op, problem in problems}


def survey(device: torch.device, dtype: torch.dtype, tune: bool = False) -> Iterator[tuple[str, Op, Choice]]:
    """Run each trial anew and store its outcome. Without `tune`, configurations that were tuned before are kept."""
    for label, (op, problem) in base_problems(device, dtype).items():
        yield label, op, tried(op, problem, refresh=True, tune=tune)
