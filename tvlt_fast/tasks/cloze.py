"""Filling a blank from candidate labels. A pretrained RESERVE does this with no further training."""

import dataclasses
import re

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, Cells
from ..models.base import Prompt
from ..models.reserve import Reserve
from .choice import Choice, ChoiceSettings
from .contrast import unit
from .labels import read_labels
from .supervised import LabelSettings, cell

SCALE = 100
_BLANK = re.compile(r"_{2,}|\[MASK\]|<\|MASK\|>")


@dataclasses.dataclass(frozen=True)
class ClozeSettings(ChoiceSettings, LabelSettings):
    pass


class Cloze(Choice):
    settings_class, models, fixed_labels, has_classifier = ClozeSettings, ("reserve",), (), False
    model: Reserve

    def __init__(self, model: Reserve, settings: ClozeSettings) -> None:
        super().__init__(model, settings)
        self._shared = read_labels(settings.labels_file) if settings.labels_file else []

    def choices(self, cells: Cells) -> list[str]:
        return self._shared or super().choices(cells)

    def scores(self, batch: Batch, evidence: dict[str, bool]) -> Tensor:
        """The blank is written ___, and without one it follows the question."""
        questions = (_BLANK.split(str(cell(clip.cells, "question")), maxsplit=1) for clip in batch.clips)
        blanks = self.model.head(
            self.model.read(batch, [Prompt(place, *parts) for place, parts in enumerate(questions)], **evidence)
        )
        pairs = [(place, choice) for place, clip in enumerate(batch.clips) for choice in self.choices(clip.cells)]
        numbers = {choice: number for number, choice in enumerate(dict.fromkeys(choice for _, choice in pairs))}
        spans = self.model.encode_spans([self.model.tokenizer.encode(choice) for choice in numbers])
        wanted = torch.tensor([place * len(numbers) + numbers[choice] for place, choice in pairs])
        with torch.autocast(spans.device.type, enabled=False):
            return SCALE * (unit(blanks) @ unit(spans).T).flatten().index_select(0, ops.to_device(wanted, spans.device))
