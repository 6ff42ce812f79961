"""Telling the user how a run is doing: its scores beside chance."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from ..inference.evaluate import Scores
from ..recipes.training_settings import TrainSettings
from ..tasks import Task

logger = logging.getLogger("tvlt_fast")


def describe(values: Mapping[str, float], metric: str, chance: Mapping[str, float]) -> str:
    """Format the loss, the task's `metric`, and each accuracy that has a chance level."""
    parts = []
    for name in dict.fromkeys(["loss", metric, *chance]):
        if name in values:
            beside = f" (chance {chance[name]:.3f})" if name in chance else ""
            parts.append(f"{name} {values[name]:.4f}{beside}")
    return "  ".join(parts)


def is_at_chance(value: float, chance: float, rows: int) -> bool:
    """Say whether a score is within two standard errors of guessing, and nearer to that than to a perfect score."""
    margin = min(2 * math.sqrt(chance * (1 - chance) / rows), (1 - chance) / 2)
    return chance < 1 and value <= chance + margin


def announce(scores: Scores, task: Task, settings: TrainSettings) -> None:
    """Log the final weights' scores, and warn if guessing would do as well."""
    rows = f"{scores.scored} {'training' if scores.split == 'train' else 'validation'} rows"
    logger.info("Finished. On %s: %s", rows, describe(scores.metrics, task.evaluator.metric, scores.chance))
    levels = {name: level for name, level in scores.chance.items() if name in scores.metrics}
    unlearned = [name for name, level in levels.items() if is_at_chance(scores.metrics[name], level, scores.scored)]
    if unlearned:
        start = "" if settings.init else "start from pretrained weights with --init, "
        logger.warning(
            "The run ends at chance: on %s, guessing could give the same %s. Train for more --steps or --epochs, "
            "%stry a third or three times the --learning-rate, or see docs/training.md#when-a-run-ends-at-chance",
            rows,
            " and ".join(unlearned),
            start,
        )


def say_why_stopped(step: int, settings: TrainSettings, best: Path) -> None:
    if step < settings.steps:
        logger.info(
            "Stopping at step %d, as the last --patience %d validations were no better", step, settings.patience
        )
    logger.info("The final weights are the best ones, %s", best)
