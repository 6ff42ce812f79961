"""Multiple-choice questions about an image or a video, in the forms of VCR and TVQA."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, Cells, ClipInfo, ClipSettings, Needs
from ...errors import DataError, SettingError
from ...models.heads import logits_of
from ...settings import Settings, setting
from ..supervised.scheme import (
    BadLabel,
    LabelEvaluator,
    LabelLoss,
    LabelScheme,
    Unlabelled,
    cell,
    checked_labels,
    listed,
    rivals_above,
)
from ..task import Answer, Evaluation, Rows, Task, TaskSpec
from .prompts import Prompt, read_prompts

EVIDENCE = {"frames": ("frames",), "subtitles": ("subtitles",), "sound": ("sound",), "both": ("subtitles", "sound")}
KINDS = ("answer", "rationale")  # VCR's two kinds of question are scored by an output each


@dataclasses.dataclass(frozen=True)
class ChoiceSettings(Settings):
    evidence: str = setting("frames", "what goes with the frames; both makes a pass with each", choices=tuple(EVIDENCE))


class ChoiceLabels(LabelScheme):
    metric = "accuracy"

    def choices(self, cells: Cells) -> list[str]:
        choices = listed(cell(cells, "choices"))
        if len(choices) < 2:
            raise BadLabel("choices must list two or more, with | between them")
        return choices

    def target(self, cells: Cells) -> Tensor:
        """The answer is one of the choices, or else its place among them, from 0."""
        cell(cells, "question")
        choices = self.choices(cells)
        answer = str(cell(cells, "answer", "label"))
        if answer not in choices and not (answer.isdecimal() and int(answer) < len(choices)):
            raise BadLabel(f"answer {answer!r} is neither one of the choices nor a place from 0 to {len(choices) - 1}")
        return torch.tensor(choices.index(answer) if answer in choices else int(answer))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {"accuracy": rivals_above(logits, int(target)) == 0}

    def credits(self, target: Tensor) -> dict[int, float]:
        return {int(target): 1.0}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"answer": self.choices(cells)[int(logits.argmax())], "probability": logits.softmax(0).max().item()}


def kind_of(cells: Cells) -> str:
    return "rationale" if str(cells.get("kind")).strip().lower() == "rationale" else "answer"


@dataclasses.dataclass
class _MarkedRows:
    """Rows that note, as they are scored, each one's question_id, its kind and whether it was answered rightly."""

    rows: Rows
    scheme: LabelScheme
    marks: list[tuple[str, str, bool]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.ranks = self.rows.ranks
        self.micro_batch = self.rows.micro_batch

    def clips(self) -> Iterator[Batch]:
        return self.rows.clips()

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        for clip, logits in self.rows.averaged(function):
            with contextlib.suppress(Unlabelled):
                is_right = self.scheme.row_metrics(logits, self.scheme.target(clip.cells))["accuracy"]
                question = clip.cells.get("question_id")
                self.marks.append(("" if question is None else str(question), kind_of(clip.cells), bool(is_right)))
            yield clip, logits


class ChoiceEvaluator(LabelEvaluator):
    """Where some rows ask for rationales, it adds VCR's three scores."""

    def validate(self, task: Task, rows: Rows) -> Evaluation:
        marked = _MarkedRows(rows, self.scheme)
        evaluation = super().validate(task, marked)
        marks = [mark for part in rows.ranks.gather(marked.marks) for mark in part]
        return dataclasses.replace(evaluation, metrics=evaluation.metrics | _vcr_scores(marks))


def _vcr_scores(marks: list[tuple[str, str, bool]]) -> dict[str, float]:
    answers = [(question, is_right) for question, kind, is_right in marks if kind == "answer"]
    rationales = [(question, is_right) for question, kind, is_right in marks if kind == "rationale"]
    if not rationales:
        return {}
    paired = (dict(answers).keys() & dict(rationales).keys()) - {""}
    missed = {question for question, _kind, is_right in marks if not is_right}
    columns = {
        "q_to_a": [is_right for _question, is_right in answers],
        "qa_to_r": [is_right for _question, is_right in rationales],
        "q_to_ar": [question not in missed for question in paired],
    }
    return {name: statistics.fmean(column) for name, column in columns.items() if column}


# From the model, a batch, each clip's choices and the kind of evidence: a score for each choice of each clip, in order.
Scorer = Callable[[Any, Batch, list[list[str]], str], Tensor]


def choice_task(model: Any, settings: ChoiceSettings, scheme: ChoiceLabels, scorer: Scorer) -> Task:
    """Each kind of evidence is an objective of its own. In prediction, their softmaxes are added."""
    kinds = EVIDENCE[settings.evidence]
    sound = "sound" in kinds
    subtitles = "subtitles" in kinds
    if sound and not model.reads_sound:
        raise SettingError(f"{model.name} does not listen: evidence must be frames or subtitles")

    def logits(evidence: str, batch: Batch) -> Tensor:
        """[clips, most choices], with minus infinity past a clip's own."""
        try:
            choices = [scheme.choices(clip.cells) for clip in batch.clips]
            scores = scorer(model, batch, choices, evidence).float()
        except BadLabel as error:  # only `predict` comes here with rows that were not checked
            raise DataError(f"a row needs a question and choices (--text and --choice): {error}") from error
        rows = scores.split([len(row) for row in choices])
        return torch.nn.utils.rnn.pad_sequence(list(rows), True, -torch.inf)

    def combined_logits(batch: Batch) -> Tensor:
        return torch.stack([logits(evidence, batch).log_softmax(1) for evidence in kinds]).logsumexp(0)

    objectives = [LabelLoss(functools.partial(logits, evidence), scheme, f"{evidence}_loss") for evidence in kinds]
    needs = Needs(sound, ("text",) * subtitles, sound_required=sound, text_required=subtitles)
    return Task(model, objectives, ChoiceEvaluator(combined_logits, scheme), needs)


def _classifier_scores(model: Any, batch: Batch, choices: list[list[str]], evidence: str) -> Tensor:
    prompts = []
    columns = []
    for place, clip in enumerate(batch.clips):
        kind = kind_of(clip.cells)
        prompts += [Prompt(place, f"{cell(clip.cells, 'question')} {kind}: {choice}") for choice in choices[place]]
        columns += [[KINDS.index(kind)]] * len(choices[place])
    outputs = logits_of(model.classifier, read_prompts(model, batch, prompts, evidence))
    return outputs.gather(1, ops.to_device(torch.tensor(columns), outputs.device))[:, 0]


def build(model: Any, settings: ChoiceSettings, _clips: ClipSettings) -> Task:
    checked_labels(model, "choice", KINDS)
    return choice_task(model, settings, ChoiceLabels(), _classifier_scores)


SPEC = TaskSpec(build, ChoiceSettings, ("reserve", "merlot"), lambda _settings, _rows: list(KINDS))
