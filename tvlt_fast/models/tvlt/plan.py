"""Turns lengths and masks into the indices that `Tvlt.forward` runs.

"Language" is the side that is not video: audio patches, or in the text-based counterpart, subwords.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..merging import count_merged, merged
from ..packing import Packing, StackPlan, Subset, number_cells, plan_join, plan_stack
from ..patches import Patches, PatchPlan, step_grid
from ..text import Text
from .config import TvltConfig
from .decoder import DecoderPlan, plan_decoder

Language = Patches | Text
Modality = Literal["language", "video"]
Output = Literal["match", "classify", "embed", "project", "encode", "words", "reconstruct"]


class MaskedInputs(NamedTuple):
    """For the masked autoencoder. The masks are [clips, slots]; subwords have none, and are all shown."""

    language: Language
    video: Patches | None
    shown_audio: Tensor | None
    shown_video: Tensor | None

    @property
    def modalities(self) -> dict[str, tuple[Patches, Tensor]]:
        """Those of "audio" and "video" that are decoded, each with its mask."""
        decoded = {}
        if isinstance(self.language, Patches) and self.shown_audio is not None:
            decoded["audio"] = self.language, self.shown_audio
        if self.video is not None and self.shown_video is not None:
            decoded["video"] = self.video, self.shown_video
        return decoded


class Plan(NamedTuple):
    """One forward pass, with its inputs."""

    output: Output
    inputs: dict[Modality, PatchPlan | Text]  # in the order of their tokens
    own_stacks: dict[Modality, StackPlan]  # for a model with separate encoders
    cls_tokens: int | None  # one a clip, or None for a pass without
    places: Tensor  # of the [CLS], language and video tokens in the joint sequences
    stack: StackPlan
    grids: dict[Modality, Tensor] | None = None  # where every token is read: each slot's row of the states, or -1
    levels: dict[int, int] | None = None  # from a layer that `encode` was asked for to its place among the states
    decoder: DecoderPlan | None = None


class Planner:
    """Plans on the host, and leaves all padding out. With `seeds`, one a clip, they alone decide stochastic depth."""

    def __init__(self, config: TvltConfig, device: torch.device, seeds: Sequence[int] | None = None) -> None:
        self.config = config
        self.device = device
        self.seeds = seeds

    def summary(self, output: Output, language: Language | None, video: Patches | None) -> Plan:
        """Plan an output with one row a clip, which is read from [CLS] or from the mean of the tokens."""
        inputs = _given(language, self.merged(video))
        has_mean_classifier = self.config.pooling == "mean" and self.config.outputs > 0
        is_pooled = output == "project" or (output != "match" and has_mean_classifier)
        places, stack = self._join([part.present for part in inputs.values()], cls_only=not is_pooled)
        plan = self._plan(output, inputs, places, stack)
        return plan._replace(grids=self._grids(inputs, plan)) if is_pooled else plan

    def pairs(self, counts: Sequence[Tensor], video_weights: Tensor | None = None) -> Plan:
        """Plan the matching of tokens that are embedded already, with so many of each modality in each pair."""
        places, stack = self._join_counts(counts, cls_only=True)
        return Plan("match", {}, {}, len(counts[0]), places, self._weighted(stack, video_weights, places))

    def merged(self, video: Patches | None) -> Patches | None:
        """Apply the model's `merge_threshold`, unless that is done. The passes that fill in masks never merge."""
        if video is None or video.stand_ins is not None:
            return video
        return merged(video, self.config.merge_threshold)

    def video_weights(self, video: Language | None) -> Tensor | None:
        """Return how many patches each video token stands for, if they are merged."""
        if not isinstance(video, Patches) or video.stand_ins is None:
            return None
        return self._of_tokens(count_merged(video.stand_ins), video)

    def features(self, audio: Patches | None, video: Patches | None, mel_frames: int, layers: Sequence[int]) -> Plan:
        """Plan `encode`. Layers are numbered through any separate encoders and then the fusion layers."""
        early_depth = self.config.depth if self.config.separate_encoders else 0
        depth = early_depth + self._joint_depth
        if any(not -depth <= layer < depth for layer in layers):
            raise ValueError(f"layers must be from {-depth} to {depth - 1} in this model, not {list(layers)}")
        numbers = sorted({layer % depth for layer in layers})
        early = tuple(number for number in numbers if number < early_depth)
        late = tuple(number - early_depth for number in numbers if number >= early_depth)

        inputs = _given(audio, self.merged(video))
        places, stack = self._join([part.present for part in inputs.values()], cls_only=False)
        plan = self._plan("encode", inputs, places, stack._replace(layers=late))
        own_stacks = {name: own._replace(layers=early) for name, own in plan.own_stacks.items()}
        grids = self._grids(inputs, plan)
        if video is not None and "video" in grids:
            grids["video"] = grids["video"].unflatten(1, (-1, *step_grid(video.source, video.size)))
        if "language" in grids:
            frames, bands = self.config.audio_patch_size
            grid = grids["language"].unflatten(1, (-1, ops.BANDS // bands))
            unused_steps = (mel_frames + frames - 1) // frames - grid.shape[1]  # past the longest clip
            grids["language"] = F.pad(grid, (0, 0, 0, unused_steps), value=-1)
        levels = {layer: 1 + numbers.index(layer % depth) for layer in layers}
        return plan._replace(own_stacks=own_stacks, grids=grids, levels=levels)

    def words(self, text: Text, video: Patches, asked: Tensor) -> Plan:
        """Plan the logits of the subwords that `asked`, [clips, slots], flags."""
        counts = [torch.ones_like(text.counts), text.counts, video.counts]
        places, stack = plan_join(counts, self.device, [False, asked[text.present], False])
        return self._plan("words", {"language": text, "video": video}, places, stack)

    def reconstruction(self, masked: MaskedInputs) -> Plan:
        """Plan the patches that the masks hide: a row each, for any audio and for any video. It has no [CLS]."""
        whole = {name: patches for name, (patches, _shown) in masked.modalities.items()}
        visible = {name: patches.where(shown) for name, (patches, shown) in masked.modalities.items()}
        inputs = _given(visible.get("audio", masked.language), visible.get("video"))
        read = [False, True] if isinstance(masked.language, Text) else None
        places, stack = plan_join([part.counts for part in inputs.values()], self.device, read)
        decoder = plan_decoder(whole, visible, self.config.joint_decoding)
        return self._plan("reconstruct", inputs, places, stack)._replace(cls_tokens=None, decoder=decoder)

    def _plan(self, output: Output, inputs: dict[Modality, Language], places: Tensor, stack: StackPlan) -> Plan:
        weights = self.video_weights(inputs.get("video"))
        stack = self._weighted(stack, weights, places)
        own_stacks = {}
        if self.config.separate_encoders:
            for name, part in inputs.items():
                own = self._weighted(self._stack(part.present), weights if name == "video" else None)
                own_stacks[name] = self._seeded(own, f"{output} {name}", self.config.depth)
        planned = {name: part if isinstance(part, Text) else self._patches(part) for name, part in inputs.items()}
        clips = next(iter(inputs.values())).ids.shape[0]
        return Plan(output, planned, own_stacks, clips, places, self._seeded(stack, output, self._joint_depth))

    def _grids(self, inputs: dict[Modality, Language], plan: Plan) -> dict[Modality, Tensor]:
        grids = {}
        first = plan.cls_tokens or 0
        for name, part in inputs.items():
            rows = (first + self._rows(part)).where(part.present, 0)
            grids[name] = plan.places[rows].where(part.present, -1)
            if isinstance(part, Patches) and part.stand_ins is not None:
                grids[name] = grids[name].gather(1, part.stand_ins.clamp(min=0)).where(part.stand_ins >= 0, -1)
            first = first + self._count_tokens(part)
        return grids

    def _weighted(self, stack: StackPlan, video_weights: Tensor | None, places: Tensor | None = None) -> StackPlan:
        """Give attention the video tokens' weights. In a joint sequence they are the last of the `places`."""
        if video_weights is None:
            return stack
        weights = video_weights
        if places is not None:
            apart = F.pad(video_weights, (places.shape[0] - video_weights.shape[0], 0), value=1.0)
            weights = apart.index_copy(0, places, apart)
        return stack._replace(packing=stack.packing._replace(key_weights=ops.to_device(weights, self.device)))

    def _of_tokens(self, weights: Tensor, patches: Patches) -> Tensor:
        return weights[patches.present]

    def _join(self, present: Sequence[Tensor], cls_only: bool) -> tuple[Tensor, StackPlan]:
        """Join [CLS] and the modalities whose tokens these [clips, slots] flag, as `plan_join` does."""
        return self._join_counts([flags.sum(1) for flags in present], cls_only)

    def _join_counts(self, counts: Sequence[Tensor], cls_only: bool) -> tuple[Tensor, StackPlan]:
        read = [True] + [False] * len(counts) if cls_only else None
        return plan_join([torch.ones_like(counts[0]), *counts], self.device, read)

    def _count_tokens(self, inputs: Language) -> int:
        return int(inputs.counts.sum())

    def _patches(self, patches: Patches) -> PatchPlan:
        return patches.plan()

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
        self.padding = padding or config.merge_threshold > 0  # a merged patch keeps its token, as padding

    def merged(self, video: Patches | None) -> Patches | None:
        if self.config.merge_threshold and self.config.separate_encoders:  # whose stacks expect padding at the end
            raise ValueError("separate encoders cannot merge patches in a compiled, exported or captured model")
        return super().merged(video)

    def _of_tokens(self, weights: Tensor, patches: Patches) -> Tensor:
        return weights.flatten().clamp(min=1)

    def _join(self, present: Sequence[Tensor], cls_only: bool) -> tuple[Tensor, StackPlan]:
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
        return torch.cat([part.flatten() for part in by_part]), stack

    def _count_tokens(self, inputs: Language) -> int:
        return inputs.ids.numel()

    def _patches(self, patches: Patches) -> PatchPlan:
        return PatchPlan(patches.source, self._rows(patches).flatten(), patches.ids.shape[1], patches.heights)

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
