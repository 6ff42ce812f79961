"""MERLOT's pretraining: frame-transcript contrast, masked language modelling and temporal reordering."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, ClipInfo, ClipSettings, Needs
from ...models.merlot.model import FIRST_WORD, MASK, SHUFFLED, START, Merlot
from ...models.packing import PackedTokens, interleave, number_cells
from ...models.padded import Padding
from ...models.text import Text
from ...ranks import Ranks
from ...settings import Settings, setting
from ..contrast import check_weights, info_nce
from ..masks import corrupt
from ..task import ContrastiveObjective, Evaluation, Evaluator, Features, Rows, Task, TaskSpec, gather_means
from . import ordering
from .guided_masks import choose_masked, count_masked
from .prompts import merlot_ids
from .segmented import check_groups

TEMPERATURE = 0.05
EASY_PAIR = 0.01  # the weight of a pair whose two frames still carry their true indices


@dataclasses.dataclass(frozen=True)
class MerlotSettings(Settings):
    group_size: int = setting(4, "the segments that the joint encoder sees at once", low=2, high=ordering.MAX_LENGTH)
    word_mask_ratio: float = setting(0.2, "the share of the subwords that is predicted", low=0.01, high=1)
    shuffle_probability: float = setting(0.4, "the share of the groups that have some frames out of order", high=1)
    word_weight: float = setting(1.0, "of the loss on masked words")
    contrast_weight: float = setting(0.25, "of the loss between frames and their transcripts")
    order_weight: float = setting(1.0, "of the loss on the frames' order")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(
            word_weight=self.word_weight, contrast_weight=self.contrast_weight, order_weight=self.order_weight
        )


class MerlotObjective(ContrastiveObjective):
    activation_factor = 0.28

    def __init__(self, model: Merlot, settings: MerlotSettings, segments: int) -> None:
        self.model = model
        self.settings = settings
        self.segments = segments
        self.loss_weights = {
            "word_loss": settings.word_weight,
            "contrast_loss": settings.contrast_weight,
            "order_loss": settings.order_weight,
        }

    def counts(self, batch: Batch) -> dict[str, int]:
        text = self._transcript(batch)
        groups = self._groups(text)
        return {
            "word_loss": int(count_masked(_maskable(groups), self.settings.word_mask_ratio).sum()),
            "contrast_loss": len(self._spoken_segments(text)),
            "order_loss": len(groups.ids) * self.settings.group_size**2,
        }

    def _transcript(self, batch: Batch) -> Text:
        """[clips, segments * segment_tokens]: each segment starts its own block of slots with START."""
        size = self.model.config.segment_tokens
        said = [" ".join(words) for clip in batch.clips for words in clip.words_by_part(self.segments)]
        rows = [[START, *merlot_ids(self.model, words)][:size] for words in said]
        return Text(Text.of(rows, size).ids.view(len(batch.clips), -1))

    def _groups(self, text: Text) -> Text:
        return Text(text.ids.view(-1, self.settings.group_size * self.model.config.segment_tokens))

    def _spoken_segments(self, text: Text) -> Tensor:
        return (text.ids.view(-1, self.model.config.segment_tokens)[:, 1] >= 0).nonzero()[:, 0]

    def _rngs(self, clips: list[ClipInfo], purpose: str) -> list[np.random.Generator]:
        """One for each group."""
        groups = self.segments // self.settings.group_size
        return [clip.random(f"{purpose} {group}") for clip in clips for group in range(groups)]

    def features(self, batch: Batch) -> Features:
        return self._encode_apart(batch, self._transcript(batch))[0]

    def contrast(self, features: Features, ranks: Ranks) -> dict[str, Tensor]:
        return {"contrast_loss": info_nce(features["said"], features["shown"], 1 / TEMPERATURE, ranks)}

    def _encode_apart(self, batch: Batch, text: Text) -> tuple[Features, Tensor, Tensor, Tensor]:
        """The features, the frame encoder's two results, and the attention that each word received."""
        model = self.model
        cls_states, grid = model.frame_encoder(batch.own_video().flatten(0, 1))
        segment_states, attention = model.read_alone(text)
        spoken = ops.to_device(self._spoken_segments(text), batch.video.device)
        said = model.text_head(segment_states.index_select(0, spoken))
        shown = model.frame_head(cls_states[:, 1].index_select(0, spoken))
        return {"said": said, "shown": shown}, cls_states, grid, attention

    def encode(self, batch: Batch) -> tuple[Features, dict[str, Tensor]]:
        model = self.model
        text = self._transcript(batch)
        groups = self._groups(text)
        device = batch.video.device
        features, cls_states, grid, attention = self._encode_apart(batch, text)

        ids, corrupted, masked = self._masked_words(groups, attention, batch.clips)
        indices = torch.from_numpy(np.stack([self._shuffled(rng) for rng in self._rngs(batch.clips, "order")]))
        words, frames = self._joint_states(groups, corrupted, model.frame_tokens(cls_states, grid, indices.flatten()))
        logits = model.word_logits(words.index_select(0, masked)).float()

        segments = self._segment_states(groups, words)
        is_shuffled = indices >= SHUFFLED
        weights = ops.to_device(torch.where(is_shuffled[:, None] | is_shuffled[..., None], 1.0, EASY_PAIR), device)
        text_to_frame = ordering.pair_losses(ordering.pair_logits(model.text_frame_head, segments, frames))
        frame_to_frame = ordering.pair_losses(ordering.pair_logits(model.frame_frame_head, frames, frames))
        return features, {
            "word_loss": F.cross_entropy(logits, ids.index_select(0, masked), reduction="sum"),
            "order_loss": (weights * (text_to_frame + frame_to_frame)).sum(),
        }

    def _masked_words(self, groups: Text, attention: Tensor, clips: list[ClipInfo]) -> tuple[Tensor, Tensor, Tensor]:
        """The packed ids, the same after corruption, and which of them are to be predicted."""
        rngs = self._rngs(clips, "word mask")
        ids = range(FIRST_WORD, self.model.config.vocabulary)
        others = np.stack([corrupt(row, rng, MASK, ids) for row, rng in zip(groups.ids.numpy(), rngs, strict=True)])
        true = ops.to_device(groups.ids[groups.present], attention.device)
        replaced = ops.to_device(torch.from_numpy(others)[groups.present], attention.device)
        padding = Padding(groups.present, attention.device)
        places = choose_masked(padding.pad(attention), _maskable(groups), self.settings.word_mask_ratio, rngs)
        masked = padding.sources.flatten().index_select(0, places)
        return true, true.index_copy(0, masked, replaced.index_select(0, masked)), masked

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        size = self.settings.group_size
        indices = np.arange(size)
        if rng.random() < self.settings.shuffle_probability:
            chosen = rng.permutation(size)[: rng.integers(2, size + 1)]
            indices[chosen] = SHUFFLED + rng.permutation(size)[: len(chosen)]
        return indices

    def _joint_states(self, groups: Text, ids: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Every word's state, packed, and each frame's first, [groups, group_size, width]."""
        size = self.settings.group_size
        is_first = (torch.arange(frames.shape[1]) == 0).repeat(len(frames))
        words = self.model.joint_words(self.model.words(ids), groups)
        shown = PackedTokens.even(frames.view(len(groups.ids), -1, frames.shape[2]))
        tokens, plan = interleave([words, shown], read=[True, is_first])
        states = self.model.joint(tokens, plan)
        rows = number_cells(F.pad(groups.present, (0, size), value=True))
        word_rows = ops.to_device(rows[:, :-size][groups.present], ids.device)
        frame_rows = ops.to_device(rows[:, -size:], ids.device)
        return states.index_select(0, word_rows), states[frame_rows]

    def _segment_states(self, groups: Text, words: Tensor) -> Tensor:
        starts = (groups.ids[groups.present] == START).nonzero().view(len(groups.ids), -1)
        return words[ops.to_device(starts, words.device)]

    def story_orders(self, batch: Batch) -> Iterator[list[int]]:
        groups = self._groups(self._transcript(batch))
        size = self.settings.group_size
        cls_states, grid = self.model.frame_encoder(batch.own_video().flatten(0, 1))
        ids = ops.to_device(groups.ids[groups.present], batch.video.device)
        draws = []
        for draw in range(2):
            indices = SHUFFLED + np.concatenate(
                [rng.permutation(size) for rng in self._rngs(batch.clips, f"story {draw}")]
            )
            words, frames = self._joint_states(
                groups, ids, self.model.frame_tokens(cls_states, grid, torch.from_numpy(indices))
            )
            draws.append(ordering.pair_logits(self.model.text_frame_head, self._segment_states(groups, words), frames))
        return map(ordering.best_order, torch.stack(draws)[..., 1:].softmax(-1).mean(0).cpu())


def _maskable(groups: Text) -> Tensor:
    return groups.ids >= FIRST_WORD


class StoryEvaluator(Evaluator):
    """Zero-shot story ordering: given a group's captions in order, put its shuffled frames in order."""

    def __init__(self, objective: MerlotObjective) -> None:
        self.objective = objective

    def score(self, task: Task, rows: Rows) -> Evaluation:
        records = [
            ordering.order_metrics(order) for batch in rows.clips() for order in self.objective.story_orders(batch)
        ]
        return Evaluation(gather_means(records, rows.ranks))


def build(model: Merlot, settings: MerlotSettings, clips: ClipSettings) -> Task:
    check_groups(clips, settings.group_size)
    objective = MerlotObjective(model, settings, clips.num_frames)
    needs = Needs(sound=False, text_columns=("text",), text_required=True)
    return Task(model, [objective], StoryEvaluator(objective), needs)


SPEC = TaskSpec(build, MerlotSettings, ("merlot",))
