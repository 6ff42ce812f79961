"""RESERVE's contrastive span training: tell which text, which sound and which frame each mask stands for."""

import dataclasses
import math
from pathlib import Path

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipSettings, Needs
from ..errors import SettingError
from ..models.reserve import FRAME_QUERY, MASK, MASK_AUDIO, READ, THIRDS, Reserve
from ..ranks import Ranks
from ..settings import Settings, setting
from .contrast import paired_contrast
from .reserve_scripts import Lesson, Planner
from .segmented import check_groups
from .task import Objective, Task, TaskSpec

TERMS = {"frame_loss": FRAME_QUERY, "audio_loss": MASK_AUDIO, "text_loss": MASK}  # in the order of the learned scales
MAX_SCALE = 100


@dataclasses.dataclass(frozen=True)
class ReserveSettings(Settings):
    group_size: int = setting(8, "the segments that the joint encoder sees at once", low=1)
    web_text: str = setting("", "a UTF-8 text file, from which each clip gets one more sequence with masked spans")


class SpanContrast(Objective):
    contrasts_clips = True

    def __init__(self, model: Reserve, settings: ReserveSettings, segments: int) -> None:
        self.model = model
        self.settings = settings
        self.segments = segments
        self.loss_weights = dict.fromkeys(TERMS, 1.0)

    def counts(self, batch: Batch) -> dict[str, int]:
        kinds, about = _masks(self._lesson(batch))
        return {term: int(((kinds == kind) & (about >= 0)).sum()) for term, kind in TERMS.items()}

    def _lesson(self, batch: Batch) -> Lesson:
        if self.settings.web_text and not Path(self.settings.web_text).is_file():
            raise SettingError(f"web_text {self.settings.web_text} is not a file")
        planner = Planner(self.model, self.segments, self.settings.group_size, self.settings.web_text)
        whole = Lesson([], [])
        for place, clip in enumerate(batch.clips):
            lesson = planner.plan(clip, place, len(whole.spans))
            whole.scripts += lesson.scripts
            whole.spans += lesson.spans
        return whole

    def losses(self, batch: Batch, ranks: Ranks) -> dict[str, Tensor]:
        model, lesson, segments = self.model, self._lesson(batch), self.segments
        frames, frame_tokens = model.encode_frames(batch.own_video())
        sounds, audio_tokens = model.encode_audio(batch, segments)
        guesses = model.head(model.encode_jointly(lesson.scripts, frame_tokens, audio_tokens))
        (kinds, about), answers = _masks(lesson), (frames, sounds, model.encode_spans(lesson.spans))

        def rows(tensor: Tensor, index: Tensor) -> Tensor:
            return tensor.index_select(0, ops.to_device(index, tensor.device))

        heard = torch.tensor([clip.samples > 0 for clip in batch.clips]).repeat_interleave(THIRDS * segments)
        unasked = rows(sounds, heard.index_fill(0, about[kinds == MASK_AUDIO], False).nonzero()[:, 0])
        scales, losses = model.log_scales.clamp(max=math.log(MAX_SCALE)).exp(), {}
        for (term, kind), answer, scale in zip(TERMS.items(), answers, scales, strict=True):
            asked = ((kinds == kind) & (about >= 0)).nonzero()[:, 0]
            decoys = unasked if kind == MASK_AUDIO else None
            losses[term] = paired_contrast(rows(guesses, asked), rows(answer, about[asked]), scale, ranks, decoys)
        return losses


def _masks(lesson: Lesson) -> tuple[Tensor, ...]:
    """The id of each token that is read, and what it refers to."""
    masks = [(kind, about) for script in lesson.scripts for kind, _, about in script.tokens if kind in READ]
    return torch.tensor(masks).unbind(1)


def build(model: Reserve, settings: ReserveSettings, clips: ClipSettings) -> Task:
    check_groups(clips, settings.group_size)
    objective = SpanContrast(model, settings, clips.num_frames)
    return Task(model, [objective], needs=Needs(text_columns=("text",), text_required=True))


SPEC = TaskSpec(build, ReserveSettings, ("reserve",))
