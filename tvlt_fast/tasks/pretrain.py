"""TVLT's pretraining: matching and masked autoencoding, with masked language modelling in the text counterpart."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipSettings
from ..errors import SettingError
from ..models.patches import FRAME_PATCHES, Patches, count_audio_patches
from ..models.tvlt import Language, Tvlt
from ..ranks import Ranks
from ..settings import Settings, setting
from .inputs import needs_of
from .masks import PatchMask, WordMask
from .matching import MatchEvaluator, Matching, MatchRanker
from .pictures import draw_reconstruction
from .task import Evaluator, Objective, Task, TaskSpec


@dataclasses.dataclass(frozen=True)
class PretrainSettings(Settings):
    matching_weight: float = setting(1.0, "the weight of matching; 0 leaves it out")
    reconstruction_weight: float = setting(0.3, "the weight of masked autoencoding; 0 leaves it out")
    word_weight: float = setting(1.0, "the weight of masked language modelling, for a model that reads text")
    video_mask_ratio: float = setting(0.75, "the share of each frame's patches that is hidden", low=0.01, high=0.99)
    audio_mask_ratio: float = setting(0.75, "the share of the audio patches that is hidden", high=1)
    matching_drop_ratio: float = setting(0.0, "the share of the patches that matching drops in training", high=0.99)
    decoded_ratio: float = setting(1.0, "the share of the hidden patches that training decodes", low=0.01, high=1)
    word_mask_ratio: float = setting(0.15, "the share of the subwords that is predicted", low=0.01, high=1)


class MaskedAutoencoding(Objective):
    def __init__(self, model: Tvlt, settings: PretrainSettings) -> None:
        if model.decoder is None:
            raise SettingError("masked autoencoding needs a decoder: set decoder_depth, or reconstruction_weight to 0")
        self.model = model
        self.settings = settings
        terms = ["video_loss"] if model.reads_text else ["audio_loss", "video_loss"]
        self.loss_weights = dict.fromkeys(terms, settings.reconstruction_weight)

    def counts(self, batch: Batch) -> dict[str, int]:
        audio_mask, video_mask = self._masks()
        audio = count_audio_patches(torch.tensor(batch.mel_lengths), self.model.config.audio_patch_size).tolist()
        video = [FRAME_PATCHES * frames for frames in batch.frame_counts[: len(batch.clips)]]
        counts = {
            "audio_loss": sum(audio_mask.quota(patches).decoded for patches in audio),
            "video_loss": sum(video_mask.quota(patches).decoded for patches in video),
        }
        return {term: counts[term] for term in self.loss_weights}

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        return dict(zip(self.loss_weights, self.model.reconstruction_errors(*self._masked(batch)), strict=True))

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        return {"reconstruction": self.draw(batch)}

    def draw(self, batch: Batch) -> Tensor:
        """The first clip's reconstruction."""
        first = dataclasses.replace(batch, clips=batch.clips[:1], waveforms=batch.waveforms[:1])
        return draw_reconstruction(self.model, *self._masked(first))

    def _masks(self) -> tuple[PatchMask, PatchMask]:
        """Validation decodes every hidden patch, so that its losses compare across recipes."""
        decoded_ratio = self.settings.decoded_ratio if self.model.training else 1.0
        return (
            PatchMask("audio", self.settings.audio_mask_ratio, decoded_ratio),
            PatchMask("video", self.settings.video_mask_ratio, decoded_ratio),
        )

    def _masked(self, batch: Batch) -> tuple[Language, Patches, Tensor | None, Tensor]:
        audio_mask, video_mask = self._masks()
        language, video = self.model.inputs_of(batch)
        video, shown_video = video_mask.draw(batch.clips, video.of_clips(torch.arange(len(batch.clips))))
        shown_audio = None
        if isinstance(language, Patches):
            language, shown_audio = audio_mask.draw(batch.clips, language)
        return language, video, shown_audio, shown_video


class MaskedLanguageModelling(Objective):
    def __init__(self, model: Tvlt, settings: PretrainSettings) -> None:
        self.model = model
        self.ratio = settings.word_mask_ratio
        self.loss_weights = {"word_loss": settings.word_weight}

    @property
    def mask(self) -> WordMask:
        return WordMask(self.ratio, self.model.tokenizer.special("[MASK]"), range(self.model.config.vocabulary))

    def counts(self, batch: Batch) -> dict[str, int]:
        text = self.model.subwords([clip.text for clip in batch.clips])
        return {"word_loss": sum(map(self.mask.quota, text.counts.tolist()))}

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        text, video = self.model.inputs_of(batch)
        assert not isinstance(text, Patches)
        corrupted, asked = self.mask.draw(batch.clips, text)
        frames = self.model.video_tokens(video.of_clips(torch.arange(len(batch.clips))))
        states = self.model.fuse(self.model.language_tokens(corrupted), frames, asked[text.present])
        targets = ops.to_device(text.ids[asked], states.device)
        return {"word_loss": F.cross_entropy(self.model.word_head(states).float(), targets, reduction="sum")}


def build(model: Tvlt, settings: PretrainSettings, _clips: ClipSettings | None = None) -> Task:
    objectives: list[Objective] = []
    if settings.matching_weight:
        objectives.append(Matching(model, settings.matching_weight, drop_ratio=settings.matching_drop_ratio))
    if settings.reconstruction_weight:
        objectives.append(MaskedAutoencoding(model, settings))
    if settings.word_weight and model.reads_text:
        objectives.append(MaskedLanguageModelling(model, settings))
    if not objectives:
        raise SettingError("matching_weight and reconstruction_weight cannot both be 0")
    if not settings.matching_weight:
        return Task(model, objectives, Evaluator(), needs_of(model))
    return Task(model, objectives, MatchEvaluator(model), needs_of(model), MatchRanker(model))


SPEC = TaskSpec(build, PretrainSettings)
