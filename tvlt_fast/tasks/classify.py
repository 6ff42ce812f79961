"""One of the user's own classes for each clip."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Cells, ClipSettings
from ..errors import DataError
from ..models.base import Model
from .labels import distinct_labels, label_key, label_name, read_labels
from .supervised import BadLabel, LabelScheme, LabelSettings, cell, checked_labels, rivals_above, supervised_task
from .task import Answer, Task, TaskSpec


class ClassLabels(LabelScheme):
    def __init__(self, labels: list[str]) -> None:
        self.labels = labels

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        """By name, and failing that by key, so that a list of labels may itself tell A from a."""
        by_key = {label_key(label): place for place, label in enumerate(self.labels)}
        return by_key | {label: place for place, label in enumerate(self.labels)}

    def target(self, cells: Cells) -> Tensor:
        label = _name(cells)
        place = self._places.get(label, self._places.get(label_key(label)))
        if place is None:
            known = ", ".join(self.labels[:8]) + ", ..." * (len(self.labels) > 8)
            raise BadLabel(f"label {label!r} is not one that the model is trained on ({known})")
        return torch.tensor(place)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {f"top{depth}": rivals_above(logits, int(target)) < depth for depth in (1, 5)}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        probabilities = dict(zip(self.labels, logits.softmax(0).tolist(), strict=True))
        label = self.labels[int(logits.argmax())]
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}


def _name(cells: Cells) -> str:
    label = cell(cells, "label")
    if isinstance(label, list) and all(isinstance(item, str) for item in label):
        if len(label) != 1:
            raise BadLabel(f"label {label!r} lists {len(label)} classes, and classify takes one for each row")
        return label[0]
    return label_name(label)


def _names_in(rows: Iterable[Cells]) -> Iterator[str]:
    for cells in rows:
        with contextlib.suppress(BadLabel):  # `check_rows` names the row
            yield _name(cells)


def labels_of(settings: LabelSettings, rows: Iterable[Cells]) -> list[str]:
    if settings.labels_file:
        return read_labels(settings.labels_file)
    labels = distinct_labels(_names_in(rows))
    if len(labels) < 2:
        raise DataError(f"classify needs two classes or more, in a column named label or as folders; found {labels}")
    return labels


def build(model: Model, _settings: LabelSettings, _clips: ClipSettings) -> Task:
    return supervised_task(model, ClassLabels(checked_labels(model, "classify")))


SPEC = TaskSpec(build, LabelSettings, ("tvlt", "vatt", "merlot", "reserve"), labels_of)
