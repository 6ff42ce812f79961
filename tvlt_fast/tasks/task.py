"""A task is a model, a list of objectives and an evaluator. See docs/architecture.md."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ..batch import Batch, Cells, ClipInfo, ClipSettings, Needs
from ..errors import TvltError
from ..ranks import Ranks
from ..settings import Settings
from .ranking import Ranker

# One forward pass, giving sums by term. Its backward runs before the next begins, which lowers peak memory.
Pass = Callable[[], dict[str, Tensor]]
Answer = dict[str, Any]
Features = dict[str, Tensor]  # rows in the clips' order, so that those of two batches can be concatenated


class Rows(Protocol):
    """This rank's share of the rows to be scored. Each is given once, or not at all if it cannot be read."""

    ranks: Ranks
    micro_batch: int

    def clips(self) -> Iterator[Batch]:
        """Each row's central window, on the device."""

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        """For each row, the mean of `function` over its consecutive windows, weighted by duration, on the host."""


class Objective:
    """Some terms of the loss. A subclass gives `loss_weights`, and either `losses` or `passes`.

    A term, such as a loss or a count of right answers, is reported as a sum. The trainer divides it by its count
    over the whole step, so the update does not depend on micro-batches or ranks.
    """

    loss_weights: dict[str, float]  # by term; 0 for one that is only reported
    chance: Mapping[str, float] = MappingProxyType({})  # what guessing scores, for the terms that are accuracies
    contrasts_clips = False  # each clip's loss depends on all the others of its step

    def for_rows(self, rows: Callable[[], Iterable[Cells]]) -> Self:
        """The objective to train with, for one that depends on all the training rows, as class weights do."""
        return self

    def counts(self, batch: Batch) -> dict[str, int]:
        """How many items each term sums over: by default, one a clip. It must not read the batch's tensors."""
        return dict.fromkeys(self.loss_weights, len(batch.clips))

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        """Each term's sum. `ranks` are those whose clips a contrastive loss may gather."""
        raise NotImplementedError(f"{type(self).__name__} must define losses or passes")

    def passes(self, batch: Batch, ranks: Ranks) -> list[Pass]:
        return [functools.partial(self.losses, batch, ranks)]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """uint8 [3, height, width] pictures that show how the model is doing."""
        return {}


class ContrastiveObjective(Objective):
    """One whose clips meet only in `contrast`, so that the trainer can accumulate it by gradient caching."""

    contrasts_clips = True
    # About how many bytes of bf16 activations a clip takes, over its pixels times the model's width and depth.
    activation_factor: float

    def encode(self, batch: Batch) -> tuple[Features, dict[str, Tensor]]:
        """The features, and the sums of any terms that contrast nothing. No clip may affect another's."""
        raise NotImplementedError(f"{type(self).__name__} must define encode")

    def features(self, batch: Batch) -> Features:
        """Those of `encode`. An override may skip its later work, but must draw the same dropout until then."""
        return self.encode(batch)[0]

    def contrast(self, features: Features, ranks: Ranks) -> dict[str, Tensor]:
        """The other terms' sums, from all of this rank's features. It runs once a step, so batch norms belong here."""
        raise NotImplementedError(f"{type(self).__name__} must define contrast")

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        features, sums = self.encode(batch)
        sums |= self.contrast(features, ranks)
        return {term: sums[term] for term in self.loss_weights}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    submission: list[Answer] = dataclasses.field(default_factory=list)  # for an evaluation server
    per_class: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each one's label, support and metrics
    confusion: Tensor | None = None  # counts of rows, by their true class and then their predicted one
    chance: dict[str, float] = dataclasses.field(default_factory=dict)  # for some metrics, what guessing scores


class Evaluator:
    """How a task is scored, and what it predicts. This one reports the objectives' own terms."""

    metric = "loss"  # what `validate` gives that `best` follows; of any other than the loss, higher is better

    def check_rows(self, rows: Iterable[Cells], training: bool) -> Iterator[str | None]:
        """For each row, what is wrong with its labels. A task without labels need not look at any."""
        return iter(())

    def validate(self, task: "Task", rows: Rows) -> Evaluation:
        """What is logged at each checkpoint; it includes the loss."""
        terms = list(task.loss_weights)
        sums = torch.zeros(len(terms), dtype=torch.float64, device=rows.ranks.device)
        counts = task.count_terms([])
        for batch in rows.clips():
            counts += task.count_terms([batch])
            for forward in task.passes(batch):  # ranks do not keep in step here, so each contrasts its own clips
                for term, total in forward().items():
                    sums[terms.index(term)] += total
        # On the host, where a signal can end the wait for a rank that has left.
        means = task.means_of(rows.ranks.sum_(sums.cpu()), rows.ranks.sum_(counts))
        return Evaluation(means, chance={term: level for term, level in task.chance.items() if term in means})

    def score(self, task: "Task", rows: Rows) -> Evaluation:
        """What `tvlt-fast eval` reports."""
        return self.validate(task, rows)

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        raise TvltError("this run's task makes no predictions; fine-tune it, or use `tvlt-fast embed`")


@dataclasses.dataclass(frozen=True)
class Task:
    model: Any
    objectives: Sequence[Objective]
    evaluator: Evaluator = dataclasses.field(default_factory=Evaluator)
    needs: Needs = dataclasses.field(default_factory=Needs)  # what the loader reads
    ranker: Ranker | None = None  # for `search`, if the task scores queries against clips
    idle_parts: tuple[str, ...] = ()  # prefixes of the parameters that it never uses, which weights may therefore lack

    def __post_init__(self) -> None:
        terms = [term for objective in self.objectives for term in objective.loss_weights]
        if len(set(terms)) < len(terms) or "loss" in terms:
            raise ValueError(f'each term needs a name of its own, and "loss" is their weighted sum; got {terms}')
        if not any(self.loss_weights.values()):
            raise ValueError("a task needs an objective with a term whose weight is not 0")

    @functools.cached_property
    def loss_weights(self) -> dict[str, float]:
        return {term: weight for objective in self.objectives for term, weight in objective.loss_weights.items()}

    @property
    def chance(self) -> dict[str, float]:
        return {term: level for objective in self.objectives for term, level in objective.chance.items()}

    @property
    def contrasts_clips(self) -> bool:
        return any(objective.contrasts_clips for objective in self.objectives)

    @property
    def can_cache_gradients(self) -> bool:
        contrasting = [objective for objective in self.objectives if objective.contrasts_clips]
        return bool(contrasting) and all(isinstance(objective, ContrastiveObjective) for objective in contrasting)

    @property
    def counts_every_clip(self) -> bool:
        """Whether each term has one item a clip, so that its count is known without reading any file."""
        return all(type(objective).counts is Objective.counts for objective in self.objectives)

    def for_rows(self, rows: Callable[[], Iterable[Cells]]) -> Self:
        return dataclasses.replace(self, objectives=[objective.for_rows(rows) for objective in self.objectives])

    def counts(self, batch: Batch) -> dict[str, int]:
        return {term: count for objective in self.objectives for term, count in objective.counts(batch).items()}

    def passes(self, batch: Batch, ranks: Ranks | None = None) -> list[Pass]:
        """`ranks` are those that share the step; by default this one is alone."""
        ranks = ranks or Ranks(batch.video.device)
        return [forward for objective in self.objectives for forward in objective.passes(batch, ranks)]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        return {name: picture for objective in self.objectives for name, picture in objective.pictures(batch).items()}

    def count_terms(self, batches: Iterable[Batch]) -> Tensor:
        """The items that each term sums over, in the order of `loss_weights`, on the host."""
        by_batch = [self.counts(batch) for batch in batches if batch.clips]
        totals = [sum(counts[term] for counts in by_batch) for term in self.loss_weights]
        return torch.tensor(totals, dtype=torch.float64)

    def means_of(self, sums: Tensor, counts: Tensor) -> dict[str, float]:
        """Each term that has any items, and the loss. Waits for the device."""
        weights = self.loss_weights
        rows = zip(weights, sums.tolist(), counts.tolist(), strict=True)
        means = {term: total / count for term, total, count in rows if count}
        return {"loss": sum(weights[term] * mean for term, mean in means.items() if weights[term])} | means

    def check_rows(self, rows: Iterable[Cells], training: bool) -> Iterator[str | None]:
        return self.evaluator.check_rows(rows, training)

    def validate(self, rows: Rows) -> Evaluation:
        return self.evaluator.validate(self, rows)

    def score(self, rows: Rows) -> Evaluation:
        return self.evaluator.score(self, rows)

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        return self.evaluator.predict(rows)


def _no_labels(_settings: Any, _rows: Iterable[Cells]) -> list[str]:
    return []


def _no_fields(_settings: Any, _rows: Iterable[Cells]) -> dict[str, Any]:
    return {}


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What a recipe needs to know of a task before there is a model."""

    build: Callable[[Any, Any, ClipSettings], Task]  # from the model, the settings and the clips' settings
    settings_class: type[Settings] = Settings  # its fields become the recipe's
    models: tuple[str, ...] = ("tvlt",)  # the first is the default
    # From the settings and the training rows, the names of the classifier's outputs.
    labels_of: Callable[[Any, Iterable[Cells]], list[str]] = _no_labels
    classes_of: Callable[[Cells], list[str]] | None = None  # a row's, so that a hold-out can have them all
    # From the settings and the distinct rows, values for the fields that the user has not given.
    fields_from: Callable[[Any, Iterable[Cells]], dict[str, Any]] = _no_fields


def gather_means(records: list[dict[str, float]], ranks: Ranks) -> dict[str, float]:
    """Each name's mean over all ranks' records that have it."""
    records = [record for part in ranks.gather(records) for record in part]
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record[name] for record in records if name in record] for name in names}
    return {name: sum(column) / len(column) for name, column in columns.items()}
