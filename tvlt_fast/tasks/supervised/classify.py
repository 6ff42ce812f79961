"""One or several of the user's own classes for each clip."""

import collections
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, Cells, ClipSettings
from ...errors import DataError, SettingError
from ...models.base import Model
from ...models.tvlt import Tvlt
from ...ranks import Ranks
from ...settings import setting
from ..inputs import classifier_logits, language_of, own_patches, planner_for
from ..masks import drop_modalities, drop_patches
from ..task import Answer, Evaluation, Objective, Task, TaskSpec
from . import class_metrics
from .labels import LabelIndex, distinct_labels, label_key, label_name, read_labels, refuse_packed_labels
from .scheme import (
    BadLabel,
    LabelScheme,
    LabelSettings,
    Logits,
    ModalitySettings,
    Unlabelled,
    cell,
    checked_labels,
    needs_for,
    rivals_above,
    supervised_task,
)

MIN_KEPT_PATCHES = 100  # of each modality, under patch_dropout: a short sound or a small picture has none to spare


@dataclasses.dataclass(frozen=True)
class ClassifySettings(ModalitySettings, LabelSettings):
    multi_label: bool = setting(False, "a clip may have several classes; by default, if any row lists several")
    label_smoothing: float = setting(0.0, "the share of each training target that is spread evenly", high=0.9)
    class_weights: str = setting("", "'balanced' for the inverse of each class's share, or as in cat=2,dog=0.5")
    patch_dropout: float = setting(0.0, "the share of TVLT's patches that each training clip loses", high=0.99)
    modality_dropout: float = setting(0.0, "the share of TVLT's training clips that lose sound or frames", high=1)


class ClassLabels(LabelScheme):
    """One class a clip, by a softmax."""

    metric = "top1"
    summarises = True

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels
        self._index = LabelIndex(labels)

    def place(self, label: str) -> int:
        place = self._index.find(label)
        if place is None:
            known = ", ".join(self.labels[:8]) + ", ..." * (len(self.labels) > 8)
            raise BadLabel(f"label {label!r} is not one that the model is trained on ({known})")
        return place

    def places(self, cells: Cells) -> list[int]:
        return [self.place(_name(cells))]

    def target(self, cells: Cells) -> Tensor:
        return torch.tensor(self.places(cells)[0])

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses if weights is None else losses * weights[targets]).sum()

    def balanced_weights(self, counts: Tensor, rows: int) -> Tensor:
        """Every class then weighs the same in all, and the mean row still weighs 1."""
        return rows / counts.count_nonzero() / counts.clamp(min=1)

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {f"top{depth}": rivals_above(logits, int(target)) < depth for depth in (1, 5)}

    def credits(self, target: Tensor) -> dict[int, float]:
        return {int(target): 1.0}

    def kept(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return class_metrics.guess_of(logits, target), target

    def summary(self, guesses: Tensor, targets: Tensor) -> Evaluation:
        return class_metrics.of_guesses(self.labels, guesses, targets)

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        probabilities = dict(zip(self.labels, logits.softmax(0).tolist(), strict=True))
        label = self.labels[int(logits.argmax())]
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}


class MultiLabels(ClassLabels):
    """Any number of classes a clip, by a sigmoid for each."""

    metric = "map"

    def places(self, cells: Cells) -> list[int]:
        return sorted({self.place(name) for name in _names(cells)})

    def target(self, cells: Cells) -> Tensor:
        target = torch.zeros(len(self.labels))
        target[self.places(cells)] = 1
        return target

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        targets = targets * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=weights)
        return losses.mean(1).sum()

    def balanced_weights(self, counts: Tensor, rows: int) -> Tensor:
        """The rows that have a class then weigh as much as those that lack it."""
        return (rows - counts).clamp(min=1) / counts.clamp(min=1)

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {}

    def kept(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return logits, target.bool()

    def summary(self, logits: Tensor, targets: Tensor) -> Evaluation:
        evaluation = class_metrics.of_several_labels(self.labels, logits, targets)
        shares = targets.sum(0) / len(targets)  # a guess's average precision is its class's share of the rows
        return dataclasses.replace(evaluation, chance={"map": shares[shares > 0].mean().item()} if shares.any() else {})

    def credits(self, target: Tensor) -> dict[int, float]:
        return {}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        """`label` has every class that is likelier than not, likeliest first."""
        probabilities = dict(zip(self.labels, logits.sigmoid().tolist(), strict=True))
        present = [label for label, probability in probabilities.items() if probability >= 0.5]
        present.sort(key=probabilities.__getitem__, reverse=True)
        return {"label": "|".join(present), "probability": max(probabilities.values()), "probabilities": probabilities}


class ClassLoss(Objective):
    """Smoothing and weights are for training only: validation takes the scheme's plain loss."""

    def __init__(
        self, logits: Logits, scheme: ClassLabels, settings: ClassifySettings, weights: Tensor | None = None
    ) -> None:
        self.logits = logits
        self.scheme = scheme
        self.settings = settings
        self.weights = weights
        self.loss_weights = {"label_loss": 1.0} if settings.multi_label else {"label_loss": 1.0, "top1": 0.0}
        self.chance = {} if settings.multi_label else {"top1": 1 / len(scheme.labels)}

    def for_rows(self, rows: Callable[[], Iterable[Cells]]) -> Self:
        if self.settings.class_weights != "balanced":
            return self
        counts: collections.Counter[int] = collections.Counter()
        total = 0
        for cells in rows():
            counts.update(self.scheme.places(cells))
            total += 1
        by_class = torch.tensor([counts[place] for place in range(len(self.scheme.labels))])
        return type(self)(self.logits, self.scheme, self.settings, self.scheme.balanced_weights(by_class, total))

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        logits = self.logits(batch)
        targets = torch.stack([self.scheme.target(clip.cells) for clip in batch.clips])
        targets = ops.to_device(targets, logits.device)
        weights = None if self.weights is None else ops.to_device(self.weights, logits.device)
        sums = {"label_loss": self.scheme.loss(logits, targets, weights, self.settings.label_smoothing)}
        if "top1" in self.loss_weights:
            sums["top1"] = (logits.argmax(1) == targets).sum()
        return sums


def _name(cells: Cells) -> str:
    label = cell(cells, "label")
    if isinstance(label, list) and all(isinstance(item, str) for item in label):
        if len(label) != 1:
            raise BadLabel(f"label {label!r} lists {len(label)} classes, and without multi_label a row takes one")
        return label[0]
    return label_name(label)


def _names(cells: Cells) -> list[str]:
    """From a list, or from text with | between its items."""
    try:
        label = cell(cells, "label")
    except Unlabelled as error:
        raise Unlabelled(f"{error}; write [] for a clip that has none of the classes") from None
    items = _listed_numbers(label) or label
    if not isinstance(items, list):
        items = label_name(items).split("|")
    if any(isinstance(item, list | dict) for item in items) or isinstance(label, dict):
        raise BadLabel(f"label {label!r} must be a name or a list of names")
    if len(set(items)) < len(items) and set(items) <= {0, 1, "0", "1"}:
        raise BadLabel(f"label {label!r} has a flag for each class; list the names or numbers of those that apply")
    names = (label_name(item).strip() for item in items if item is not None)
    return [name for name in names if name]


def _listed_numbers(label: Any) -> list[int] | None:
    """Those of text such as [3, 17], which a table's reader leaves as text because it could be a range."""
    if isinstance(label, str) and label.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            items = json.loads(label)
            if all(isinstance(item, int) for item in items):
                return items
    return None


def classes_of(cells: Cells) -> list[str]:
    try:
        return [label_key(name) for name in _names(cells)]
    except BadLabel:  # `check_rows` names the row
        return []


def fields_from(settings: ClassifySettings, rows: Iterable[Cells]) -> dict[str, Any]:
    """Whether any row lists several classes. Pairs such as [0, 10] in every row are the names of ranges."""
    listed = set(read_labels(settings.labels_file)) if settings.labels_file else set()
    lengths = set()
    for cells in rows:
        label = cells.get("label")
        numbers = _listed_numbers(label)
        if isinstance(label, str) and label in listed:
            continue
        if numbers:
            lengths.add(len(numbers))
        elif len(classes_of(cells)) > 1 or (isinstance(label, list) and len(label) > 1):
            return {"multi_label": True}
    are_single = lengths <= {1}
    are_ranges = lengths == {2}
    return {"multi_label": not (are_single or are_ranges)}


def labels_of(settings: ClassifySettings, rows: Iterable[Cells]) -> list[str]:
    if settings.labels_file:
        return read_labels(settings.labels_file)

    counts: collections.Counter[str] = collections.Counter()
    sizes = set()
    first_problem = None
    for cells in rows:
        try:
            names = _names(cells) if settings.multi_label else [_name(cells)]
        except BadLabel as error:  # `check_rows` names the row, if the others give enough classes to get that far
            first_problem = first_problem or (None if isinstance(error, Unlabelled) else error)
            continue
        counts.update(names)
        sizes.add(len(set(names)))
    labels = distinct_labels(counts)
    refuse_packed_labels(labels)
    if first_problem and len(labels) < 2:
        raise DataError(str(first_problem))
    if set(map(label_key, labels)) == {"0", "1"} and sizes == {2}:
        raise DataError(
            "every label lists 0 and 1, so they are flags; list the names or numbers of the classes instead"
        )
    if len(labels) < 2:
        raise DataError(
            f"classify needs two classes or more, by name, in a column named label or as folders; found {labels}"
        )
    return labels


def _given_weights(text: str, scheme: ClassLabels) -> Tensor | None:
    if text in ("", "balanced"):
        return None
    weights = torch.ones(len(scheme.labels))
    for part in text.split(","):
        label, _, weight = part.rpartition("=")
        try:
            if not label or not 0 <= float(weight) < math.inf:
                raise ValueError(f"{part!r} is not a class, =, and a weight of 0 or more")
            weights[scheme.place(label.strip())] = float(weight)
        except ValueError as error:
            raise SettingError(f"class_weights must be 'balanced', or as in cat=2,dog=0.5: {error}") from error
    return weights


def _training_logits(model: Model, settings: ClassifySettings, batch: Batch) -> Tensor:
    if not (isinstance(model, Tvlt) and model.training):
        return classifier_logits(model, batch)
    inputs = language_of(model, batch), own_patches(model, batch)
    inputs = drop_modalities(batch.clips, *inputs, settings.modality_dropout)
    inputs = drop_patches(batch.clips, *inputs, settings.patch_dropout, MIN_KEPT_PATCHES)
    return model(plan=planner_for(model, batch).summary("classify", *inputs)).float()


def build(model: Model, settings: ClassifySettings, _clips: ClipSettings) -> Task:
    labels = checked_labels(model, "classify")
    scheme = MultiLabels(labels) if settings.multi_label else ClassLabels(labels)
    weights = _given_weights(settings.class_weights, scheme)
    objective = ClassLoss(functools.partial(_training_logits, model, settings), scheme, settings, weights)
    task = supervised_task(model, scheme, needs_for(model, settings.modality))
    return dataclasses.replace(task, objectives=[objective])


SPEC = TaskSpec(build, ClassifySettings, ("tvlt", "vatt", "merlot", "reserve"), labels_of, classes_of, fields_from)
