"""What all tasks with labels share: a vector of logits for each clip, a loss on it, and metrics for each row."""

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, Cells, ClipInfo, Needs
from ...errors import SettingError, WeightsError
from ...models.base import Model
from ...models.tvlt import Tvlt
from ...ranks import Ranks
from ...settings import Settings, setting
from ..inputs import classifier_logits, needs_of
from ..task import Answer, Evaluation, Evaluator, Objective, Rows, Task, gather_means

Logits = Callable[[Batch], Tensor]  # float32 [clips, outputs]


class BadLabel(ValueError):
    """What is wrong with a row. The trainer adds which row it is."""


class Unlabelled(BadLabel):
    pass


@dataclasses.dataclass(frozen=True)
class LabelSettings(Settings):
    labels_file: str = setting("", "JSON that lists the labels, or maps them to or from indices")


@dataclasses.dataclass(frozen=True)
class ModalitySettings(Settings):
    modality: str = setting("both", "train or score on video or sound alone", choices=("both", "video", "audio"))


class LabelScheme(abc.ABC):
    """One kind of label: how it is read from a row, trained on, scored and predicted. It knows no model."""

    scores_unlabelled = False  # whether a row without a label may be scored, for a submission
    metric = "loss"  # see `Evaluator`
    summarises = False  # whether it has a `summary`

    @abc.abstractmethod
    def target(self, cells: Cells) -> Tensor:
        """Raises BadLabel."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the clips."""

    @abc.abstractmethod
    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        """One row's share in each metric."""

    @abc.abstractmethod
    def answer(self, logits: Tensor, cells: Cells) -> Answer: ...

    def credits(self, target: Tensor) -> dict[int, float]:
        """Return what each fixed answer would score on this row. The best one over all rows is the chance level."""
        return {}

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """From the means of what `row_metrics` gave."""
        return means

    def kept(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """What `summary` needs of a row. With thousands of classes, all rows' logits may not fit in memory."""
        return logits, target

    def summary(self, logits: Tensor, targets: Tensor, /) -> Evaluation:
        """Compute the metrics that are no mean over the rows, from what was `kept` of them all."""
        raise NotImplementedError

    def submitted(self, logits: Tensor, cells: Cells) -> Answer | None:
        return None


class LabelLoss(Objective):
    def __init__(self, logits: Logits, scheme: LabelScheme, term: str = "label_loss") -> None:
        self.logits = logits
        self.scheme = scheme
        self.term = term
        self.loss_weights = {term: 1.0}

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        logits = self.logits(batch)
        targets = torch.stack([self.scheme.target(clip.cells) for clip in batch.clips])
        return {self.term: self.scheme.loss(logits, ops.to_device(targets, logits.device))}


class LabelEvaluator(Evaluator):
    """A row's logits are the mean over its windows."""

    def __init__(self, logits: Logits, scheme: LabelScheme) -> None:
        self.logits = logits
        self.scheme = scheme
        self.metric = scheme.metric

    def check_rows(self, rows: Iterable[Cells], training: bool) -> Iterator[str | None]:
        for cells in rows:
            try:
                self.scheme.target(cells)
                yield None
            except BadLabel as error:
                is_allowed = isinstance(error, Unlabelled) and self.scheme.scores_unlabelled and not training
                yield None if is_allowed else str(error)

    def validate(self, task: Task, rows: Rows) -> Evaluation:
        records: list[dict[str, float]] = []
        answers: list[Answer] = []
        pairs: list[tuple[np.ndarray, np.ndarray]] = []  # arrays, as a tensor would travel with its whole storage
        credits: collections.Counter[int] = collections.Counter()
        for clip, logits in rows.averaged(self.logits):
            answers += filter(None, [self.scheme.submitted(logits, clip.cells)])
            try:
                target = self.scheme.target(clip.cells)
            except Unlabelled:
                continue
            loss = self.scheme.loss(logits[None], target[None]).item()
            records.append({"loss": loss} | self.scheme.row_metrics(logits, target))
            credits.update(self.scheme.credits(target))
            if self.scheme.summarises:
                kept_logits, kept_target = self.scheme.kept(logits, target)
                pairs.append((kept_logits.numpy(), kept_target.numpy()))
        submission = [answer for part in rows.ranks.gather(answers) for answer in part]
        means = gather_means(records, rows.ranks)
        if not means:
            return Evaluation({}, submission)
        summary = Evaluation({})
        if self.scheme.summarises:
            pairs = [pair for part in rows.ranks.gather(pairs) for pair in part]
            all_logits, targets = (torch.from_numpy(np.stack(column)) for column in zip(*pairs, strict=True))
            summary = self.scheme.summary(all_logits, targets)
        metrics = self.scheme.metrics(means) | summary.metrics
        chance = summary.chance | self._chance(credits, len(records), rows.ranks)
        return dataclasses.replace(summary, metrics=metrics, submission=submission, chance=chance)

    def _chance(self, credits: collections.Counter[int], rows: int, ranks: Ranks) -> dict[str, float]:
        """Return the score of always giving the commonest answer."""
        parts = ranks.gather((credits, rows))
        totals = sum((part for part, _rows in parts), collections.Counter[int]())
        return {self.metric: max(totals.values()) / sum(count for _part, count in parts)} if totals else {}

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        return ((clip, self.scheme.answer(logits, clip.cells)) for clip, logits in rows.averaged(self.logits))


def supervised_task(model: Model, scheme: LabelScheme, needs: Needs | None = None) -> Task:
    """The model's classifier, trained and scored by `scheme`."""
    logits = functools.partial(classifier_logits, model)
    evaluator = LabelEvaluator(logits, scheme)
    return Task(model, [LabelLoss(logits, scheme)], evaluator, needs or needs_of(model), idle_parts=("matching_head.",))


def needs_for(model: Model, modality: str) -> Needs:
    """The other modality is not even decoded."""
    if modality == "video":
        return Needs(sound=False)
    can_listen_alone = isinstance(model, Tvlt) and model.reads_sound
    if modality == "both":
        return dataclasses.replace(needs_of(model), frames_required=not can_listen_alone)
    if not can_listen_alone:
        raise SettingError("only a TVLT that reads sound can run on modality audio alone")
    return Needs(frames=False, sound_required=True)


def checked_labels(model: Model, task_name: str, fixed: Sequence[str] = ()) -> list[str]:
    """The names of the classifier's outputs, which must be the `fixed` ones if the task has such."""
    labels = list(model.labels or fixed)
    if model.classifier is None or len(labels) != model.config.outputs:
        raise WeightsError(f"these weights have no classifier with named outputs for {task_name}")
    if fixed and labels != list(fixed):
        raise WeightsError(f"these weights predict {', '.join(labels[:8])}, not {', '.join(fixed)}")
    return labels


def cell(cells: Cells, *columns: str) -> Any:
    """From the first of these columns that the data has."""
    column = next((name for name in columns if name in cells), None)
    if column is None:
        raise Unlabelled(f"there is no column named {' or '.join(columns)}")
    if cells[column] is None or cells[column] != cells[column]:  # NaN is how pandas writes an empty cell
        raise Unlabelled(f"{column} is empty")
    return cells[column]


def number(cells: Cells, *columns: str) -> float:
    value = cell(cells, *columns)
    try:
        parsed = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-") if isinstance(value, str) else value)
    except (ValueError, TypeError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise BadLabel(f"{next(name for name in columns if name in cells)} {value!r} is not a number")
    return parsed


def listed(value: Any) -> list[str]:
    """A list, or text with | between its items."""
    return [str(item).strip() for item in (value if isinstance(value, list) else str(value).split("|"))]


def rivals_above(logits: Tensor, right: int) -> int:
    """Ties, and NaN, count against the right answer."""
    return int((~(logits < logits[right])).sum()) - 1
