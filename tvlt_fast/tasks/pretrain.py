"""TVLT's pretraining: vision-audio matching and masked autoencoding."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch
from ..errors import SettingError
from ..models.patches import FRAME_PATCHES, Patches, count_audio_patches
from ..models.tvlt import Tvlt
from ..settings import Settings, setting
from . import masks
from .pictures import draw_reconstruction
from .task import Pass, Task


@dataclasses.dataclass(frozen=True)
class PretrainSettings(Settings):
    matching_weight: float = setting(1.0, "the weight of vision-audio matching; 0 leaves it out")
    reconstruction_weight: float = setting(0.3, "the weight of masked autoencoding; 0 leaves it out")
    video_mask_ratio: float = setting(0.75, "the share of each frame's patches that is hidden", low=0.01, high=0.99)
    audio_mask_ratio: float = setting(0.75, "the share of the audio patches that is hidden", high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.matching_weight or self.reconstruction_weight):
            raise SettingError("matching_weight and reconstruction_weight cannot both be 0")


class Pretrain(Task):
    settings_class = PretrainSettings
    model: Tvlt
    settings: PretrainSettings

    def __init__(self, model: Tvlt, settings: PretrainSettings) -> None:
        super().__init__(model, settings)
        if settings.reconstruction_weight and model.decoder is None:
            raise SettingError("masked autoencoding needs a decoder: set decoder_depth, or reconstruction_weight to 0")

    @property
    def weights(self) -> dict[str, float]:
        matching, reconstruction = self.settings.matching_weight, self.settings.reconstruction_weight
        weights = {"matching_loss": matching, "matching_accuracy": 0.0} if matching else {}
        return weights | ({"audio_loss": reconstruction, "video_loss": reconstruction} if reconstruction else {})

    def counts(self, batch: Batch) -> dict[str, int]:
        audio = count_audio_patches(torch.tensor(batch.mel_lengths), self.model.config.audio_patch_size).tolist()
        hidden_a_frame = FRAME_PATCHES - masks.count_shown(FRAME_PATCHES, self.settings.video_mask_ratio)
        pairs = len(matching_pairs(batch))
        return {
            "matching_loss": pairs,
            "matching_accuracy": pairs,
            "audio_loss": sum(count - masks.count_shown(count, self.settings.audio_mask_ratio) for count in audio),
            "video_loss": hidden_a_frame * sum(batch.frame_counts[: len(batch.clips)]),
        }

    def passes(self, batch: Batch) -> list[Pass]:
        patches, pairs = self._patches(batch), matching_pairs(batch)
        passes: list[Pass] = []
        if self.settings.matching_weight and pairs:
            passes.append(functools.partial(self._match, *patches, torch.tensor(pairs)))
        if self.settings.reconstruction_weight:
            passes.append(functools.partial(self._reconstruct, *patches, batch))
        return passes

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        if self.model.decoder is None:
            return {}
        first = dataclasses.replace(batch, clips=batch.clips[:1], waveforms=batch.waveforms[:1])
        return {"reconstruction": draw_reconstruction(self.model, *self._masked(*self._patches(first), first))}

    def _patches(self, batch: Batch) -> tuple[Patches, Patches]:
        audio = self.model.audio_patches(batch.mel(), batch.mel_lengths)
        return audio, self.model.video_patches(batch.video, batch.frame_counts)

    def _match(self, audio: Patches, video: Patches, pairs: Tensor) -> dict[str, Tensor]:
        sound, frames = pairs.unbind(1)
        logits = self.model.matching_head(self.model.summarise(audio.of_clips(sound), video.of_clips(frames)))[:, 0]
        belongs = ops.to_device(sound == frames, logits.device)
        loss = F.binary_cross_entropy_with_logits(logits.float(), belongs.float(), reduction="sum")
        return {"matching_loss": loss, "matching_accuracy": ((logits > 0) == belongs).sum()}

    def _masked(self, audio: Patches, video: Patches, batch: Batch) -> tuple[Patches, Patches, Tensor, Tensor]:
        video = video.of_clips(torch.arange(len(batch.clips)))  # without the borrowed partners
        shown_audio = masks.shown_audio(batch.clips, audio, self.settings.audio_mask_ratio)
        return audio, video, shown_audio, masks.shown_video(batch.clips, video, self.settings.video_mask_ratio)

    def _reconstruct(self, audio: Patches, video: Patches, batch: Batch) -> dict[str, Tensor]:
        audio_error, video_error = self.model.reconstruction_errors(*self._masked(audio, video, batch))
        return {"audio_loss": audio_error, "video_loss": video_error}


def matching_pairs(batch: Batch) -> list[tuple[int, int]]:
    """(whose sound, whose frames), with the partner's frames half the time.

    A clip with no sound sits out. So does one with no partner from another video, whose answer would be certain.
    """
    return [
        (place, clip.partner if clip.random("negative").random() < 0.5 else place)
        for place, clip in enumerate(batch.clips)
        if clip.samples and clip.partner is not None
    ]
