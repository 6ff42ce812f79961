"""Retrieval of a video or an image by its sound or text: TVLT's matching objective, over every pair."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..errors import WeightsError
from ..models.patches import Part, Patches
from ..models.tvlt import Language, Tvlt
from .ranking import Ranking
from .task import Answer, Pass, Rows


class Retrieval(Ranking):
    model: Tvlt

    @property
    def weights(self) -> dict[str, float]:
        return {"matching_loss": 1.0, "matching_accuracy": 0.0}

    @property
    def can_rank(self) -> bool:
        return "matching_loss" in self.weights

    def pairs(self, batch: Batch) -> list[tuple[int, int]]:
        """(whose sound or text, whose frames): each clip with its own frames, and with its partner's.

        A clip with no sound or text sits out. So does one with no partner from another video.
        """
        return [
            (place, frames)
            for place, clip in enumerate(batch.clips)
            if (clip.text if self.model.reads_text else clip.samples) and clip.partner is not None
            for frames in (place, clip.partner)
        ]

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("matching_loss", "matching_accuracy"), len(self.pairs(batch)))

    def passes(self, batch: Batch) -> list[Pass]:
        return self._matching_passes(*self.model.inputs_of(batch), batch)

    def score(self, rows: Rows) -> dict[str, float]:
        return self.recall(rows)

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        if not self.can_rank:
            raise WeightsError("these weights were not trained for matching, so they predict nothing")
        for clip, logit in rows.averaged(lambda batch: self._logits(self.model.embed_clips(batch))):
            has_language = clip.text or clip.samples
            yield clip, {"match_probability": logit.sigmoid().item() if has_language else None}

    def queries(self, batch: Batch) -> list[Tensor]:
        tokens, counts = self.model.language_tokens(self.model.inputs_of(batch)[0])
        return list(tokens.float().split(counts.tolist()))

    def candidates(self, batch: Batch) -> list[Tensor]:
        """Frames on the host, which take a quarter of the room of their tokens."""
        return [batch.video[at, : batch.frame_counts[at]].to("cpu", copy=True) for at in range(len(batch.clips))]

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        frames = ops.to_device(candidate[None], queries[0].device)
        video, scores = self.model.video_tokens(self.model.video_patches(frames)).tokens, []
        for first in range(0, len(queries), at_once):
            some = queries[first : first + at_once]
            language = Part(torch.cat(some), torch.tensor([len(each) for each in some]))
            scores.append(self._logits(self.model.fuse(language, Part.repeated(video, len(some)))))
        return torch.cat(scores)

    def _logits(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):  # bf16 logits would tie all the time
            return self.model.match_head(states.float())[:, 0]

    def _matching_passes(self, language: Language, video: Patches, batch: Batch) -> list[Pass]:
        """In pieces no larger than the batch, so that two pairs a clip need no more memory than one."""
        pairs = torch.tensor(self.pairs(batch)).split(len(batch.clips))
        return [functools.partial(self._match, language, video, some, batch) for some in pairs if len(some)]

    def _matching_inputs(self, language: Language, video: Patches, clips: list[ClipInfo]) -> tuple[Language, Patches]:
        """What the model sees of each pair. `clips` are those whose sound or text it is."""
        return language, video

    def _match(self, language: Language, video: Patches, pairs: Tensor, batch: Batch) -> dict[str, Tensor]:
        said, shown = pairs.unbind(1)
        clips = [batch.clips[place] for place in said.tolist()]
        language, video = self._matching_inputs(language.of_clips(said), video.of_clips(shown), clips)
        logits = self._logits(self.model.summarise(language, video))
        belongs = ops.to_device(said == shown, logits.device)
        loss = F.binary_cross_entropy_with_logits(logits, belongs.float(), reduction="sum")
        return {"matching_loss": loss, "matching_accuracy": ((logits > 0) == belongs).sum()}
