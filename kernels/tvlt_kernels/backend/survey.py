"""The trial for every op of the base model at once, as `doctor` and `tune` show it."""

from collections.abc import Iterator

import torch

from .cache import forget_first_uses
from .choice import tried
from .op import CPU_OPS, OPS, Op, Problem
from .trial import Choice


def base_problems(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Op, Problem]]:
    """By label."""
    problems = [
        (op, Problem(variant, device, op.dtype or dtype)) for op in OPS.values() for variant in op.base_variants
    ]
    return {op.label(problem): (op, problem) for op, problem in problems}


def survey(device: torch.device, dtype: torch.dtype, tune: bool = False) -> Iterator[tuple[str, Op, Choice]]:
    """Run each trial anew and store its outcome. Without `tune`, configurations that were tuned before are kept.

    The outcomes of first uses are dropped, so that each call has a new trial, which starts from these.
    """
    if device.type == "cuda":
        forget_first_uses(torch.cuda.get_device_name(device))
    for label, (op, problem) in base_problems(device, dtype).items():
        yield label, op, tried(op, problem, "tune" if tune else "all")
    for op in () if tune else CPU_OPS.values():
        for variant in op.base_variants:
            problem = Problem(variant, torch.device("cpu"), torch.float32)
            yield op.label(problem), op, tried(op, problem)
