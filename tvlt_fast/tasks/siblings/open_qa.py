"""Open-ended questions about a video, as in MSRVTT-QA, answered from the commonest training answers."""

import dataclasses

from torch import Tensor

from ...batch import Batch, Cells, ClipSettings, Needs
from ...errors import DataError
from ...models.heads import logits_of
from ...models.merlot import Merlot
from ...settings import setting
from ..supervised.scheme import BadLabel, LabelEvaluator, LabelLoss, cell, checked_labels
from ..supervised.vqa import AnswerLabels, VqaSettings, labels_of
from ..task import Task, TaskSpec
from .prompts import Prompt, read_prompts


@dataclasses.dataclass(frozen=True)
class OpenQaSettings(VqaSettings):
    evidence: str = setting("frames", "what goes with the frames", choices=("frames", "subtitles"))


class QuestionLabels(AnswerLabels):
    def target(self, cells: Cells) -> Tensor:
        if not str(cells.get("question") or "").strip():
            raise BadLabel("it has no question")
        return super().target(cells)


def build(model: Merlot, settings: OpenQaSettings, _clips: ClipSettings) -> Task:
    scheme = QuestionLabels(checked_labels(model, "open-qa"))

    def logits(batch: Batch) -> Tensor:
        try:
            prompts = [Prompt(place, str(cell(clip.cells, "question"))) for place, clip in enumerate(batch.clips)]
        except BadLabel as error:  # only `predict` comes here with rows that were not checked
            raise DataError(f"a row needs a question (--text): {error}") from error
        assert model.classifier is not None
        return logits_of(model.classifier, read_prompts(model, batch, prompts, settings.evidence)).float()

    subtitles = settings.evidence == "subtitles"
    needs = Needs(sound=False, text_columns=("text",) * subtitles, text_required=subtitles)
    return Task(model, [LabelLoss(logits, scheme)], LabelEvaluator(logits, scheme), needs)


SPEC = TaskSpec(build, OpenQaSettings, ("merlot",), labels_of)
