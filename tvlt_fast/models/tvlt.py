"""TVLT: one transformer over video patches and log-Mel patches (Tang et al., NeurIPS 2022).

"Language" is the side that is not video: audio patches, or in the text-based counterpart, subwords.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import Lengths

from ..batch import Batch, ClipSettings
from ..errors import SettingError
from . import heads, weights
from .base import Model
from .decoder import Decoder
from .patches import FRAME_PATCHES, FRAME_SIZE, VIDEO_PATCH, Part, PatchEmbedding, Patches, interleave, learned
from .text import Text, TextEmbedding
from .transformer import Transformer
from .tvlt_config import TvltConfig

Language = Patches | Text


class Tvlt(Model):
    name, config_class = "tvlt", TvltConfig
    config: TvltConfig

    def __init__(self, config: TvltConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TvltConfig()
        width, patch = config.width, config.audio_patch_size
        self.cls_token = learned(width)
        if self.reads_text:
            self.text_embedding = TextEmbedding(config.vocabulary, config.max_text_tokens, width)
            self.word_head = heads.two_layers(width, width, config.vocabulary, 1e-12)
        else:
            self.audio_embedding = PatchEmbedding(1, patch, config.max_audio_steps, ops.BANDS // patch[1], width)
        self.video_embedding = PatchEmbedding(3, VIDEO_PATCH, config.max_frames, FRAME_PATCHES, width)
        self.encoder = Transformer(width, config.depth, config.heads)
        if config.separate_encoders:  # `encoder` then sees video alone
            self.language_encoder = Transformer(width, config.depth, config.heads)
            self.fusion = Transformer(width, config.fusion_depth, config.heads)
        self.matching_head = heads.matching(width)
        self.ranking_head = heads.matching(width) if config.ranking_head else None
        self.classifier = heads.classifier(width, config.outputs, config.classifier_pooler) if config.outputs else None
        self.decoder = None
        if config.decoder_depth:
            embeddings = ({} if self.reads_text else {"audio": self.audio_embedding}) | {"video": self.video_embedding}
            sizes = config.decoder_width, config.decoder_depth, config.decoder_heads
            self.decoder = Decoder(embeddings, width, *sizes, config.joint_decoding)

    def match(self, video: Tensor, mel: Tensor, mel_lengths: Lengths, frame_counts: Lengths | None = None) -> Tensor:
        """For each clip, the logit that its sound belongs to its frames.

        `video` is [clips, frames, 3, 224, 224], uint8 or float in [-1, 1]; `mel` and `mel_lengths` come from
        `tvlt_kernels.log_mel`. `frame_counts` allows clips with fewer frames, such as images.
        """
        return self.match_head(self.embed(video, mel, mel_lengths, frame_counts))[:, 0]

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

    def embed_clips(self, batch: Batch) -> Tensor:
        language, video = self.inputs_of(batch)
        return self.summarise(language, video.of_clips(torch.arange(len(batch.clips))))

    def inputs_of(self, batch: Batch) -> tuple[Language, Patches]:
        """The video includes the partners that the batch has borrowed."""
        video = self.video_patches(batch.video, batch.frame_counts)
        if self.reads_text:
            return self.subwords([clip.text for clip in batch.clips]), video
        return self.audio_patches(batch.mel(), batch.mel_lengths), video

    def audio_patches(self, mel: Tensor, mel_lengths: Lengths) -> Patches:
        if self.reads_text:
            raise ValueError("this model reads text, not sound: use summarise(subwords(texts), video_patches(video))")
        patches = Patches.of_mel(mel, mel_lengths, self.config.audio_patch_size)
        self._check_mel_frames(patches.source.shape[3])
        return patches

    def video_patches(self, video: Tensor, frame_counts: Lengths | None = None) -> Patches:
        patches = Patches.of_video(video, frame_counts)
        self._check_frames(video.shape[1])
        return patches

    def subwords(self, texts: Sequence[str]) -> Text:
        first, last = map(self.tokenizer.special, ("[CLS]", "[SEP]"))
        rows = (self.tokenizer.encode(text)[: self.config.max_text_tokens - 2] for text in texts)
        return Text.of([[first, *row, last] if row else [] for row in rows])

    def summarise(self, language: Language, video: Patches) -> Tensor:
        """Encode [CLS], language and video together, and return the state of [CLS]."""
        return self.fuse(self.language_tokens(language), self.video_tokens(video))

    def language_tokens(self, language: Language) -> Part:
        """All that does not depend on which video it is paired with."""
        part = self.text_embedding(language) if isinstance(language, Text) else self.audio_embedding(language)
        return _encoded(part, self.language_encoder) if self.config.separate_encoders else part

    def video_tokens(self, video: Patches) -> Part:
        part = self.video_embedding(video)
        return _encoded(part, self.encoder) if self.config.separate_encoders else part

    def fuse(self, language: Part, video: Part, read: Tensor | None = None) -> Tensor:
        """The states of [CLS], or else of the language tokens that `read` flags."""
        cls = Part.repeated(self.cls_token, len(video.counts))
        return self._joint(
            *interleave(cls, language, video, read=[read is None, False if read is None else read, False])
        )

    def reconstruct(
        self, language: Language, video: Patches, shown_audio: Tensor | None, shown_video: Tensor
    ) -> list[Tensor]:
        """Predict the patches that the [clips, slots] masks do not show: a row each, for any audio and for video."""
        if self.decoder is None:
            raise ValueError("this model has no decoder (decoder_depth is 0)")
        frames = video.where(shown_video)
        if isinstance(language, Text):
            parts = interleave(self.language_tokens(language), self.video_tokens(frames), read=[False, True])
            return self.decoder(self._joint(*parts), [video], [frames])
        sound = language.where(shown_audio)  # type: ignore[arg-type]
        encoded = self._joint(*interleave(self.language_tokens(sound), self.video_tokens(frames)))
        return self.decoder(encoded, [language, video], [sound, frames])

    def reconstruction_errors(
        self, language: Language, video: Patches, shown_audio: Tensor | None, shown_video: Tensor
    ) -> list[Tensor]:
        """Each hidden patch's mean squared error, summed: one number for any audio, one for video."""
        predictions = self.reconstruct(language, video, shown_audio, shown_video)
        hidden = [video.where(~shown_video)]
        if isinstance(language, Patches) and shown_audio is not None:
            hidden.insert(0, language.where(~shown_audio))
        return [
            ops.masked_mse(prediction, patches.source, patches.index, patches.size, patches.heights)
            for prediction, patches in zip(predictions, hidden, strict=True)
        ]

    @property
    def match_head(self) -> nn.Module:
        """The one head that scores a pair, in training and after it. Retrieval weights may have their own."""
        return self.matching_head if self.ranking_head is None else self.ranking_head

    @property
    def _joint(self) -> Transformer:
        return self.fusion if self.config.separate_encoders else self.encoder

    @property
    def reads_text(self) -> bool:
        return self.config.language == "text"

    has_words = reads_text

    @property
    def reads_sound(self) -> bool:
        return not self.reads_text

    def essential(self, name: str) -> bool:
        return name.startswith(("encoder.", "cls_token", "video_embedding.weight"))

    def adapted(self, stored: weights.Stored) -> weights.Stored:
        """Both of two separate encoders start from a joint one, and a new ranking head from the matching head."""
        copies = {}
        for name, tensor in stored.tensors.items():
            if self.config.separate_encoders and name.startswith("encoder."):
                copies[f"language_{name}"] = tensor
            if self.config.ranking_head and name.startswith("matching_head."):
                copies[name.replace("matching_head", "ranking_head")] = tensor
        return dataclasses.replace(stored, tensors=copies | stored.tensors)

    def check_fits(self, clips: ClipSettings) -> None:
        if (clips.frame_height, clips.frame_width) != (FRAME_SIZE,) * 2 or clips.sample_rate != ops.SAMPLE_RATE:
            raise SettingError(f"TVLT takes frames of {FRAME_SIZE} x {FRAME_SIZE} and sound at {ops.SAMPLE_RATE} Hz")
        self._check_frames(clips.num_frames)
        if self.reads_sound:
            self._check_mel_frames(ops.count_mel_frames(clips.window_samples))

    def _check_frames(self, frames: int) -> None:
        if frames > self.config.max_frames:
            raise SettingError(f"a clip has {frames} frames, and this model has positions for {self.config.max_frames}")

    def _check_mel_frames(self, frames: int) -> None:
        if frames > (limit := self.config.max_audio_steps * self.config.audio_patch_size[0]):
            raise SettingError(f"a clip has {frames} Mel frames, and this model has positions for {limit}")


def _encoded(part: Part, encoder: Transformer) -> Part:
    """Back in the tokens' own dtype, as it starts the residual stream of the next stack."""
    return Part(encoder(*part).to(part.tokens.dtype), part.counts)
