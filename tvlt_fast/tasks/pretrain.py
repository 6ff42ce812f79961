"""TVLT's pretraining: matching and masked autoencoding, with masked language modelling in the text counterpart."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch, ClipSettings, Needs
from ..errors import SettingError
from ..models.patches import VIDEO_PATCH, Patches, count_audio_patches
from ..models.tvlt import MaskedInputs, Tvlt
from ..settings import setting
from .alignment import Alignment, AlignmentSettings
from .inputs import language_of, needs_of, own_patches, planner_for, subwords
from .masks import PatchMask, WordMask
from .matching import MatchEvaluator, Matching, MatchRanker
from .pictures import draw_reconstruction
from .planned import PlannedObjective, PlannedPass
from .task import Evaluator, Objective, Task, TaskSpec


@dataclasses.dataclass(frozen=True)
class PretrainSettings(AlignmentSettings):
    modality: str = setting("both", "audio trains the masked autoencoder on sound alone", choices=("both", "audio"))
    matching_weight: float = setting(1.0, "the weight of matching; 0 leaves it out")
    reconstruction_weight: float = setting(0.3, "the weight of masked autoencoding; 0 leaves it out")
    word_weight: float = setting(1.0, "the weight of masked language modelling, for a model that reads text")
    video_mask_ratio: float = setting(0.75, "the share of each frame's patches that is hidden", low=0.01, high=0.99)
    audio_mask_ratio: float = setting(0.75, "the share of the audio patches that is hidden", high=1)
    decoded_ratio: float = setting(1.0, "the share of the hidden patches that training decodes", low=0.01, high=1)
    word_mask_ratio: float = setting(0.15, "the share of the subwords that is predicted", low=0.01, high=1)


class MaskedAutoencoding(PlannedObjective):
    def __init__(self, model: Tvlt, settings: PretrainSettings, frame_size: Sequence[int]) -> None:
        if model.decoder is None:
            raise SettingError("masked autoencoding needs a decoder: set decoder_depth, or reconstruction_weight to 0")
        self.model = model
        self.settings = settings
        self.frame_patches = frame_size[0] // VIDEO_PATCH[0] * (frame_size[1] // VIDEO_PATCH[1])
        terms = ["audio_loss"] if model.reads_sound else []
        if settings.modality == "both":
            terms.append("video_loss")
        self.loss_weights = dict.fromkeys(terms, settings.reconstruction_weight)

    def counts(self, batch: Batch) -> dict[str, int]:
        audio_mask, video_mask = self._masks()
        audio = count_audio_patches(torch.tensor(batch.mel_lengths), self.model.config.audio_patch_size).tolist()
        video = [self.frame_patches * frames for frames in batch.frame_counts[: len(batch.clips)]]
        counts = {
            "audio_loss": sum(audio_mask.quota(patches).decoded for patches in audio),
            "video_loss": sum(video_mask.quota(patches).decoded for patches in video),
        }
        return {term: counts[term] for term in self.loss_weights}

    def plan(self, batch: Batch, piece: int = 0) -> PlannedPass:
        masked = self._masked(batch)

        def losses(predictions: list[Tensor]) -> dict[str, Tensor]:
            return dict(zip(self.loss_weights, reconstruction_errors(predictions, masked), strict=True))

        return PlannedPass(planner_for(self.model, batch).reconstruction(masked), losses)

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        return {"reconstruction": self.draw(batch)}

    def draw(self, batch: Batch) -> Tensor:
        """The first clip's reconstruction."""
        first = dataclasses.replace(batch, clips=batch.clips[:1], waveforms=batch.waveforms[:1])
        masked = self._masked(first)
        with torch.no_grad():
            predictions = self.model(plan=planner_for(self.model, first).reconstruction(masked))
        return draw_reconstruction(masked, predictions)

    def _masks(self) -> tuple[PatchMask, PatchMask]:
        """Validation decodes every hidden patch, so that its losses compare across recipes."""
        decoded_ratio = self.settings.decoded_ratio if self.model.training else 1.0
        return (
            PatchMask("audio", self.settings.audio_mask_ratio, decoded_ratio),
            PatchMask("video", self.settings.video_mask_ratio, decoded_ratio, self.frame_patches),
        )

    def _masked(self, batch: Batch) -> MaskedInputs:
        audio_mask, video_mask = self._masks()
        language = language_of(self.model, batch)
        video = shown_video = None
        if self.settings.modality == "both":
            video, shown_video = video_mask.draw(batch.clips, own_patches(self.model, batch))
        shown_audio = None
        if isinstance(language, Patches):
            language, shown_audio = audio_mask.draw(batch.clips, language)
        return MaskedInputs(language, video, shown_audio, shown_video)


def reconstruction_errors(predictions: list[Tensor], masked: MaskedInputs) -> list[Tensor]:
    """Each hidden patch's mean squared error, summed: one number for any audio, and one for video."""
    errors = []
    for prediction, (patches, shown) in zip(predictions, masked.modalities.values(), strict=True):
        index = patches.where(~shown).index
        errors.append(ops.masked_mse(prediction, patches.source, index, patches.size, patches.heights))
    return errors


class MaskedLanguageModelling(PlannedObjective):
    def __init__(self, model: Tvlt, settings: PretrainSettings) -> None:
        self.model = model
        self.ratio = settings.word_mask_ratio
        self.loss_weights = {"word_loss": settings.word_weight}

    @property
    def mask(self) -> WordMask:
        return WordMask(self.ratio, self.model.tokenizer.special("[MASK]"), range(self.model.config.vocabulary))

    def counts(self, batch: Batch) -> dict[str, int]:
        text = subwords(self.model, [clip.text for clip in batch.clips])
        return {"word_loss": sum(map(self.mask.quota, text.counts.tolist()))}

    def plan(self, batch: Batch, piece: int = 0) -> PlannedPass:
        text = subwords(self.model, [clip.text for clip in batch.clips])
        corrupted, asked = self.mask.draw(batch.clips, text)

        def losses(logits: Tensor) -> dict[str, Tensor]:
            targets = ops.to_device(text.ids[asked], logits.device)
            return {"word_loss": F.cross_entropy(logits.float(), targets, reduction="sum")}

        return PlannedPass(
            planner_for(self.model, batch).words(corrupted, own_patches(self.model, batch), asked), losses
        )


def _planned_objectives(model: Tvlt, settings: PretrainSettings, frame_size: Sequence[int]) -> list[PlannedObjective]:
    objectives: list[PlannedObjective] = []
    if settings.matching_weight and settings.modality == "both":
        drop_ratio = settings.matching_drop_ratio
        objectives.append(Matching(model, settings.matching_weight, False, drop_ratio, settings.hard_negatives))
    if settings.reconstruction_weight:
        objectives.append(MaskedAutoencoding(model, settings, frame_size))
    if settings.word_weight and model.reads_text:
        objectives.append(MaskedLanguageModelling(model, settings))
    return objectives


def build(model: Tvlt, settings: PretrainSettings, clips: ClipSettings) -> Task:
    objectives: list[Objective] = [*_planned_objectives(model, settings, (clips.frame_height, clips.frame_width))]
    if settings.modality == "audio":
        if not (model.reads_sound and settings.reconstruction_weight):
            raise SettingError("pretraining on sound alone needs a model that reads sound, and a reconstruction_weight")
        return Task(model, objectives, Evaluator(), Needs(frames=False, sound_required=True))
    if settings.contrastive_weight:
        objectives.append(Alignment(model, settings))
    if not objectives:
        raise SettingError("matching_weight and reconstruction_weight cannot both be 0")
    if not settings.matching_weight:
        return Task(model, objectives, Evaluator(), needs_of(model))
    return Task(model, objectives, MatchEvaluator(model), needs_of(model), MatchRanker(model, settings))


SPEC = TaskSpec(build, PretrainSettings)


def pretraining_losses(model: nn.Module, batch: Batch, **settings: Any) -> dict[str, Tensor]:
    """The `pretrain` recipe's "loss" on one batch, ready for backward, and each of its terms as a mean.

    `model` is a Tvlt, or a wrapper such as DDP around one, and is called once. Keywords are fields of that recipe,
    such as `video_mask_ratio`. A term to which no clip contributes is 0.
    """
    inner = next((module for module in model.modules() if isinstance(module, Tvlt)), None)
    if inner is None:
        raise TypeError(f"model must be a Tvlt or hold one, and this {type(model).__name__} does not")
    if not batch.clips:
        raise ValueError("the batch has no readable clip")
    batch = batch.to(inner.cls_token.device)
    fields = PretrainSettings(**settings)
    if fields.contrastive_weight:
        raise SettingError("pretraining_losses has no contrastive loss; compute one from model.project, or use train")
    objectives = _planned_objectives(inner, fields, batch.video.shape[3:])
    if not objectives:
        raise SettingError("matching_weight and reconstruction_weight cannot both be 0")
    planned = [objective.plan(batch, 0) for objective in objectives]  # each has one piece in this recipe
    outputs = model(plan=[planned_pass.plan for planned_pass in planned])
    terms = {}
    weighted = []
    for objective, planned_pass, output in zip(objectives, planned, outputs, strict=True):
        counts = objective.counts(batch)
        for term, total in planned_pass.losses(output).items():
            terms[term] = total / max(counts[term], 1)
            if objective.loss_weights[term]:
                weighted.append(objective.loss_weights[term] * terms[term])
    return {"loss": torch.stack(weighted).sum()} | terms
