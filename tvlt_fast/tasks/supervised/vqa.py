"""Answering a spoken or written question about an image, by scoring a fixed list of answers."""

import collections
import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import Cells, ClipSettings, Needs
from ...errors import DataError
from ...models.base import Model
from ...models.weights.names import VQA_ANSWERS
from ...settings import setting
from ..task import Answer, Task, TaskSpec
from .labels import read_labels
from .scheme import BadLabel, LabelScheme, LabelSettings, Unlabelled, cell, checked_labels, listed, supervised_task

_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTIONS = "aren't can't couldn't didn't doesn't don't hasn't haven't isn't o'clock wasn't weren't won't you're"
_WORDS = {word: str(value) for value, word in enumerate(_NUMBERS.split())} | {"none": "0", "a": "", "an": "", "the": ""}
_WORDS |= {word.replace("'", ""): word for word in _CONTRACTIONS.split()}


@dataclasses.dataclass(frozen=True)
class VqaSettings(LabelSettings):
    answers: int = setting(VQA_ANSWERS, "how many of the commonest training answers the model chooses from", low=2)


class AnswerLabels(LabelScheme):
    scores_unlabelled = True
    metric = "accuracy"

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places = collections.defaultdict(list)
        for place, label in enumerate(self.labels):
            places[normalised(label)].append(place)
        return dict(places)

    def target(self, cells: Cells) -> Tensor:
        """An answer that is not in the list scores nowhere."""
        target = torch.zeros(len(self.labels))
        for answer, score in soft_scores(cells).items():
            for place in self._places.get(answer, ()):
                target[place] = score
        return target

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    def row_metrics(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {"accuracy": target[~(logits < logits.max())].min().item()}  # of tied answers, the worst counts

    def credits(self, target: Tensor) -> dict[int, float]:
        return {place: target[place].item() for place in target.nonzero()[:, 0].tolist()}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"answer": self.labels[int(logits.argmax())], "score": logits.max().sigmoid().item()}

    def submitted(self, logits: Tensor, cells: Cells) -> Answer | None:
        question = cells.get("question_id")
        if question is None:
            return None
        question = int(question) if str(question).isdecimal() else question
        return {"question_id": question, "answer": self.answer(logits, cells)["answer"]}


@functools.lru_cache(maxsize=2**16)
def normalised(answer: str) -> str:
    """By the benchmark's rules: lower case, digits for numbers, and no articles or punctuation."""
    answer = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)", "", unicodedata.normalize("NFC", answer.lower()))
    words = (_WORDS.get(word, word) for word in re.sub(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""", " ", answer).split())
    return " ".join(filter(None, words)) or answer.strip()


def soft_scores(cells: Cells) -> dict[str, float]:
    """From one answer, the answers of several people, or answers that have their scores already."""
    given = cell(cells, "answer", "label")
    if isinstance(given, list) and all(isinstance(item, dict) and "score" in item for item in given):
        return {normalised(item["answer"]): item["score"] for item in sorted(given, key=lambda item: item["score"])}
    if isinstance(given, dict):
        return {normalised(answer): score for answer, score in given.items() if score is not None}
    people = listed(given)
    if not any(people):
        raise Unlabelled("answer is empty")
    votes = collections.Counter(map(normalised, people))
    total = len(people)
    if total <= 3:
        return dict.fromkeys(votes, 1.0)
    # min(votes / 3, 1), averaged over the ways of leaving one person out.
    return {answer: (n * min((n - 1) / 3, 1) + (total - n) * min(n / 3, 1)) / total for answer, n in votes.items()}


def labels_of(settings: VqaSettings, rows: Iterable[Cells]) -> list[str]:
    if settings.labels_file:
        return read_labels(settings.labels_file)
    totals: dict[str, float] = collections.defaultdict(float)
    for cells in rows:
        with contextlib.suppress(BadLabel):  # `check_rows` names the row
            for answer, score in soft_scores(cells).items():
                totals[answer] += score
    if not totals:
        raise DataError("vqa needs answers to train on, in a column named answer or label")
    return sorted(totals, key=lambda answer: (-totals[answer], answer))[: settings.answers]


def build(model: Model, _settings: VqaSettings, _clips: ClipSettings) -> Task:
    if model.reads_text:
        needs = Needs(sound=False, text_columns=("question", "text"), text_required=True)
    else:
        needs = Needs(sound_required=True)
    return supervised_task(model, AnswerLabels(checked_labels(model, "vqa")), needs)


SPEC = TaskSpec(build, VqaSettings, labels_of=labels_of)
