"""What all tasks with labels share: a vector of logits for each clip, a loss on it, and a verdict for each row."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, Cells, ClipInfo
from ..errors import WeightsError
from ..models.base import Model
from ..settings import Settings, setting
from .task import Answer, Pass, Rows, Task, mean_of_each


class BadLabel(ValueError):
    """What is wrong with a row. The trainer adds which row it is."""


class Unlabelled(BadLabel):
    pass


@dataclasses.dataclass(frozen=True)
class LabelSettings(Settings):
    labels_file: str = setting("", "JSON that lists the labels, or maps them to or from indices")


class Supervised(Task):
    idle_parts = ("matching_head.",)
    counts_every_clip = True
    fixed_labels: ClassVar[tuple[str, ...]] = ()
    has_classifier: ClassVar[bool] = True
    scores_unlabelled: ClassVar[bool] = False  # whether a row without a label may be scored, for a submission

    def __init__(self, model: Model, settings: Any) -> None:
        super().__init__(model, settings)
        self.labels = list(model.labels or self.fixed_labels)
        if self.has_classifier and (model.classifier is None or len(self.labels) != model.config.outputs):
            raise WeightsError(f"these weights have no classifier with named outputs for {type(self).__name__}")
        if self.fixed_labels and tuple(self.labels) != self.fixed_labels:
            raise WeightsError(
                f"these weights predict {', '.join(self.labels[:8])}, not {', '.join(self.fixed_labels)}"
            )

    @classmethod
    def labels_of(cls, settings: Any, rows: Iterable[Cells]) -> list[str]:
        return list(cls.fixed_labels)

    @abc.abstractmethod
    def target(self, cells: Cells) -> Tensor:
        """Raises BadLabel."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the clips."""

    @abc.abstractmethod
    def judge(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        """One row's share in each metric."""

    @abc.abstractmethod
    def answer(self, logits: Tensor, cells: Cells) -> Answer: ...

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """From the means of what `judge` gave."""
        return means

    def submitted(self, logits: Tensor, cells: Cells) -> Answer | None:
        return None

    def logits(self, batch: Batch) -> Tensor:
        return self.model.classifier(self.model.embed_clips(batch)).float()  # type: ignore[misc]

    def check_rows(self, rows: Iterable[Cells], training: bool) -> Iterator[str | None]:
        for cells in rows:
            try:
                self.target(cells)
                yield None
            except BadLabel as error:
                yield None if isinstance(error, Unlabelled) and self.scores_unlabelled and not training else str(error)

    @property
    def weights(self) -> dict[str, float]:
        return {"label_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"label_loss": len(batch.clips)}

    def passes(self, batch: Batch) -> list[Pass]:
        return [lambda: {"label_loss": self.loss(self.logits(batch), self.targets(batch))}]

    def targets(self, batch: Batch) -> Tensor:
        return ops.to_device(torch.stack([self.target(clip.cells) for clip in batch.clips]), batch.video.device)

    def validate(self, rows: Rows) -> dict[str, float]:
        verdicts: list[dict[str, float]] = []
        answers: list[Answer] = []
        for clip, logits in rows.averaged(self.logits):
            answers += filter(None, [self.submitted(logits, clip.cells)])
            try:
                target = self.target(clip.cells)
            except Unlabelled:
                continue
            verdicts.append({"loss": self.loss(logits[None], target[None]).item()} | self.judge(logits, target))
        self.submission = [each for part in rows.ranks.gather(answers) for each in part]
        means = mean_of_each([each for part in rows.ranks.gather(verdicts) for each in part])
        return self.metrics(means) if means else {}

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        return ((clip, self.answer(logits, clip.cells)) for clip, logits in rows.averaged(self.logits))


def cell(cells: Cells, *columns: str) -> Any:
    """From the first of these columns that the data has."""
    if (column := next((each for each in columns if each in cells), None)) is None:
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
        raise BadLabel(f"{next(each for each in columns if each in cells)} {value!r} is not a number")
    return parsed


def listed(value: Any) -> list[str]:
    """A list, or text with | between its items."""
    return [str(each).strip() for each in (value if isinstance(value, list) else str(value).split("|"))]


def rivals_above(logits: Tensor, right: int) -> int:
    """Ties, and NaN, count against the right answer."""
    return int((~(logits < logits[right])).sum()) - 1
