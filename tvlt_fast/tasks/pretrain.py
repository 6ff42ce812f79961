"""TVLT's pretraining: matching and masked autoencoding, with masked language modelling in the text counterpart."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..errors import SettingError
from ..models.patches import FRAME_PATCHES, Patches, count_audio_patches
from ..models.text import Text
from ..models.tvlt import Language, Tvlt
from ..settings import Settings, setting
from . import masks
from .pictures import draw_reconstruction
from .retrieval import Retrieval
from .task import Pass, Rows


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


class Pretrain(Retrieval):
    settings_class = PretrainSettings
    settings: PretrainSettings

    def __init__(self, model: Tvlt, settings: PretrainSettings) -> None:
        super().__init__(model, settings)
        if not self.weights:
            raise SettingError("matching_weight and reconstruction_weight cannot both be 0")
        if settings.reconstruction_weight and model.decoder is None:
            raise SettingError("masked autoencoding needs a decoder: set decoder_depth, or reconstruction_weight to 0")

    @property
    def weights(self) -> dict[str, float]:
        matching, reconstruction = self.settings.matching_weight, self.settings.reconstruction_weight
        language = {"word_loss": self.settings.word_weight} if self.model.reads_text else {"audio_loss": reconstruction}
        losses = {term: weight for term, weight in (language | {"video_loss": reconstruction}).items() if weight}
        return ({"matching_loss": matching, "matching_accuracy": 0.0} if matching else {}) | losses

    def pairs(self, batch: Batch) -> list[tuple[int, int]]:
        """One of each clip's two: the partner's frames half the time."""
        negative = [clip.random("negative").random() < 0.5 for clip in batch.clips]
        return [(said, shown) for said, shown in super().pairs(batch) if (said != shown) == negative[said]]

    def counts(self, batch: Batch) -> dict[str, int]:
        audio = count_audio_patches(torch.tensor(batch.mel_lengths), self.model.config.audio_patch_size).tolist()
        hidden_a_frame = FRAME_PATCHES - masks.count_shown(FRAME_PATCHES, self.settings.video_mask_ratio)
        hidden = {"video_loss": [hidden_a_frame * frames for frames in batch.frame_counts[: len(batch.clips)]]}
        counts = super().counts(batch)
        if self.model.reads_text:
            counts["word_loss"] = int(self._hidden_words(batch)[2].sum())
        else:
            hidden["audio_loss"] = [count - masks.count_shown(count, self.settings.audio_mask_ratio) for count in audio]
        for term, by_clip in hidden.items():
            counts[term] = sum(masks.count_sampled(count, self._decoded_ratio) for count in by_clip)
        return counts

    def passes(self, batch: Batch) -> list[Pass]:
        language, video = self.model.inputs_of(batch)
        passes = self._matching_passes(language, video, batch) if self.settings.matching_weight else []
        if self.settings.reconstruction_weight:
            passes.append(functools.partial(self._reconstruct, language, video, batch))
        if "word_loss" in self.weights and language.counts.any():
            passes.append(functools.partial(self._fill_in_words, video, batch))
        return passes

    def score(self, rows: Rows) -> dict[str, float]:
        return self.validate(rows)

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        return {"reconstruction": self.draw(batch)} if self.settings.reconstruction_weight else {}

    def draw(self, batch: Batch) -> Tensor:
        """The first clip's reconstruction."""
        first = dataclasses.replace(batch, clips=batch.clips[:1], waveforms=batch.waveforms[:1])
        return draw_reconstruction(self.model, *self._masked(*self.model.inputs_of(first), first))

    def _masked(
        self, language: Language, video: Patches, batch: Batch
    ) -> tuple[Language, Patches, Tensor | None, Tensor]:
        video, shown_audio = video.of_clips(torch.arange(len(batch.clips))), None  # without the borrowed partners
        if isinstance(language, Patches):
            shown_audio = masks.shown_audio(batch.clips, language, self.settings.audio_mask_ratio)
        return language, video, shown_audio, masks.shown_video(batch.clips, video, self.settings.video_mask_ratio)

    @property
    def _decoded_ratio(self) -> float:
        """Validation does all the maths, so that its losses compare across recipes."""
        return self.settings.decoded_ratio if self.model.training else 1.0

    def _matching_inputs(self, language: Language, video: Patches, clips: list[ClipInfo]) -> tuple[Language, Patches]:
        """DropToken (Akbari et al., 2021). Subwords are few, and all are kept."""
        kept = 1 - self.settings.matching_drop_ratio
        if kept == 1 or not self.model.training:
            return language, video
        if isinstance(language, Patches):
            language = language.where(masks.sampled(clips, language.present, kept, "audio drop"))
        return language, video.where(masks.sampled(clips, video.present, kept, "video drop"))

    def _decoded(self, patches: Patches, shown: Tensor, batch: Batch, purpose: str) -> Patches:
        """The shown patches and those hidden ones that the decoder is asked for; it never sees the others."""
        if self._decoded_ratio == 1:
            return patches
        return patches.where(shown | masks.sampled(batch.clips, patches.present & ~shown, self._decoded_ratio, purpose))

    def _reconstruct(self, language: Language, video: Patches, batch: Batch) -> dict[str, Tensor]:
        language, video, shown_audio, shown_video = self._masked(language, video, batch)
        video = self._decoded(video, shown_video, batch, "decoded video")
        if isinstance(language, Patches) and shown_audio is not None:
            language = self._decoded(language, shown_audio, batch, "decoded audio")
        *audio, frames = self.model.reconstruction_errors(language, video, shown_audio, shown_video)
        return ({"audio_loss": audio[0]} if audio else {}) | {"video_loss": frames}

    def _hidden_words(self, batch: Batch) -> tuple[Text, Text, Tensor]:
        text, ids = self.model.subwords([clip.text for clip in batch.clips]), range(self.model.config.vocabulary)
        mask_id = self.model.tokenizer.special("[MASK]")
        return text, *masks.hidden_words(batch.clips, text, self.settings.word_mask_ratio, mask_id, ids)

    def _fill_in_words(self, video: Patches, batch: Batch) -> dict[str, Tensor]:
        text, corrupted, asked = self._hidden_words(batch)
        frames = self.model.video_tokens(video.of_clips(torch.arange(len(batch.clips))))
        logits = self.model.word_head(
            self.model.fuse(self.model.language_tokens(corrupted), frames, asked[text.present])
        )
        return {
            "word_loss": F.cross_entropy(logits.float(), ops.to_device(text.ids[asked], logits.device), reduction="sum")
        }
