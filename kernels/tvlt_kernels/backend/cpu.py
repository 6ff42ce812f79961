"""The check that a CPU kernel must pass before it is used. It takes milliseconds, so it is not kept on disk."""

import logging

import torch

from .measure import Accuracy
from .op import Draw, Op, Problem
from .scoring import Score
from .trial import Choice, refusals

logger = logging.getLogger("tvlt_kernels")


def checked_on_cpu(op: Op, problem: Problem) -> Choice:
    """Choose the op's one kernel if it can run here and matches the reference, and else the reference."""
    name = op.backends[0].name
    refusal = refusals(op, problem)[name]
    if refusal:
        return Choice("reference", "reference", f"{name} cannot run: {refusal}", {name: Score(refusal=refusal)})
    with torch.autocast("cpu", enabled=False):
        examples = op.examples(Draw("cpu", problem.dtype), problem.variant, op.checked_tokens)
        share = max(Accuracy(op, arguments).share_used(op.observed(op.backends[0].run)) for arguments in examples)
    if share <= 1:
        return Choice(name, "kernel", "it matches the reference", {name: Score(error_share=share)})
    fault = f"its error is {share:.3g} times what is allowed"
    logger.warning("%s runs on its reference, as %s failed its check: %s", op.name, name, fault)
    scores = {name: Score(error_share=share, fault=fault)}
    return Choice("reference", "reference", f"{name} failed its check: {fault}", scores)
