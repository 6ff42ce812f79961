"""Whether a sound or a text belongs to some frames: TVLT's matching objective, and its use for ranking."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..models.patches import Part, Patches
from ..models.tvlt import Tvlt
from ..ranks import Ranks
from .inputs import embed_clips
from .masks import drop_tokens
from .task import Answer, Evaluator, Objective, Pass, Rows


class Matching(Objective):
    """With `both_pairs`, each clip is scored with its own frames and with its partner's; else with one at random."""

    def __init__(self, model: Tvlt, weight: float = 1.0, both_pairs: bool = False, drop_ratio: float = 0.0) -> None:
        self.model = model
        self.both_pairs = both_pairs
        self.drop_ratio = drop_ratio
        self.loss_weights = {"matching_loss": weight, "matching_accuracy": 0.0}

    def pairs(self, batch: Batch) -> list[tuple[int, int]]:
        """(whose sound or text, whose frames).

        A clip with no sound or text sits out. So does one with no partner from another video.
        """
        pairs = []
        for place, clip in enumerate(batch.clips):
            has_language = clip.text if self.model.reads_text else clip.samples
            if not has_language or clip.partner is None:
                continue
            if self.both_pairs:
                pairs += [(place, place), (place, clip.partner)]
            else:
                is_negative = clip.random("negative").random() < 0.5
                pairs.append((place, clip.partner if is_negative else place))
        return pairs

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(self.loss_weights, len(self.pairs(batch)))

    def passes(self, batch: Batch, ranks: Ranks) -> list[Pass]:
        """In pieces no larger than the batch, so that two pairs a clip need no more memory than one."""
        pieces = torch.tensor(self.pairs(batch)).split(len(batch.clips))
        return [functools.partial(self._match, pairs, batch) for pairs in pieces if len(pairs)]

    def _match(self, pairs: Tensor, batch: Batch) -> dict[str, Tensor]:
        said, shown = pairs.unbind(1)
        clips = [batch.clips[place] for place in said.tolist()]
        language, video = self.model.inputs_of(batch)
        language = language.of_clips(said)
        video = video.of_clips(shown)
        if self.drop_ratio and self.model.training:
            video = drop_tokens(clips, video, self.drop_ratio, "video drop")
            if isinstance(language, Patches):  # subwords are few, and all are kept
                language = drop_tokens(clips, language, self.drop_ratio, "audio drop")
        logits = _logits(self.model, self.model.summarise(language, video))
        belongs = ops.to_device(said == shown, logits.device)
        loss = F.binary_cross_entropy_with_logits(logits, belongs.float(), reduction="sum")
        return {"matching_loss": loss, "matching_accuracy": ((logits > 0) == belongs).sum()}


class MatchEvaluator(Evaluator):
    def __init__(self, model: Tvlt) -> None:
        self.model = model

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        for clip, logit in rows.averaged(self.logits):
            has_language = clip.text or clip.samples
            yield clip, {"match_probability": logit.sigmoid().item() if has_language else None}

    def logits(self, batch: Batch) -> Tensor:
        return _logits(self.model, embed_clips(self.model, batch))


class MatchRanker:
    """Each query and each candidate is embedded once, however many pairs it is in."""

    def __init__(self, model: Tvlt) -> None:
        self.model = model

    def queries(self, batch: Batch) -> list[Tensor]:
        tokens, counts = self.model.language_tokens(self.model.inputs_of(batch)[0])
        return list(tokens.float().split(counts.tolist()))

    def candidates(self, batch: Batch) -> list[Tensor]:
        """Frames on the host, which take a quarter of the room of their tokens."""
        return [batch.video[at, : batch.frame_counts[at]].to("cpu", copy=True) for at in range(len(batch.clips))]

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        frames = ops.to_device(candidate[None], queries[0].device)
        video = self.model.video_tokens(self.model.video_patches(frames)).tokens
        scores = []
        for first in range(0, len(queries), at_once):
            some = queries[first : first + at_once]
            language = Part(torch.cat(some), torch.tensor([len(query) for query in some]))
            scores.append(_logits(self.model, self.model.fuse(language, Part.repeated(video, len(some)))))
        return torch.cat(scores)

    def search(self, query: Tensor, batch: Batch) -> Tensor:
        clips = len(batch.clips)
        video = self.model.video_tokens(self.model.video_patches(batch.video[:clips], batch.frame_counts[:clips]))
        return _logits(self.model, self.model.fuse(Part.repeated(query, clips), video))


def _logits(model: Tvlt, states: Tensor) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):  # bf16 logits would tie all the time
        return model.match_head(states.float())[:, 0]
