"""Sentiment as a number, which CMU-MOSEI gives from -3 to 3."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Cells
from .supervised import Supervised, number
from .task import Answer


class Sentiment(Supervised):
    fixed_labels = ("sentiment",)

    def target(self, cells: Cells) -> Tensor:
        return torch.tensor([number(cells, "sentiment", "sentiment_score", "label")])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(logits, targets, reduction="sum")

    def judge(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        """As in the authors' code, every clip counts, and zero is positive."""
        guess, truth = logits.item(), target.item()
        return {"a2": guess >= 0 if truth >= 0 else guess < 0, "mae": abs(guess - truth)}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"label": "positive" if logits >= 0 else "negative", "sentiment": logits.item()}
