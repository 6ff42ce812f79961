"""TVLT: one transformer over video patches and log-Mel patches (Tang et al., NeurIPS 2022)."""

import dataclasses
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels.tensors import Lengths

from ..batch import ClipSettings
from ..errors import SettingError
from ..settings import Settings, setting
from . import heads, weights
from .decoder import Decoder
from .patches import FRAME_PATCHES, FRAME_SIZE, VIDEO_PATCH, PatchEmbedding, Patches, interleave, learned
from .transformer import Transformer


@dataclasses.dataclass(frozen=True)
class TvltConfig(Settings):
    width: int = setting(768, "the encoder's width", low=1)
    depth: int = setting(12, "the encoder's layers", low=1)
    heads: int = setting(12, "the encoder's attention heads", low=1)
    decoder_width: int = setting(512, "the decoder's width", low=1)
    decoder_depth: int = setting(8, "the decoder's layers; 0 for no decoder")
    decoder_heads: int = setting(16, "the decoder's attention heads", low=1)
    joint_decoding: bool = setting(False, "decode audio and video as one sequence")
    audio_patch: str = setting("16x16", "an audio patch's Mel frames x bands", choices=("16x16", "2x128"))
    max_frames: int = setting(64, "the most video frames that a clip may have", low=1)
    max_audio_steps: int = setting(1020, "the most audio patches along time that a clip may have", low=1)
    outputs: int = setting(0, "the classifier's outputs; 0 for no classifier")
    classifier_pooler: bool = setting(True, "start the classifier with a dense layer and tanh, as the authors do")
    ranking_head: bool = setting(False, "have a second matching head, as the released retrieval weights do")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads or self.decoder_width % self.decoder_heads:
            raise SettingError("width must be a multiple of heads, and decoder_width of decoder_heads")

    @property
    def audio_patch_size(self) -> tuple[int, int]:
        frames, bands = self.audio_patch.split("x")
        return int(frames), int(bands)


class Tvlt(nn.Module):
    load_report: weights.LoadReport  # set by from_pretrained

    def __init__(self, config: TvltConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TvltConfig()
        width, audio_patch = config.width, config.audio_patch_size
        self.cls_token = learned(width)
        self.audio_embedding = PatchEmbedding(
            1, audio_patch, config.max_audio_steps, ops.BANDS // audio_patch[1], width
        )
        self.video_embedding = PatchEmbedding(3, VIDEO_PATCH, config.max_frames, FRAME_PATCHES, width)
        self.encoder = Transformer(width, config.depth, config.heads)
        self.matching_head = heads.matching(width)
        self.ranking_head = heads.matching(width) if config.ranking_head else None
        self.classifier = heads.classifier(width, config.outputs, config.classifier_pooler) if config.outputs else None
        self.decoder = None
        if config.decoder_depth:
            embeddings = {"audio": self.audio_embedding, "video": self.video_embedding}
            sizes = config.decoder_width, config.decoder_depth, config.decoder_heads
            self.decoder = Decoder(embeddings, width, *sizes, config.joint_decoding)

    @classmethod
    def from_pretrained(cls, source: str | PathLike, **config: Any) -> Self:
        """Load a run, an export, a released checkpoint or ImageNet MAE weights; see docs/model.md.

        Keywords override fields of the stored configuration. `load_report` says what was loaded.
        """
        stored = weights.read(source)
        model = cls(TvltConfig(**stored.config | config))
        model.load_report = weights.load_into(model, stored)
        return model.eval()

    def save_pretrained(self, folder: str | PathLike, **extras: Any) -> None:
        """Write model.safetensors and config.json, with any `extras`, into `folder`, which must hold neither."""
        weights.write(folder, dataclasses.asdict(self.config), self.state_dict(), **extras)

    def check_fits(self, clips: ClipSettings) -> None:
        """Raise unless the model can take such clips."""
        if (clips.frame_height, clips.frame_width, clips.sample_rate) != (FRAME_SIZE, FRAME_SIZE, ops.SAMPLE_RATE):
            raise SettingError(f"TVLT takes frames of {FRAME_SIZE} x {FRAME_SIZE} and sound at {ops.SAMPLE_RATE} Hz")
        self._check_frames(clips.num_frames)
        self._check_mel_frames(ops.count_mel_frames(clips.window_samples))

    def match(self, video: Tensor, mel: Tensor, mel_lengths: Lengths, frame_counts: Lengths | None = None) -> Tensor:
        """For each clip, the logit that its sound belongs to its frames.

        `video` is [clips, frames, 3, 224, 224], uint8 or float in [-1, 1]; `mel` and `mel_lengths` come from
        `tvlt_kernels.log_mel`. `frame_counts` allows clips with fewer frames, such as images.
        """
        return self.matching_head(self.embed(video, mel, mel_lengths, frame_counts))[:, 0]

    forward = match

    def classify(self, video: Tensor, mel: Tensor, mel_lengths: Lengths, frame_counts: Lengths | None = None) -> Tensor:
        """The classifier's logits, [clips, outputs]. The arguments are those of `match`."""
        if self.classifier is None:
            raise ValueError("this model has no classifier (outputs is 0)")
        return self.classifier(self.embed(video, mel, mel_lengths, frame_counts))

    def embed(self, video: Tensor, mel: Tensor, mel_lengths: Lengths, frame_counts: Lengths | None = None) -> Tensor:
        """Each clip's [CLS] state, [clips, width]. The arguments are those of `match`."""
        if len(video) != len(mel):
            raise ValueError(f"video has {len(video)} clips but mel has {len(mel)}")
        return self.summarise(self.audio_patches(mel, mel_lengths), self.video_patches(video, frame_counts))

    def audio_patches(self, mel: Tensor, mel_lengths: Lengths) -> Patches:
        patches = Patches.of_mel(mel, mel_lengths, self.config.audio_patch_size)
        self._check_mel_frames(patches.source.shape[3])
        return patches

    def video_patches(self, video: Tensor, frame_counts: Lengths | None = None) -> Patches:
        patches = Patches.of_video(video, frame_counts)
        self._check_frames(video.shape[1])
        return patches

    def summarise(self, audio: Patches, video: Patches) -> Tensor:
        """Encode [CLS], audio and video together, and return the state of [CLS]."""
        clips = len(video.ids)
        cls_tokens = self.cls_token.expand(clips, -1), torch.ones(clips, dtype=torch.int64)
        tokens, lengths = interleave(cls_tokens, self.audio_embedding(audio), self.video_embedding(video))
        is_cls = torch.zeros(len(tokens), dtype=torch.bool).index_fill(0, lengths.cumsum(0) - lengths, True)
        return self.encoder(tokens, lengths, is_cls)

    def reconstruct(self, audio: Patches, video: Patches, shown_audio: Tensor, shown_video: Tensor) -> list[Tensor]:
        """Predict the patches that the [clips, slots] masks do not show: a row each, for audio and for video."""
        if self.decoder is None:
            raise ValueError("this model has no decoder (decoder_depth is 0)")
        visible = audio.where(shown_audio), video.where(shown_video)
        encoded = self.encoder(*interleave(self.audio_embedding(visible[0]), self.video_embedding(visible[1])))
        return self.decoder(encoded, (audio, video), visible)

    def reconstruction_errors(
        self, audio: Patches, video: Patches, shown_audio: Tensor, shown_video: Tensor
    ) -> list[Tensor]:
        """Each hidden patch's mean squared error, summed: one number for audio, one for video."""
        predictions = self.reconstruct(audio, video, shown_audio, shown_video)
        hidden = audio.where(~shown_audio), video.where(~shown_video)
        return [
            ops.masked_mse(prediction, patches.source, patches.index, patches.size, patches.heights)
            for prediction, patches in zip(predictions, hidden, strict=True)
        ]

    def _check_frames(self, frames: int) -> None:
        if frames > self.config.max_frames:
            raise SettingError(f"a clip has {frames} frames, and this model has positions for {self.config.max_frames}")

    def _check_mel_frames(self, frames: int) -> None:
        if frames > (limit := self.config.max_audio_steps * self.config.audio_patch_size[0]):
            raise SettingError(f"a clip has {frames} Mel frames, and this model has positions for {limit}")
