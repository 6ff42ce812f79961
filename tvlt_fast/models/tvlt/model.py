"""TVLT: one transformer over video patches and log-Mel patches (Tang et al., NeurIPS 2022).

`_run` is the whole computation. It follows a plan from plan.py, which says where each packed token goes, and so it
never waits for the device.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from tvlt_kernels import BANDS, Lengths

from ...batch import ClipSettings
from .. import heads
from ..base import Model
from ..layers import learned, linear
from ..packing import join
from ..patches import FRAME_GRID, VIDEO_PATCH, PatchEmbedding, Patches
from ..text import TextEmbedding
from ..transformer import BlockOptions, Transformer
from ..weights.storage import Stored
from . import inputs, start
from .config import TvltConfig
from .decoder import Decoder
from .features import Features, mean_pool, unpack_features
from .plan import Output, Plan

Result = Tensor | Features | list[Tensor]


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
            self.audio_embedding = PatchEmbedding(1, patch, config.max_audio_steps, (1, BANDS // patch[1]), width)
            embeddings["audio"] = self.audio_embedding
        self.video_embedding = PatchEmbedding(3, VIDEO_PATCH, config.max_frames, FRAME_GRID, width)
        embeddings["video"] = self.video_embedding

        options = BlockOptions(drop_path=config.drop_path, activation=config.activation)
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
        self.contrastive_head = None
        if config.contrastive_width:
            projections = {name: linear(width, config.contrastive_width) for name in ("language", "video")}
            self.contrastive_head = nn.ModuleDict(projections)

    def _run(self, plan: Plan) -> Result:
        """Embed each modality, join them with [CLS], encode them together, and apply the head."""
        tokens = self.embed_tokens(plan)
        states = self.encode_jointly(tokens, plan)
        if plan.output == "encode":
            return unpack_features(self._levels(tokens, states, plan), plan)
        if plan.grids is not None:
            states = mean_pool(states, plan.grids)
        return self.apply_head(states, plan)

    def embed_tokens(self, plan: Plan) -> list[Tensor]:
        """Return each modality's packed tokens, after its own encoder if the model has separate ones."""
        tokens = []
        for name, patches in plan.inputs.items():
            if name == "video":
                embedded = self.video_embedding(patches)
            else:
                embedded = (self.text_embedding if self.reads_text else self.audio_embedding)(patches)
            if self.config.separate_encoders:
                encoder = self.encoder if name == "video" else self.language_encoder
                embedded = encoder(embedded, plan.own_stacks[name]).to(embedded.dtype)
            tokens.append(embedded)
        return tokens

    def encode_jointly(self, tokens: Sequence[Tensor], plan: Plan) -> Tensor:
        """Encode each clip's [CLS], audio and video as one sequence. Return the states that the plan reads."""
        if self.config.separate_encoders and plan.output == "encode":
            tokens = [levels[0] for levels in tokens]
        cls = [] if plan.cls_tokens is None else [self.cls_token[None].repeat(plan.cls_tokens, 1)]
        encoder = self.fusion if self.config.separate_encoders else self.encoder
        return encoder(join([*cls, *tokens], plan.places), plan.stack)

    def apply_head(self, states: Tensor, plan: Plan) -> Tensor | list[Tensor]:
        if plan.output == "match":  # retrieval weights may have a head of their own
            head = self.matching_head if self.ranking_head is None else self.ranking_head
            return heads.logits_of(head, states)[:, 0]
        if plan.output == "classify":
            if self.classifier is None:
                raise ValueError("this model has no classifier (outputs is 0)")
            return heads.logits_of(self.classifier, states)
        if plan.output == "project":
            if self.contrastive_head is None:
                raise ValueError("this model has no contrastive head (contrastive_width is 0)")
            (name,) = plan.inputs
            return F.normalize(heads.logits_of(self.contrastive_head[name], states))
        if plan.output == "reconstruct":
            if self.decoder is None:
                raise ValueError("this model has no decoder (decoder_depth is 0)")
            return self.decoder(states, plan.decoder)
        if plan.output == "words":
            return self.word_head(states)
        return states

    def _levels(self, tokens: list[Tensor], states: Tensor, plan: Plan) -> list[Tensor]:
        """Return the final states, and then those of each layer that `encode` was asked for."""
        final, *late = states.unbind()
        if not self.config.separate_encoders:
            return [final, *late]
        assert plan.cls_tokens is not None
        cls = self.cls_token.expand(plan.cls_tokens, -1)  # it does not go through the separate encoders
        early = [join([cls, *(part[level] for part in tokens)], plan.places) for level in range(1, len(tokens[0]))]
        return [final, *early, *late]

    def forward(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
        *,
        plan: Plan | list[Plan] | None = None,
    ) -> Result | list[Result]:
        """Return the classifier's logits, [clips, outputs], if there is one, and else those of `match`.

        `video` is [clips, frames, 3, height, width], uint8 or float in [-1, 1]; `mel` and `mel_lengths` come from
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
        """Return for each clip the logit that its sound belongs to its frames."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="match"))

    def classify(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """Return the classifier's logits, [clips, outputs]."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="classify"))

    def embed(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """Return [clips, width]: what the classifier reads, or the state of [CLS] if there is none."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="embed"))

    def project(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
    ) -> Tensor:
        """Return unit vectors for either `video` or `mel`. A sound's lies near that of the frames it belongs to."""
        return self(plan=self.plan(video, mel, mel_lengths, frame_counts, output="project"))

    def encode(
        self,
        video: Tensor | None = None,
        mel: Tensor | None = None,
        mel_lengths: Lengths | None = None,
        frame_counts: Lengths | None = None,
        layers: Sequence[int] = (),
    ) -> Features:
        """Return [CLS] and the tokens on their grids: after the final norm, and after each block in `layers`."""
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
        """Check the inputs, and plan the pass of the method that `output` names. See `StaticPlanner` for `static`."""
        output = output or ("match" if self.classifier is None else "classify")
        if video is not None and mel is not None and output in ("classify", "embed"):
            if self.modality == "audio":  # frames that it was never trained on would change its answer
                video = frame_counts = None
            elif self.modality == "video":
                mel = mel_lengths = None
        return inputs.plan_call(self.config, output, video, mel, mel_lengths, frame_counts, layers, static)

    def audio_patches(self, mel: Tensor, mel_lengths: Lengths | None = None) -> Patches:
        return inputs.audio_patches(self.config, mel, mel_lengths)

    def video_patches(self, video: Tensor, frame_counts: Lengths | None = None) -> Patches:
        return inputs.video_patches(self.config, video, frame_counts)

    def check_fits(self, clips: ClipSettings) -> None:
        inputs.check_fits(self.config, clips)

    @property
    def reads_text(self) -> bool:
        return self.config.language == "text"

    has_words = reads_text

    @property
    def reads_sound(self) -> bool:
        return not self.reads_text

    def start(self) -> None:
        start.scale_positions(self, self.config.position_std)

    def essential(self, name: str) -> bool:
        return name.startswith(("encoder.", "cls_token", "video_embedding.weight"))

    def adapted(self, stored: Stored) -> Stored:
        return start.adapted(stored, self.config)
