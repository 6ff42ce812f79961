"""MERLOT's pretraining: frame-transcript contrast, masked language modelling and temporal reordering."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo, ClipSettings, Needs
from ..models.merlot import FIRST_WORD, MASK, SHUFFLED, START, Merlot
from ..models.patches import Part, interleave, number_cells
from ..models.text import Text
from ..ranks import Ranks
from ..settings import Settings, setting
from . import ordering
from .contrast import paired_contrast
from .guided_masks import choose_masked, count_masked
from .masks import corrupt
from .segmented import check_groups
from .task import Evaluation, Evaluator, Objective, Rows, Task, TaskSpec, gather_means

TEMPERATURE = 0.05
EASY_PAIR = 0.01  # the weight of a pair whose two frames still carry their true indices


@dataclasses.dataclass(frozen=True)
class MerlotSettings(Settings):
    group_size: int = setting(4, "the segments that the joint encoder sees at once", low=2, high=ordering.MAX_LENGTH)
    word_mask_ratio: float = setting(0.2, "the share of the subwords that is predicted", low=0.01, high=1)
    shuffle_probability: float = setting(0.4, "the share of the groups that have some frames out of order", high=1)


class MerlotObjective(Objective):
    contrasts_clips = True

    def __init__(self, model: Merlot, settings: MerlotSettings, segments: int) -> None:
        self.model = model
        self.settings = settings
        self.segments = segments
        self.loss_weights = {"word_loss": 1.0, "contrast_loss": 0.25, "order_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        text, size = self._transcript(batch), self.settings.group_size
        return {
            "word_loss": int(count_masked(self._groups(text).ids >= FIRST_WORD, self.settings.word_mask_ratio).sum()),
            "contrast_loss": len(self._spoken_segments(text)),
            "order_loss": len(self._groups(text).ids) * size**2,
        }

    def _transcript(self, batch: Batch) -> Text:
        return self.model.transcript(batch.clips, self.segments)

    def _groups(self, text: Text) -> Text:
        return Text(text.ids.view(-1, self.settings.group_size * self.model.config.segment_tokens))

    def _spoken_segments(self, text: Text) -> Tensor:
        return (text.ids.view(-1, self.model.config.segment_tokens)[:, 1] >= 0).nonzero()[:, 0]

    def _randoms(self, clips: list[ClipInfo], purpose: str) -> list[np.random.Generator]:
        """One for each group."""
        groups = self.segments // self.settings.group_size
        return [clip.random(f"{purpose} {group}") for clip in clips for group in range(groups)]

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        model, text = self.model, self._transcript(batch)
        groups, device = self._groups(text), batch.video.device
        cls_states, grid = model.frame_encoder(batch.own_video().flatten(0, 1))
        segment_states, attention = model.read_alone(text)
        spoken = ops.to_device(self._spoken_segments(text), device)
        said, shown = (each.index_select(0, spoken) for each in (segment_states, cls_states[:, 1]))
        contrast = paired_contrast(model.text_head(said), model.frame_head(shown), 1 / TEMPERATURE, ranks)

        ids, corrupted, masked = self._masked_words(groups, attention, batch.clips)
        indices = torch.from_numpy(np.stack([self._shuffled(each) for each in self._randoms(batch.clips, "order")]))
        words, frames = self._joint_states(groups, corrupted, model.frame_tokens(cls_states, grid, indices.flatten()))
        logits = model.word_logits(words.index_select(0, masked)).float()

        segments = self._segment_states(groups, words)
        is_shuffled = indices >= SHUFFLED
        weights = ops.to_device(torch.where(is_shuffled[:, None] | is_shuffled[..., None], 1.0, EASY_PAIR), device)
        pairs = (
            ordering.pair_logits(model.text_frame_head, segments, frames),
            ordering.pair_logits(model.frame_frame_head, frames, frames),
        )
        return {
            "word_loss": F.cross_entropy(logits, ids.index_select(0, masked), reduction="sum"),
            "contrast_loss": contrast,
            "order_loss": (weights * (ordering.pair_losses(pairs[0]) + ordering.pair_losses(pairs[1]))).sum(),
        }

    def _masked_words(self, groups: Text, attention: Tensor, clips: list[ClipInfo]) -> tuple[Tensor, Tensor, Tensor]:
        """The packed ids, the same after corruption, and which of them are to be predicted."""
        randoms, ids = self._randoms(clips, "word mask"), range(FIRST_WORD, self.model.config.vocabulary)
        others = np.stack(
            [corrupt(row, random, MASK, ids) for row, random in zip(groups.ids.numpy(), randoms, strict=True)]
        )
        plan = (
            groups.ids[groups.present],
            torch.from_numpy(others)[groups.present],
            number_cells(groups.present).clamp(min=0),
        )
        true, replaced, rows = (ops.to_device(each, attention.device) for each in plan)
        places = choose_masked(attention[rows], groups.ids >= FIRST_WORD, self.settings.word_mask_ratio, randoms)
        masked = rows.flatten().index_select(0, places)
        return true, true.index_copy(0, masked, replaced.index_select(0, masked)), masked

    def _shuffled(self, random: np.random.Generator) -> np.ndarray:
        size = self.settings.group_size
        indices = np.arange(size)
        if random.random() < self.settings.shuffle_probability:
            chosen = random.permutation(size)[: random.integers(2, size + 1)]
            indices[chosen] = SHUFFLED + random.permutation(size)[: len(chosen)]
        return indices

    def _joint_states(self, groups: Text, ids: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Every word's state, packed, and each frame's first, [groups, group_size, width]."""
        count, size = len(groups.ids), self.settings.group_size
        is_first = (torch.arange(frames.shape[1]) == 0).repeat(len(frames))
        words = self.model.joint_words(self.model.words(ids), groups)
        parts = words, Part.even(frames.view(count, -1, frames.shape[2]))
        states = self.model.joint(*interleave(*parts, read=[True, is_first]))
        rows = number_cells(F.pad(groups.present, (0, size), value=True))
        word_rows, frame_rows = (
            ops.to_device(each, ids.device) for each in (rows[:, :-size][groups.present], rows[:, -size:])
        )
        return states.index_select(0, word_rows), states[frame_rows]

    def _segment_states(self, groups: Text, words: Tensor) -> Tensor:
        starts = (groups.ids[groups.present] == START).nonzero().view(len(groups.ids), -1)
        return words[ops.to_device(starts, words.device)]

    def story_orders(self, batch: Batch) -> Iterator[list[int]]:
        groups, size = self._groups(self._transcript(batch)), self.settings.group_size
        cls_states, grid = self.model.frame_encoder(batch.own_video().flatten(0, 1))
        ids, draws = ops.to_device(groups.ids[groups.present], batch.video.device), []
        for draw in range(2):
            indices = SHUFFLED + np.concatenate(
                [each.permutation(size) for each in self._randoms(batch.clips, f"story {draw}")]
            )
            words, frames = self._joint_states(
                groups, ids, self.model.frame_tokens(cls_states, grid, torch.from_numpy(indices))
            )
            draws.append(ordering.pair_logits(self.model.text_frame_head, self._segment_states(groups, words), frames))
        return map(ordering.best_order, torch.stack(draws)[..., 1:].softmax(-1).mean(0).cpu())


class StoryEvaluator(Evaluator):
    """Zero-shot story ordering: given a group's captions in order, put its shuffled frames in order."""

    def __init__(self, objective: MerlotObjective) -> None:
        self.objective = objective

    def score(self, task: Task, rows: Rows) -> Evaluation:
        records = [ordering.judge(order) for batch in rows.clips() for order in self.objective.story_orders(batch)]
        return Evaluation(gather_means(records, rows.ranks))


def build(model: Merlot, settings: MerlotSettings, clips: ClipSettings) -> Task:
    check_groups(clips, settings.group_size)
    objective = MerlotObjective(model, settings, clips.num_frames)
    needs = Needs(sound=False, text_columns=("text",), text_required=True)
    return Task(model, [objective], StoryEvaluator(objective), needs)


SPEC = TaskSpec(build, MerlotSettings, ("merlot",))
