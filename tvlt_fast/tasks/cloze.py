"""Filling a blank from candidate labels. A pretrained RESERVE does this with no further training."""

import dataclasses
import re

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipSettings
from ..errors import SettingError
from ..models.reserve import Reserve
from .choice import EVIDENCE, ChoiceLabels, ChoiceSettings, choice_task
from .contrast import l2_normalize
from .labels import read_labels
from .prompts import Prompt, read_blanks
from .supervised import LabelSettings, cell
from .task import Task, TaskSpec

SCALE = 100
_BLANK = re.compile(r"_{2,}|\[MASK\]|<\|MASK\|>")


@dataclasses.dataclass(frozen=True)
class ClozeSettings(ChoiceSettings, LabelSettings):
    pass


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
    shared_choices = read_labels(settings.labels_file) if settings.labels_file else None
    return choice_task(model, settings, ChoiceLabels(shared_choices), _similarities)


SPEC = TaskSpec(build, ClozeSettings, ("reserve",))
