"""RESERVE's contrastive span training: tell which text, which sound and which frame each mask stands for."""

import dataclasses
import math
from pathlib import Path

import torch
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, ClipInfo, ClipSettings, Needs
from ...errors import SettingError
from ...models.reserve import Reserve
from ...models.reserve.sequences import FRAME_QUERY, MASK, MASK_AUDIO, READ, THIRDS
from ...ranks import Ranks
from ...settings import setting
from ..contrast import check_weights, info_nce
from ..task import ContrastiveObjective, Features, Task, TaskSpec
from .prompts import mel_thirds
from .reserve_sequences import SpanPlan, SpanPlanner, SpanSettings
from .segmented import check_groups

TERMS = {"frame_loss": FRAME_QUERY, "audio_loss": MASK_AUDIO, "text_loss": MASK}  # in the order of the learned scales
MAX_SCALE = 100


@dataclasses.dataclass(frozen=True)
class ReserveSettings(SpanSettings):
    frame_weight: float = setting(1.0, "of the loss on matching frames")
    audio_weight: float = setting(1.0, "of the loss on masked sound")
    text_weight: float = setting(1.0, "of the loss on masked words")

    def __post_init__(self) -> None:
        super().__post_init__()
        of_sound = {} if self.sound_as == "none" else {"audio_weight": self.audio_weight}
        check_weights(frame_weight=self.frame_weight, text_weight=self.text_weight, **of_sound)


class SpanContrast(ContrastiveObjective):
    activation_factor = 0.22

    def __init__(self, model: Reserve, settings: ReserveSettings, segments: int) -> None:
        self.model = model
        self.planner = SpanPlanner(model, segments, settings)
        self.segments = segments
        self.loss_weights = {
            "frame_loss": settings.frame_weight,
            "audio_loss": settings.audio_weight,
            "text_loss": settings.text_weight,
        }
        if settings.sound_as == "none":
            del self.loss_weights["audio_loss"]
        self._counted: tuple[list[ClipInfo], SpanPlan] | None = None  # kept from `counts` for `encode`

    def counts(self, batch: Batch) -> dict[str, int]:
        plan = self._plan(batch.clips)
        self._counted = batch.clips, plan
        kinds, targets = _read_tokens(plan)
        return {term: int(((kinds == TERMS[term]) & (targets >= 0)).sum()) for term in self.loss_weights}

    def encode(self, batch: Batch) -> tuple[Features, dict[str, Tensor]]:
        model = self.model
        counted = self._counted
        self._counted = None
        plan = counted[1] if counted and counted[0] is batch.clips else self._plan(batch.clips)
        frames, frame_tokens = model.encode_frames(batch.own_video())
        kinds, targets = _read_tokens(plan)
        answers = {"frame_loss": frames}
        features = {}
        audio_tokens = None
        if "audio_loss" in self.loss_weights:
            sounds, audio_tokens = model.encode_audio(mel_thirds(batch, self.segments, model.config.audio_frames))
            heard = torch.tensor([clip.samples > 0 for clip in batch.clips]).repeat_interleave(THIRDS * self.segments)
            unasked = heard.index_fill(0, targets[kinds == MASK_AUDIO], False).nonzero()[:, 0]
            answers["audio_loss"] = sounds
            features["audio_loss/negatives"] = _rows(sounds, unasked)
        guesses = model.head(model.encode_jointly(plan.sequences, frame_tokens, audio_tokens))
        answers["text_loss"] = model.encode_spans(plan.spans)

        for term, answer in answers.items():
            asked = ((kinds == TERMS[term]) & (targets >= 0)).nonzero()[:, 0]
            features[f"{term}/guesses"] = _rows(guesses, asked)
            features[f"{term}/answers"] = _rows(answer, targets[asked])
        return features, {}

    def contrast(self, features: Features, ranks: Ranks) -> dict[str, Tensor]:
        scales = dict(zip(TERMS, self.model.log_scales.clamp(max=math.log(MAX_SCALE)).exp(), strict=True))
        losses = {}
        for term in self.loss_weights:
            negatives = features.get(f"{term}/negatives")
            guesses = features[f"{term}/guesses"]
            losses[term] = info_nce(guesses, features[f"{term}/answers"], scales[term], ranks, negatives)
        return losses

    def _plan(self, clips: list[ClipInfo]) -> SpanPlan:
        web_text = self.planner.settings.web_text
        if web_text and not Path(web_text).is_file():
            raise SettingError(f"web_text {web_text} is not a file")
        whole = SpanPlan([], [])
        for place, clip in enumerate(clips):
            plan = self.planner.plan(clip, place, len(whole.spans))
            whole.sequences += plan.sequences
            whole.spans += plan.spans
        return whole


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, ops.to_device(index, tensor.device))


def _read_tokens(plan: SpanPlan) -> tuple[Tensor, ...]:
    """The id of each token that is read, and its target."""
    tokens = (token for sequence in plan.sequences for token in sequence.tokens)
    read = [(token_id, target) for token_id, _segment, target in tokens if token_id in READ]
    return torch.tensor(read).unbind(1)


def build(model: Reserve, settings: ReserveSettings, clips: ClipSettings) -> Task:
    check_groups(clips, settings.group_size)
    objective = SpanContrast(model, settings, clips.num_frames)
    return Task(
        model, [objective], needs=Needs(sound=settings.sound_as != "none", text_columns=("text",), text_required=True)
    )


SPEC = TaskSpec(build, ReserveSettings, ("reserve",))
