"""Whether a sound or a text belongs to some frames: TVLT's matching objective, and its use for ranking."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..models.packing import PackedTokens
from ..models.patches import Patches
from ..models.tvlt import Language, Planner, Tvlt
from ..models.tvlt.plan import Modality
from .inputs import language_of, own_patches, plan_summary, planner_for
from .masks import drop_tokens
from .planned import PlannedObjective, PlannedPass
from .task import Answer, Evaluator, Rows


class Matching(PlannedObjective):
    """With `both_pairs`, each clip is scored with its own frames and with its partner's; else with one at random."""

    def __init__(self, model: Tvlt, weight: float = 1.0, both_pairs: bool = False, drop_ratio: float = 0.0) -> None:
        self.model = model
        self.both_pairs = both_pairs
        self.drop_ratio = drop_ratio
        self.loss_weights = {"matching_loss": weight, "matching_accuracy": 0.0}
        self.chance = {"matching_accuracy": 0.5}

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

    def pieces(self, batch: Batch) -> int:
        """None is larger than the batch, so that two pairs a clip need no more memory than one."""
        return 2 if len(self.pairs(batch)) > len(batch.clips) else 1

    def plan(self, batch: Batch, piece: int) -> PlannedPass:
        size = len(batch.clips)
        pairs = self.pairs(batch)[piece * size : (piece + 1) * size]
        said, shown = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).unbind(1)
        clips = [batch.clips[place] for place in said.tolist()]
        language = language_of(self.model, batch).of_clips(said)
        video = self.model.video_patches(batch.video, batch.frame_counts).of_clips(shown)
        if self.drop_ratio and self.model.training:
            video = drop_tokens(clips, video, self.drop_ratio, "video drop")
            if isinstance(language, Patches):  # subwords are few, and all are kept
                language = drop_tokens(clips, language, self.drop_ratio, "audio drop")

        def losses(logits: Tensor) -> dict[str, Tensor]:
            belongs = ops.to_device(said == shown, logits.device)
            loss = F.binary_cross_entropy_with_logits(logits.float(), belongs.float(), reduction="sum")
            return {"matching_loss": loss, "matching_accuracy": ((logits > 0) == belongs).sum()}

        return PlannedPass(planner_for(self.model, batch, said.tolist()).summary("match", language, video), losses)


class MatchEvaluator(Evaluator):
    def __init__(self, model: Tvlt) -> None:
        self.model = model

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        for clip, logit in rows.averaged(self.logits):
            has_language = clip.text or clip.samples
            yield clip, {"match_probability": logit.sigmoid().item() if has_language else None}

    def logits(self, batch: Batch) -> Tensor:
        return self.model(plan=plan_summary(self.model, batch, "match"))


class MatchRanker:
    """Each query and each candidate is embedded once, however many pairs it is in."""

    def __init__(self, model: Tvlt) -> None:
        self.model = model

    def queries(self, batch: Batch) -> list[Tensor]:
        tokens, counts = self._tokens("language", language_of(self.model, batch))
        return list(tokens.float().split(counts.tolist()))

    def candidates(self, batch: Batch) -> list[Tensor]:
        """Frames on the host, which take a quarter of the room of their tokens."""
        return [batch.video[at, : batch.frame_counts[at]].to("cpu", copy=True) for at in range(len(batch.clips))]

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        frames = ops.to_device(candidate[None], queries[0].device)
        video = self._tokens("video", self.model.video_patches(frames)).tokens
        scores = []
        for first in range(0, len(queries), at_once):
            some = queries[first : first + at_once]
            language = PackedTokens(torch.cat(some), torch.tensor([len(query) for query in some]))
            scores.append(self._logits(language, PackedTokens.repeated(video, len(some))))
        return torch.cat(scores)

    def search(self, query: Tensor, batch: Batch) -> Tensor:
        video = self._tokens("video", own_patches(self.model, batch))
        return self._logits(PackedTokens.repeated(query, len(batch.clips)), video)

    @property
    def _planner(self) -> Planner:
        return Planner(self.model.config, self.model.cls_token.device)

    def _tokens(self, name: Modality, inputs: Language) -> PackedTokens:
        return PackedTokens(self.model.encode_modality(self._planner.modality(name, inputs)), inputs.counts)

    def _logits(self, language: PackedTokens, video: PackedTokens) -> Tensor:
        plan = self._planner.fusion_of_counts([language.counts, video.counts])
        return self.model.match_logits(self.model.fuse([language.tokens, video.tokens], plan))
