"""Six emotions, each present or absent. Columns are matched by name: CMU-MOSEI's copies order them differently."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import Cells, ClipSettings
from ...models.base import Model
from ..task import Answer, Task, TaskSpec
from .scheme import (
    BadLabel,
    LabelScheme,
    ModalitySettings,
    cell,
    checked_labels,
    listed,
    needs_for,
    number,
    supervised_task,
)

NAMES = {  # in the order of the authors' released head
    "happy": ("happy", "happiness"),
    "sad": ("sad", "sadness"),
    "angry": ("angry", "anger"),
    "fear": ("fear",),
    "disgust": ("disgust",),
    "surprise": ("surprise",),
}
LABELS = list(NAMES)
_KNOWN = {name for names in NAMES.values() for name in names}
_OUTCOMES = {"tp": (True, True), "fn": (True, False), "fp": (False, True), "tn": (False, False)}  # (truth, guess)


class EmotionLabels(LabelScheme):
    metric = "f1"

    def target(self, cells: Cells) -> Tensor:
        """From six columns of intensities, where above zero is present; or from names in `label`."""
        cells = {name.removesuffix("_score"): value for name, value in cells.items()}
        if "label" not in cells or _KNOWN & cells.keys():
            return torch.tensor([float(number(cells, *names) > 0) for names in NAMES.values()])
        present = set(re.findall(r"[^\s,;]+", " ".join(listed(cell(cells, "label"))).lower()))
        if unknown := present - _KNOWN - {"neutral", "none"}:
            raise BadLabel(f"label {min(unknown)!r} is not one of {', '.join(NAMES)} or neutral")
        return torch.tensor([float(not present.isdisjoint(names)) for names in NAMES.values()])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(NAMES)

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        found = zip(NAMES, (target > 0).tolist(), (logits >= 0).tolist(), strict=True)
        return {
            f"{name}_{kind}": tuple(pair) == outcome for name, *pair in found for kind, outcome in _OUTCOMES.items()
        }

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """WA is the mean recall of present and absent; F1 is that of both, weighted by their true shares."""
        metrics = {"loss": means["loss"]}
        for name in NAMES:
            tp, fn, fp, tn = (means[f"{name}_{kind}"] for kind in _OUTCOMES)
            classes = [(hits, hits + misses) for hits, misses in ((tp, fn), (tn, fp)) if hits + misses]
            metrics[f"{name}_wa"] = sum(hits / share for hits, share in classes) / len(classes)
            metrics[f"{name}_f1"] = sum(share * 2 * hits / (2 * hits + fn + fp) for hits, share in classes)
        return metrics | {kind: sum(metrics[f"{name}_{kind}"] for name in NAMES) / len(NAMES) for kind in ("wa", "f1")}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        present = "|".join(name for name, logit in zip(NAMES, logits, strict=True) if logit >= 0)
        return {"label": present or "neutral"} | dict(zip(NAMES, logits.sigmoid().tolist(), strict=True))


def build(model: Model, settings: ModalitySettings, _clips: ClipSettings) -> Task:
    checked_labels(model, "emotion", LABELS)
    return supervised_task(model, EmotionLabels(), needs_for(model, settings.modality))


SPEC = TaskSpec(build, ModalitySettings, labels_of=lambda _settings, _rows: list(LABELS))
