"""Scoring a model on held-out rows."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..data.manifest import Manifest
from ..data.source import open_source
from ..errors import DataError, WeightsError
from ..models import weights
from ..ranks import Ranks, init_distributed
from ..recipes.recipe import Recipe, migrated
from ..recipes.runtime import autocast
from ..tasks import Evaluation, Task
from .rows import Rows, check_labels
from .scored_rows import choose_rows


@dataclasses.dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    scored: int
    skipped: list[tuple[str, str]]  # each row that could not be read: its file, and why
    submission: list[dict[str, Any]]  # for an evaluation server, where the task has one and the rows have ids
    pictures: dict[str, Tensor]
    split: str = "val"  # or "test", "train" or "all"
    training_rows: int | None = 0  # how many of the rows show a video that the run trained on; None if unknown


@contextlib.contextmanager
def inferring(task: Task, recipe: Recipe, device: torch.device) -> Iterator[None]:
    was_training = task.model.training
    task.model.to(device).eval()
    try:
        with torch.no_grad(), autocast(recipe.training.precision, device):
            yield
    finally:
        task.model.train(was_training)


def score(
    task: Task, recipe: Recipe, manifest: Manifest, ranks: Ranks, measure: Callable[[Rows], Evaluation]
) -> Scores:
    """`measure` is the task's `validate` or its `score`."""
    rows = Rows(task, recipe, manifest, ranks)
    with inferring(task, recipe, ranks.device):
        evaluation = measure(rows)
        pictures = task.pictures(rows.first_batch) if rows.first_batch else {}
    skipped = [each for part in ranks.gather(rows.skipped) for each in part]
    if len(skipped) == len(manifest):
        raise DataError(f"{manifest.name}: no row to be scored is readable, such as {': '.join(skipped[0])}")
    return Scores(evaluation.metrics, len(manifest) - len(skipped), skipped, evaluation.submission, pictures)


def trained(source: str | os.PathLike, recipe: str | None = None, **overrides: Any) -> tuple[Recipe, Task]:
    """The recipe that these weights were trained with, or the named one, and its task on them."""
    if recipe is not None:
        chosen = Recipe.load(recipe, **overrides)
    elif (fields := weights.read(source).document.get("recipe")) is not None:
        chosen = Recipe.of(migrated(fields) | {"device": "auto", "workers": -1} | overrides)
    else:
        raise WeightsError(f"{source} was not written by `tvlt-fast train`; name its task with --recipe")
    task = chosen.load_task(os.fspath(source))
    if missing := [name for name in task.model.load_report.missing if not name.startswith(task.idle_parts)]:
        raise WeightsError(f"{source} has no trained {missing[0]}, so its results would be random; train it first")
    return chosen, task


def evaluate(run: str | os.PathLike, data: str | os.PathLike, split: str | None = None, **overrides: Any) -> Scores:
    """What `tvlt-fast eval` does. Keywords override the run's recipe fields, or give its `recipe`."""
    recipe, task = trained(run, **overrides)
    chosen = choose_rows(run, open_source(data), split)
    rows = chosen.rows
    check_labels(task, rows, training=False)
    with init_distributed(recipe.training.device) as ranks:
        scores = score(task, recipe, rows, ranks, task.score)
    if not scores.metrics and not scores.submission:
        raise DataError(f"{rows.name} has neither answers to score nor a question_id column; use `tvlt-fast predict`")
    chosen.announce()
    return dataclasses.replace(scores, split=chosen.split, training_rows=chosen.training_rows)
