"""TVLT: one transformer over video patches and log-Mel patches (Tang et al., NeurIPS 2022).

Every use is one `forward`, which runs a plan from plan.py and never waits for the device.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels import Lengths

from ...batch import ClipSettings
from ...errors import SettingError
from .. import heads
from ..base import Model
from ..layers import learned
from ..packing import join
from ..patches import FRAME_PATCHES, FRAME_SIZE, VIDEO_PATCH, PatchEmbedding, Patches
from ..text import TextEmbedding
from ..transformer import BlockOptions, Transformer
from ..weights import storage
from .config import TvltConfig
from .decoder import Decoder
from .features import Features, unpack_features
from .plan import FusionPlan, ModalityPlan, Output, Plan, Planner, StaticPlanner


class Tvlt(Model):
    name = "tvlt"
    config_class = TvltConfig
    config: TvltConfig

    def __init__(self, config: TvltConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TvltConfig()
        width = config.width
        self.cls_token = learned(width)
        embeddings = {}
        if self.reads_text:
            self.text_embedding = TextEmbedding(config.vocabulary, config.max_text_tokens, width)
            self.word_head = heads.two_layers(width, width, config.vocabulary, 1e-12)
        else:
            patch = config.audio_patch_size
            self.audio_embedding = PatchEmbedding(1, patch, config.max_audio_steps, ops.BANDS // patch[1], width)
            embeddings["audio"] = self.audio_embedding
        self.video_embedding = PatchEmbedding(3, VIDEO_PATCH, config.max_frames, FRAME_PATCHES, width)
        embeddings["video"] = self.video_embedding
        options = BlockOptions(drop_path=config.drop_path)
        self.encoder = Transformer(width, config.depth, config.heads, options)
        if config.separate_encoders:  # `encoder` then sees video alone
            self.language_encoder = Transformer(width, config.depth, config.heads, options)
            self.fusion = Transformer(width, config.fusion_depth, config.heads, options)
        self.matching_head = heads.matching(width)
        self.ranking_head = heads.matching(width) if config.ranking_head else None
        self.classifier = None
        if config.outputs and config.linear_classifier:
            self.classifier = heads.one_layer(width, config.outputs)
        elif config.outputs:
            self.classifier = heads.classifier(width, config.outputs, config.classifier_pooler)
        self.decoder = None
        if config.decoder_depth:
            self.decoder = Decoder(embeddings, width, config.decoder_width, config.decoder_depth, config.decoder_heads)

    def forward(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
        *,
        plan: Plan | list[Plan] | None = None,
    ) -> Any:
        """The classifier's logits, [clips, outputs], if there is one, and else those of `match`.

        `video` is [clips, frames, 3, 224, 224], uint8 or float in [-1, 1]; `mel` and `mel_lengths` come from
        `tvlt_kernels.log_mel`. Either modality may be left out, and a clip without a length fills its tensor.
        Given a `plan` instead, or several, it returns what each asks for.
        """
        if plan is None:
            plan = self.plan(video, mel, mel_lengths, frame_counts)
        elif video is not None or mel is not None:
            raise ValueError("a plan holds its own video and mel")
        return [self._run(one) for one in plan] if isinstance(plan, list) else self._run(plan)

    def match(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """For each clip, the logit that its sound belongs to its frames."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="match"))

    def classify(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """The classifier's logits, [clips, outputs]."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="classify"))

    def embed(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """Each clip's [CLS] state, [clips, width]."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="embed"))

    def encode(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
        layers: Sequence[int] = (),
    ) -> Features:
        """[CLS], and the tokens on their grids: after the final norm, and after each of the blocks in `layers`."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="encode", layers=layers))

    def plan(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
        *,
        output: Output | None = None,
        layers: Sequence[int] = (),
        static: bool = False,
    ) -> Plan:
        """Check the inputs, and plan the pass that gives `output`: "match", "classify", "embed" or "encode".

        A `static` plan, which torch.compile and torch.export always get, never reads a length: see StaticPlanner.
        """
        output = output or ("match" if self.classifier is None else "classify")
        if output not in ("match", "classify", "embed", "encode"):
            raise ValueError(f"output must be match, classify, embed or encode, not {output!r}")
        if (mel is None and mel_lengths is not None) or (video is None and frame_counts is not None):
            raise ValueError("mel_lengths needs mel, and frame_counts needs video")
        if video is not None and mel is not None and output in ("classify", "embed"):
            if self.modality == "audio":  # frames that it was never trained on would change its answer
                video = frame_counts = None
            elif self.modality == "video":
                mel = mel_lengths = None
        static = static or torch.compiler.is_compiling()
        frames = None if video is None else self.video_patches(video, frame_counts, static)
        audio = None if mel is None else self.audio_patches(mel, mel_lengths, static)
        if video is not None and mel is not None and video.shape[0] != mel.shape[0]:
            raise ValueError(f"video has {video.shape[0]} clips but mel has {mel.shape[0]}")
        given = frames or audio
        if given is None:
            raise ValueError("give video, mel or both")
        device = given.source.device
        has_padding = mel_lengths is not None or frame_counts is not None
        planner = StaticPlanner(self.config, device, has_padding) if static else Planner(self.config, device)
        if output == "encode":
            return planner.features(audio, frames, 0 if mel is None else mel.shape[1], layers)
        return planner.summary(output, audio, frames)

    def _run(self, plan: Plan) -> Any:
        parts = [self.encode_modality(modality) for modality in plan.modalities]
        if plan.features is not None:
            return unpack_features(self._all_states(parts, plan.fusion), plan.features)
        states = self.fuse(parts, plan.fusion)
        if plan.output == "match":
            return self.match_logits(states)
        if plan.output == "classify":
            if self.classifier is None:
                raise ValueError("this model has no classifier (outputs is 0)")
            return heads.logits_of(self.classifier, states)
        if plan.output == "words":
            return self.word_head(states)
        if plan.output == "reconstruct":
            if self.decoder is None:
                raise ValueError("this model has no decoder (decoder_depth is 0)")
            return self.decoder(states, plan.decoder)
        return states

    def encode_modality(self, plan: ModalityPlan) -> Tensor:
        """One modality's tokens, as far as they do not depend on the other's."""
        if plan.name == "video":
            tokens = self.video_embedding(plan.inputs)
        else:
            tokens = (self.text_embedding if self.reads_text else self.audio_embedding)(plan.inputs)
        if plan.stack is None:
            return tokens
        encoder = self.encoder if plan.name == "video" else self.language_encoder
        return encoder(tokens, plan.stack).to(tokens.dtype)  # it starts the residual stream of the next stack

    def fuse(self, parts: Sequence[Tensor], plan: FusionPlan) -> Tensor:
        """Encode any [CLS] and the modalities' tokens together, and return the states that the plan reads."""
        cls = [self.cls_token[None].repeat(plan.cls_tokens, 1)] if plan.cls_tokens is not None else []
        encoder = self.fusion if self.config.separate_encoders else self.encoder
        return encoder(join([*cls, *parts], plan.places), plan.stack)

    def match_logits(self, states: Tensor) -> Tensor:
        """One head scores a pair, in training and after it. Retrieval weights may have their own."""
        head = self.matching_head if self.ranking_head is None else self.ranking_head
        return heads.logits_of(head, states)[:, 0]

    def _all_states(self, parts: list[Tensor], plan: FusionPlan) -> list[Tensor]:
        """The final states, then those of each planned layer; each has [CLS] and the parts one after another."""
        early = []
        if self.config.separate_encoders:  # which [CLS] does not go through
            assert plan.cls_tokens is not None
            cls = self.cls_token.expand(parts[0].shape[0], plan.cls_tokens, -1)
            early = list(torch.cat([cls, *parts], 1).unbind())[1:]
            parts = [part[0] for part in parts]
        states = self.fuse(parts, plan)
        final, *late = states.index_select(1, ops.to_device(plan.places, states.device)).unbind()
        return [final, *early, *late]

    def audio_patches(self, mel: Tensor, mel_lengths: Lengths | None = None, static: bool = False) -> Patches:
        if self.reads_text:
            raise ValueError("this model reads text, not sound")
        patches = Patches.of_mel(mel, mel_lengths, self.config.audio_patch_size, static)
        self._check_mel_frames(patches.source.shape[3])
        return patches

    def video_patches(self, video: Tensor, frame_counts: Lengths | None = None, static: bool = False) -> Patches:
        patches = Patches.of_video(video, frame_counts, static)
        self._check_frames(video.shape[1])
        return patches

    @property
    def reads_text(self) -> bool:
        return self.config.language == "text"

    has_words = reads_text

    @property
    def reads_sound(self) -> bool:
        return not self.reads_text

    def essential(self, name: str) -> bool:
        return name.startswith(("encoder.", "cls_token", "video_embedding.weight"))

    def adapted(self, stored: storage.Stored) -> storage.Stored:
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
        limit = self.config.max_audio_steps * self.config.audio_patch_size[0]
        if frames > limit:
            raise SettingError(f"a clip has {frames} Mel frames, and this model has positions for {limit}")
