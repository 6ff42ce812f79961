"""Sentiment as a number, which CMU-MOSEI gives from -3 to 3."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import Cells, ClipSettings
from ...models.base import Model
from ..task import Answer, Task, TaskSpec
from .scheme import LabelScheme, ModalitySettings, checked_labels, needs_for, number, supervised_task

LABELS = ["sentiment"]


class SentimentLabels(LabelScheme):
    metric = "a2"

    def target(self, cells: Cells) -> Tensor:
        return torch.tensor([number(cells, "sentiment", "sentiment_score", "label")])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(logits, targets, reduction="sum")

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        """As in the authors' code, every clip counts, and zero is positive."""
        guess = logits.item()
        truth = target.item()
        return {"a2": guess >= 0 if truth >= 0 else guess < 0, "mae": abs(guess - truth)}

    def credits(self, target: Tensor) -> dict[int, float]:
        return {int(target >= 0): 1.0}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"label": "positive" if logits >= 0 else "negative", "sentiment": logits.item()}


def build(model: Model, settings: ModalitySettings, _clips: ClipSettings) -> Task:
    checked_labels(model, "sentiment", LABELS)
    return supervised_task(model, SentimentLabels(), needs_for(model, settings.modality))


SPEC = TaskSpec(build, ModalitySettings, labels_of=lambda _settings, _rows: list(LABELS))
