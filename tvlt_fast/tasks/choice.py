"""Multiple-choice questions about an image or a video, in the forms of VCR and TVQA."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, Cells, Needs
from ..errors import DataError, SettingError
from ..models.base import Prompt
from ..settings import Settings, setting
from .supervised import BadLabel, Supervised, cell, listed, rivals_above
from .task import Answer, Pass

EVIDENCE = {"frames": ("frames",), "subtitles": ("subtitles",), "sound": ("sound",), "both": ("subtitles", "sound")}


@dataclasses.dataclass(frozen=True)
class ChoiceSettings(Settings):
    evidence: str = setting("frames", "what goes with the frames; both makes a pass with each", choices=tuple(EVIDENCE))


class Choice(Supervised):
    settings_class: ClassVar[type[Settings]] = ChoiceSettings
    models: ClassVar[tuple[str, ...]] = ("reserve", "merlot")
    fixed_labels: ClassVar[tuple[str, ...]] = (
        "answer",
        "rationale",
    )  # VCR's two kinds of question are scored by an output each
    model: Any

    def __init__(self, model: Any, settings: ChoiceSettings) -> None:
        super().__init__(model, settings)
        self.evidence = EVIDENCE[settings.evidence]
        if "sound" in self.evidence and not model.reads_sound:
            raise SettingError(f"{model.name} does not listen: evidence must be frames or subtitles")

    @property
    def needs(self) -> Needs:
        sound, subtitles = "sound" in self.evidence, "subtitles" in self.evidence
        return Needs(sound, ("text",) * subtitles, sound_required=sound, text_required=subtitles)

    def choices(self, cells: Cells) -> list[str]:
        if len(choices := listed(cell(cells, "choices"))) < 2:
            raise BadLabel("choices must list two or more, with | between them")
        return choices

    def target(self, cells: Cells) -> Tensor:
        """The answer is one of the choices, or else its place among them, from 0."""
        cell(cells, "question")
        choices, answer = self.choices(cells), str(cell(cells, "answer", "label"))
        if answer not in choices and not (answer.isdecimal() and int(answer) < len(choices)):
            raise BadLabel(f"answer {answer!r} is neither one of the choices nor a place from 0 to {len(choices) - 1}")
        return torch.tensor(choices.index(answer) if answer in choices else int(answer))

    @property
    def weights(self) -> dict[str, float]:
        return {f"{evidence}_loss": 1.0 for evidence in self.evidence}

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(self.weights, len(batch.clips))

    def passes(self, batch: Batch) -> list[Pass]:
        def summed(evidence: str) -> dict[str, Tensor]:
            return {f"{evidence}_loss": self.loss(self._logits(batch, evidence), self.targets(batch))}

        return [functools.partial(summed, evidence) for evidence in self.evidence]

    def logits(self, batch: Batch) -> Tensor:
        """[clips, most choices], with minus infinity past a clip's own. Two kinds of evidence add their softmaxes."""
        return torch.stack([self._logits(batch, evidence).log_softmax(1) for evidence in self.evidence]).logsumexp(0)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def judge(self, logits: Tensor, target: Tensor) -> dict[str, float]:
        return {"accuracy": rivals_above(logits, int(target)) == 0}

    def answer(self, logits: Tensor, cells: Cells) -> Answer:
        return {"answer": self.choices(cells)[int(logits.argmax())], "probability": logits.softmax(0).max().item()}

    def scores(self, batch: Batch, evidence: dict[str, bool]) -> Tensor:
        """One for each choice of each clip, in order."""
        prompts, kinds = [], []
        for place, clip in enumerate(batch.clips):
            kind = "rationale" if str(clip.cells.get("kind")).lower() == "rationale" else "answer"
            choices = self.choices(clip.cells)
            prompts += [Prompt(place, f"{cell(clip.cells, 'question')} {kind}: {choice}") for choice in choices]
            kinds += [[self.fixed_labels.index(kind)]] * len(choices)
        outputs = self.model.classifier(self.model.read(batch, prompts, **evidence))
        return outputs.gather(1, ops.to_device(torch.tensor(kinds), outputs.device))[:, 0]

    def _logits(self, batch: Batch, evidence: str) -> Tensor:
        try:
            scores = self.scores(batch, {"subtitles": evidence == "subtitles", "sound": evidence == "sound"}).float()
        except BadLabel as error:  # only `predict` comes here with rows that were not checked
            raise DataError(f"a row needs a question and choices (--text and --choice): {error}") from error
        rows = scores.split([len(self.choices(clip.cells)) for clip in batch.clips])
        return torch.nn.utils.rnn.pad_sequence(list(rows), True, -torch.inf)
