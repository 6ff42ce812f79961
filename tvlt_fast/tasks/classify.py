"""One of the user's own classes for each clip."""

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Cells
from ..errors import DataError
from .supervised import BadLabel, LabelSettings, Supervised, cell, read_labels, rivals_above
from .task import Answer


class Classify(Supervised):
    settings_class = LabelSettings
    models = ("tvlt", "vatt", "merlot", "reserve")

    @classmethod
    def labels_of(cls, settings: LabelSettings, rows: Iterable[Cells]) -> list[str]:
        if settings.labels_file:
            return read_labels(settings.labels_file)
        labels = sorted({_name(cells["label"]) for cells in rows if cells.get("label") is not None})
        if len(labels) < 2:
            raise DataError(
                f"classify needs two classes or more, in a column named label or as folders; found {labels}"
            )
        return labels

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {label: place for place, label in enumerate(self.labels)}

    def target(self, cells: Cells) -> Tensor:
        if (label := _name(cell(cells, "label"))) not in self._places:
            known = ", ".join(self.labels[:8]) + ", ..." * (len(self.labels) > 8)
            raise BadLabel(f"label {label!r} is not one that the model is trained on ({known})")
        return torch.tensor(self._places[label])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def judge(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {f"top{depth}": rivals_above(logits, int(target)) < depth for depth in (1, 5)}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"label": self.labels[int(logits.argmax())], "probability": logits.softmax(0).max().item()}


def _name(value: object) -> str:
    """3, 3.0 and "3" are one class, whichever format the manifest has."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
