"""Scoring a model on held-out rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..batch import Batch
from ..data.sources.manifest import Manifest
from ..errors import DataError, OutOfMemory, SettingError
from ..ranks import Ranks, init_distributed
from ..recipes.recipe import Recipe
from ..runs.row_record import refuse_unequal_data
from ..runs.scored_rows import choose_rows
from ..tasks import Evaluation, Task
from ..tasks.matching import MatchRanker
from ..tasks.projection import projector_for
from ..tasks.ranking import Shortlist, recall
from .loading import Loaded, Source, Weights, inferring, load
from .rows import Rows, check_labels, halved
from .speed import SlowJobHint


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
    micro_batch: int = 0  # on which a contrastive loss depends


def score(
    task: Task, recipe: Recipe, manifest: Manifest, ranks: Ranks, measure: Callable[[Rows], Evaluation]
) -> Scores:
    """Score a manifest's rows by `measure`, which is the task's `validate` or its `score`."""
    while True:
        rows = Rows(task, recipe, manifest, ranks)
        try:
            with inferring(task.model, recipe, ranks.device):
                evaluation = measure(rows)
                pictures = task.pictures(rows.first_batch) if rows.first_batch else {}
            break
        except OutOfMemory:  # in a task that takes whole batches, which `rows` cannot cut up
            if rows.micro_batch == 1 or ranks.world_size > 1:  # the other ranks may be waiting in a collective
                raise
            training = dataclasses.replace(recipe.training, micro_batch=halved(rows.micro_batch))
            recipe = dataclasses.replace(recipe, training=training)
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
        micro_batch=rows.micro_batch,
    )


def evaluate(
    run: Weights, data: Source, split: str | None = None, *, rerank: int | None = None, **overrides: Any
) -> Scores:
    """Score a run, as `tvlt-fast eval` does. Other keywords override the run's recipe fields, or give its `recipe`.

    With `rerank`, the scores are recall as an index would have it: by the vectors' cosines, and for each query's
    best so many, by the joint model.
    """
    loaded = load(run, overrides)
    task = loaded.task
    measure = task.score if rerank is None else _reranked_recall(loaded, rerank)
    origin = task.model.origin
    chosen = choose_rows(origin and origin.path, data, split)
    rows = chosen.rows
    check_labels(task, rows, training=False)
    hint = SlowJobHint(task.model, loaded.recipe.training.precision, loaded.device)
    with init_distributed(loaded.device.type) as ranks:
        ranks = dataclasses.replace(ranks, device=loaded.device)
        refuse_unequal_data(rows, ranks)
        scores = score(task, loaded.recipe, rows, ranks, measure)
    if not scores.metrics and not scores.submission:
        raise DataError(f"{rows.name} has neither answers to score nor a question_id column; use `tvlt-fast predict`")
    chosen.announce()
    hint.check()
    return dataclasses.replace(scores, split=chosen.split, training_rows=chosen.training_rows)


def _reranked_recall(loaded: Loaded, length: int) -> Callable[[Rows], Evaluation]:
    ranker = loaded.task.ranker
    if length < 0 or not isinstance(ranker, MatchRanker):
        raise SettingError("rerank must be 0 or more, and needs a TVLT that was trained for matching")
    projector = projector_for(loaded.task.model, loaded.name, loaded.recipe.clips.num_frames)

    def vectors(batch: Batch) -> tuple[Tensor, Tensor]:
        found = projector.vectors(batch)
        queries = (
            projector.text_vectors([clip.text for clip in batch.clips]) if projector.reads_text else found["sound"]
        )
        return queries, found["video"]

    return lambda rows: Evaluation(
        recall(ranker, rows.clips(), rows.ranks, rows.micro_batch, Shortlist(vectors, length))
    )
