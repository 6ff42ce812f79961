"""From lengths and masks to the indices that `Tvlt.forward` runs.

"Language" is the side that is not video: audio patches, or in the text-based counterpart, subwords.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..packing import Packing, StackPlan, Subset, number_cells, plan_join, plan_stack
from ..patches import FRAME_GRID, Patches, PatchPlan
from ..text import Text, TextPlan
from .config import TvltConfig
from .decoder import DecoderPlan, plan_decoder
from .features import FeaturePlan

Language = Patches | Text
Modality = Literal["language", "video"]
Output = Literal["match", "classify", "embed", "encode", "words", "reconstruct"]


class MaskedInputs(NamedTuple):
    """For the masked autoencoder. The masks are [clips, slots]; subwords have none, and are all shown."""

    language: Language
    video: Patches
    shown_audio: Tensor | None
    shown_video: Tensor

    @property
    def modalities(self) -> list[tuple[Patches, Tensor]]:
        """Those that are decoded, each with its mask: any audio, and then video."""
        if isinstance(self.language, Text) or self.shown_audio is None:
            return [(self.video, self.shown_video)]
        return [(self.language, self.shown_audio), (self.video, self.shown_video)]


class ModalityPlan(NamedTuple):
    """All that does not depend on what it is paired with."""

    name: Modality
    inputs: PatchPlan | TextPlan
    stack: StackPlan | None  # for its own encoder, if the model has separate ones


class FusionPlan(NamedTuple):
    cls_tokens: int | None  # one a clip, or None for a pass without
    places: Tensor  # of [CLS], language and video tokens in the joint sequences
    stack: StackPlan


class Plan(NamedTuple):
    """One forward pass, with its inputs."""

    output: Output
    modalities: list[ModalityPlan]
    fusion: FusionPlan
    decoder: DecoderPlan | None = None
    features: FeaturePlan | None = None


class Planner:
    """Plans on the host, and leaves all padding out. With `seeds`, one a clip, they alone decide stochastic depth."""

    def __init__(self, config: TvltConfig, device: torch.device, seeds: Sequence[int] | None = None) -> None:
        self.config = config
        self.device = device
        self.seeds = seeds

    def summary(self, output: Output, language: Language | None, video: Patches | None) -> Plan:
        """For an output that is read from [CLS]."""
        inputs = _given(language, video)
        fusion = self.fusion([part.present for part in inputs.values()], output, cls_only=True)
        return Plan(output, [self.modality(name, part, output) for name, part in inputs.items()], fusion)

    def features(self, audio: Patches | None, video: Patches | None, mel_frames: int, layers: Sequence[int]) -> Plan:
        """Layers are numbered through any separate encoders and then the fusion layers, or back from -1."""
        early_depth = self.config.depth if self.config.separate_encoders else 0
        depth = early_depth + self._joint_depth
        if any(not -depth <= layer < depth for layer in layers):
            raise ValueError(f"layers must be from {-depth} to {depth - 1} in this model, not {list(layers)}")
        numbers = sorted({layer % depth for layer in layers})
        early = tuple(number for number in numbers if number < early_depth)
        late = tuple(number - early_depth for number in numbers if number >= early_depth)

        inputs = _given(audio, video)
        fusion = self.fusion([part.present for part in inputs.values()], "encode", cls_only=False)
        fusion = fusion._replace(stack=fusion.stack._replace(layers=late))
        modalities = [self.modality(name, part, "encode", early) for name, part in inputs.items()]
        grids = {}
        clips = next(iter(inputs.values())).ids.shape[0]
        first = clips
        for modality, part in zip(modalities, inputs.values(), strict=True):
            grids[modality.name] = (first + self._rows(part)).where(part.present, -1)
            first = first + modality.inputs.ids.shape[0]
        video_grid = grids.get("video")
        if video_grid is not None:
            video_grid = video_grid.unflatten(1, (-1, *FRAME_GRID))
        audio_grid = grids.get("language")
        if audio_grid is not None:
            frames, bands = self.config.audio_patch_size
            audio_grid = audio_grid.unflatten(1, (-1, ops.BANDS // bands))
            unused_steps = (mel_frames + frames - 1) // frames - audio_grid.shape[1]  # past the longest clip
            audio_grid = F.pad(audio_grid, (0, 0, 0, unused_steps), value=-1)
        levels = {layer: 1 + numbers.index(layer % depth) for layer in layers}
        return Plan("encode", modalities, fusion, None, FeaturePlan(clips, video_grid, audio_grid, levels))

    def words(self, text: Text, video: Patches, asked: Tensor) -> Plan:
        """For the logits of the subwords that `asked`, [clips, slots], flags."""
        counts = [torch.ones_like(text.counts), text.counts, video.counts]
        places, stack = plan_join(counts, self.device, [False, asked[text.present], False])
        fusion = FusionPlan(len(text.ids), places, self._seeded(stack, "words", self._joint_depth))
        return Plan("words", [self.modality("language", text, "words"), self.modality("video", video, "words")], fusion)

    def reconstruction(self, masked: MaskedInputs) -> Plan:
        """For the patches that the masks do not show: a row each, for any audio and for video. It has no [CLS]."""
        whole = [patches for patches, _shown in masked.modalities]
        visible = [patches.where(shown) for patches, shown in masked.modalities]
        reads_text = isinstance(masked.language, Text)
        inputs = _given(masked.language if reads_text else visible[0], visible[-1])
        read = [False, True] if reads_text else None
        places, stack = plan_join([part.counts for part in inputs.values()], self.device, read)
        fusion = FusionPlan(None, places, self._seeded(stack, "reconstruct", self._joint_depth))
        modalities = [self.modality(name, part, "reconstruct") for name, part in inputs.items()]
        return Plan("reconstruct", modalities, fusion, plan_decoder(whole, visible, self.config.joint_decoding))

    def modality(
        self, name: Modality, inputs: Language, purpose: str = "", layers: tuple[int, ...] | None = None
    ) -> ModalityPlan:
        stack = None
        if self.config.separate_encoders:
            stack = self._seeded(self._stack(inputs.present), f"{purpose} {name}", self.config.depth)
            stack = stack._replace(layers=layers)
        return ModalityPlan(name, self._inputs(inputs), stack)

    def fusion(self, present: Sequence[Tensor], purpose: str = "", cls_only: bool = True) -> FusionPlan:
        """For [CLS] and the modalities whose tokens these [clips, slots] flag."""
        return self.fusion_of_counts([flags.sum(1) for flags in present], purpose, cls_only)

    def fusion_of_counts(self, counts: Sequence[Tensor], purpose: str = "", cls_only: bool = True) -> FusionPlan:
        read = [True] + [False] * len(counts) if cls_only else None
        places, stack = plan_join([torch.ones_like(counts[0]), *counts], self.device, read)
        return FusionPlan(len(counts[0]), places, self._seeded(stack, purpose, self._joint_depth))

    def _inputs(self, inputs: Language) -> PatchPlan | TextPlan:
        return inputs.plan()

    def _stack(self, present: Tensor) -> StackPlan:
        return plan_stack(present.sum(1), self.device)

    def _rows(self, inputs: Language) -> Tensor:
        """[clips, slots]: where each slot's token is among its modality's."""
        return number_cells(inputs.present)

    @property
    def _joint_depth(self) -> int:
        return self.config.fusion_depth if self.config.separate_encoders else self.config.depth

    def _seeded(self, stack: StackPlan, purpose: str, depth: int) -> StackPlan:
        if not (self.seeds and self.config.drop_path):
            return stack
        key = list(f"drop path {purpose}".encode())
        noise = [np.random.default_rng([seed, *key]).random((depth, 2), np.float32) for seed in self.seeds]
        return stack._replace(drop_noise=torch.from_numpy(np.stack(noise)))


class StaticPlanner(Planner):
    """Plans on the device, and no shape depends on a length, as torch.compile, export and CUDA graphs need.

    Every slot becomes a token. If there is `padding`, each clip's forms a sequence apart, which nothing reads.
    """

    def __init__(self, config: TvltConfig, device: torch.device, padding: bool) -> None:
        super().__init__(config, device)
        self.padding = padding

    def fusion(self, present: Sequence[Tensor], purpose: str = "", cls_only: bool = True) -> FusionPlan:
        clips = present[0].shape[0]
        parts = [present[0].new_ones(clips, 1), *present]
        flags = torch.cat(parts, 1)
        slots = flags.shape[1]
        starts = slots * torch.arange(clips, device=self.device)
        used = flags.long().cumsum(1)
        unused = torch.arange(slots, device=self.device) - used
        places = starts[:, None] + torch.where(flags, used - 1, used[:, -1:] + unused)
        by_part = places.split([part.shape[1] for part in parts], 1)
        stack = self._stack(flags)
        if cls_only:
            query_lengths = self._with_padding(torch.ones_like(starts), 1)
            subset = Subset(starts, _packing(query_lengths, 1))
            stack = stack._replace(subset=subset, query_lengths=query_lengths)
        return FusionPlan(clips, torch.cat([part.flatten() for part in by_part]), stack)

    def _inputs(self, inputs: Language) -> PatchPlan | TextPlan:
        assert isinstance(inputs, Patches)
        return PatchPlan(inputs.source, self._rows(inputs).flatten(), inputs.ids.shape[1], inputs.heights)

    def _stack(self, present: Tensor) -> StackPlan:
        slots = present.shape[1]
        lengths = self._with_padding(present.sum(1), slots)
        return StackPlan(_packing(lengths, slots), None, lengths, lengths)

    def _rows(self, inputs: Language) -> Tensor:
        return torch.arange(inputs.ids.numel(), device=self.device).view(inputs.ids.shape)

    def _with_padding(self, counts: Tensor, slots: int) -> Tensor:
        return torch.stack([counts, slots - counts], 1).flatten() if self.padding else counts


def _packing(lengths: Tensor, max_len: int) -> Packing:
    return Packing(F.pad(lengths.cumsum(0), (1, 0)).int(), max_len)


def _given(language: Language | None, video: Patches | None) -> dict[Modality, Language]:
    """The modalities that there are, in the order of their tokens."""
    inputs: dict[Modality, Language] = {}
    if isinstance(language, Text) or (language is not None and language.ids.shape[1] > 0):
        inputs["language"] = language
    if video is not None and video.ids.shape[1] > 0:
        inputs["video"] = video
    if not inputs:
        raise ValueError("give video, mel or both, with at least one frame")
    return inputs
