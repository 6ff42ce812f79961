"""Scoring a model on held-out rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..data.sources.manifest import Manifest
from ..errors import DataError
from ..ranks import Ranks, init_distributed
from ..recipes.recipe import Recipe
from ..runs.row_record import refuse_unequal_data
from ..runs.scored_rows import choose_rows
from ..tasks import Evaluation, Task
from .loading import Source, Weights, inferring, load
from .rows import Rows, check_labels


@dataclasses.dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    scored: int
    skipped: list[tuple[str, str]]  # each row that could not be read: its file, and why
    submission: list[dict[str, Any]]  # for an evaluation server, where the task has one and the rows have ids
    pictures: dict[str, Tensor]
    split: str = "val"  # or "test", "train" or "all"
    training_rows: int | None = 0  # how many of the rows show a video that the run trained on; None if unknown
    per_class: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each one's label, support and metrics
    confusion: Tensor | None = None  # counts of rows, by their true class and then their predicted one
    chance: dict[str, float] = dataclasses.field(default_factory=dict)  # for some metrics, what guessing scores


def score(
    task: Task, recipe: Recipe, manifest: Manifest, ranks: Ranks, measure: Callable[[Rows], Evaluation]
) -> Scores:
    """`measure` is the task's `validate` or its `score`."""
    rows = Rows(task, recipe, manifest, ranks)
    with inferring(task.model, recipe, ranks.device):
        evaluation = measure(rows)
        pictures = task.pictures(rows.first_batch) if rows.first_batch else {}
    skipped = [failure for part in ranks.gather(rows.skipped) for failure in part]
    if len(skipped) == len(manifest):
        raise DataError(f"{manifest.name}: no row to be scored is readable, such as {': '.join(skipped[0])}")
    return Scores(
        evaluation.metrics,
        len(manifest) - len(skipped),
        skipped,
        evaluation.submission,
        pictures,
        per_class=evaluation.per_class,
        confusion=evaluation.confusion,
        chance=evaluation.chance,
    )


def evaluate(run: Weights, data: Source, split: str | None = None, **overrides: Any) -> Scores:
    """What `tvlt-fast eval` does. Keywords override the run's recipe fields, or give its `recipe`."""
    loaded = load(run, overrides)
    task = loaded.task
    origin = task.model.origin
    chosen = choose_rows(origin and origin.path, data, split)
    rows = chosen.rows
    check_labels(task, rows, training=False)
    with init_distributed(loaded.device.type) as ranks:
        ranks = dataclasses.replace(ranks, device=loaded.device)
        refuse_unequal_data(rows, ranks)
        scores = score(task, loaded.recipe, rows, ranks, task.score)
    if not scores.metrics and not scores.submission:
        raise DataError(f"{rows.name} has neither answers to score nor a question_id column; use `tvlt-fast predict`")
    chosen.announce()
    return dataclasses.replace(scores, split=chosen.split, training_rows=chosen.training_rows)
