"""Scoring a model on held-out rows, each counted once however many ranks share them."""

import dataclasses
import os

import torch
from torch import Tensor

from ..data.loader import load_batches
from ..data.manifest import Manifest
from ..data.sampling import share_out
from ..data.source import open_source, rows_to_score
from ..errors import DataError, WeightsError
from ..models import weights
from ..tasks import Task
from .micro_batch import micro_batch_for
from .ranks import Ranks, joined
from .recipes import Recipe
from .step import autocast, count_terms, means_of

SEED = 0  # the same masks and negatives for every run, so that their scores compare


@dataclasses.dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    scored: int
    skipped: list[tuple[str, str]]  # each row that could not be read: its file, and why
    pictures: dict[str, Tensor]


@torch.no_grad()
def score(task: Task, recipe: Recipe, rows: Manifest, ranks: Ranks) -> Scores:
    settings = recipe.training
    spans = share_out(range(len(rows)), ranks.rank, ranks.count, micro_batch_for(recipe, task, ranks.device))
    workers = min(ranks.loader_workers(settings.workers), len(spans))
    sums = torch.zeros(len(task.weights), dtype=torch.float64, device=ranks.device)
    counts, skipped = count_terms(task, []), []
    pictures: dict[str, Tensor] = {}
    for batch in load_batches(
        rows, spans, recipe.clips, seed=SEED, training=False, workers=workers, device=ranks.device
    ):
        skipped += batch.skipped
        if not batch.clips:
            continue
        counts += count_terms(task, [batch])
        batch = batch.to(ranks.device)
        with autocast(settings.precision, ranks.device):
            for forward in task.passes(batch):
                for term, total in forward().items():
                    sums[list(task.weights).index(term)] += total
            pictures = pictures or task.pictures(batch)
    skipped = [each for part in ranks.gather(skipped) for each in part]
    if len(skipped) == len(rows):
        raise DataError(f"{rows.name}: no held-out row is readable, such as {': '.join(skipped[0])}")
    return Scores(means_of(task, ranks.sum_(sums), ranks.sum_(counts)), len(rows) - len(skipped), skipped, pictures)


def recipe_of(source: str | os.PathLike, **overrides: object) -> Recipe:
    """The recipe that a run or one of its checkpoints was trained with."""
    if (fields := weights.read(source).document.get("recipe")) is None:
        raise WeightsError(f"{source} was not written by `tvlt-fast train`, so it has no task to be scored on")
    return Recipe.of(fields | {"device": "auto", "workers": -1} | overrides)


def evaluate(run: str | os.PathLike, data: str | os.PathLike, split: str | None = None, **overrides: object) -> Scores:
    """What `tvlt-fast eval` does. Keywords override the run's recipe fields, such as `micro_batch`."""
    recipe = recipe_of(run, **overrides)
    with joined(recipe.training.device) as ranks:
        task = recipe.build_task(os.fspath(run))
        task.model.to(ranks.device)
        return score(task, recipe, rows_to_score(open_source(data), split), ranks)
