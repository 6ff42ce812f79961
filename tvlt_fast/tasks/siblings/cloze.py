"""Filling a blank from candidate labels. A pretrained RESERVE does this with no further training."""

import collections
import dataclasses
import math
import re
import statistics

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, Cells, ClipSettings
from ...errors import SettingError
from ...models.reserve import Reserve
from ..contrast import l2_normalize
from ..supervised.class_metrics import of_one_label
from ..supervised.labels import LabelIndex, label_name, read_labels
from ..supervised.scheme import LabelSettings, Unlabelled, cell, rivals_above
from ..task import Evaluation, Task, TaskSpec
from .choice import EVIDENCE, ChoiceLabels, ChoiceSettings, choice_task
from .prompts import Prompt, read_blanks

SCALE = 100
UNLISTED = -1
_BLANK = re.compile(r"_{2,}|\[MASK\]|<\|MASK\|>")


@dataclasses.dataclass(frozen=True)
class ClozeSettings(ChoiceSettings, LabelSettings):
    pass


class ListedLabels(ChoiceLabels):
    """One list of candidates for all rows. An answer outside it is a miss, and adds nothing to the loss."""

    summarises = True

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels
        # A number names a place, unless the list holds numbers, which are answers in their own right.
        places = [] if any(label.isdecimal() for label in labels) else [str(place) for place in range(len(labels))]
        self._index = LabelIndex(labels + places)

    def choices(self, cells: Cells) -> list[str]:
        return self.labels

    def target(self, cells: Cells) -> Tensor:
        cell(cells, "question")
        answer = label_name(cell(cells, "answer", "label"))
        if not answer.strip():
            raise Unlabelled("answer is empty")
        place = self._index.find(answer)
        return torch.tensor(UNLISTED if place is None else place % len(self.labels))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, ignore_index=UNLISTED, reduction="sum")

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        is_listed = int(target) != UNLISTED
        rivals = rivals_above(logits, int(target)) if is_listed else math.inf
        return {"accuracy": rivals == 0, "top5": rivals < 5, "listed": is_listed}

    def credits(self, target: Tensor) -> dict[int, float]:
        return {} if int(target) == UNLISTED else super().credits(target)

    def summary(self, logits: Tensor, targets: Tensor) -> Evaluation:
        """The means are over the listed answers that some row has."""
        is_listed = targets != UNLISTED
        if not is_listed.any():
            return Evaluation({})
        logits = logits[is_listed]
        targets = targets[is_listed]
        hits = collections.defaultdict(list)
        for row, target in zip(logits, targets.tolist(), strict=True):
            hits[target].append(rivals_above(row, target) < 5)
        recall = statistics.fmean(map(statistics.fmean, hits.values()))
        summary = of_one_label(self.labels, logits, targets)
        return dataclasses.replace(summary, metrics=summary.metrics | {"mean_class_top5": recall})


def _similarities(model: Reserve, batch: Batch, choices: list[list[str]], evidence: str) -> Tensor:
    """Of each blank with its candidates. The blank is written ___, and without one it follows the question."""
    prompts = []
    for place, clip in enumerate(batch.clips):
        before, *after = _BLANK.split(str(cell(clip.cells, "question")), maxsplit=1)
        prompts.append(Prompt(place, before, "".join(after)))
    blanks = model.head(read_blanks(model, batch, prompts, evidence))
    distinct = dict.fromkeys(choice for row in choices for choice in row)
    numbers = {choice: number for number, choice in enumerate(distinct)}
    spans = model.encode_spans([model.tokenizer.encode(choice) for choice in numbers])
    wanted = [place * len(numbers) + numbers[choice] for place, row in enumerate(choices) for choice in row]
    with torch.autocast(spans.device.type, enabled=False):
        cosines = (l2_normalize(blanks) @ l2_normalize(spans).T).flatten()
    return SCALE * cosines.index_select(0, ops.to_device(torch.tensor(wanted), spans.device))


def build(model: Reserve, settings: ClozeSettings, clips: ClipSettings) -> Task:
    if clips.num_frames == 1 and "sound" in EVIDENCE[settings.evidence]:
        raise SettingError("the question replaces the last segment's sound, so to hear any, num_frames must exceed 1")
    scheme = ListedLabels(read_labels(settings.labels_file)) if settings.labels_file else ChoiceLabels()
    return choice_task(model, settings, scheme, _similarities)


SPEC = TaskSpec(build, ClozeSettings, ("reserve",))
