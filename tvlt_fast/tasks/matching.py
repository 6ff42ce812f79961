"""Whether a sound or a text belongs to some frames: TVLT's matching objective, and its use for ranking."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo
from ..models.merging import unmerged
from ..models.packing import PackedTokens
from ..models.patches import Patches
from ..models.tvlt import Language, Planner, Tvlt
from .alignment import AlignmentSettings, project_clips
from .inputs import all_patches, has_language, language_of, own_patches, plan_summary, planner_for
from .masks import drop_patches
from .planned import PlannedObjective, PlannedPass
from .task import Answer, Evaluator, Rows


class Matching(PlannedObjective):
    """With `both_pairs`, each clip is scored with its own frames and with its partner's; else with one at random."""

    def __init__(
        self,
        model: Tvlt,
        weight: float = 1.0,
        both_pairs: bool = False,
        drop_ratio: float = 0.0,
        hard_negatives: float = 0.0,
    ) -> None:
        self.model = model
        self.hard_negatives = hard_negatives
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
            if not has_language(self.model, clip) or clip.partner is None:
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
        video = all_patches(self.model, batch).of_clips(shown)
        if self.model.training:
            if self.hard_negatives and pairs:
                video = self._with_hard_negatives(batch, pairs)
            language, video = drop_patches(clips, language, video, self.drop_ratio)

        def losses(logits: Tensor) -> dict[str, Tensor]:
            belongs = ops.to_device(said == shown, logits.device)
            loss = F.binary_cross_entropy_with_logits(logits.float(), belongs.float(), reduction="sum")
            return {"matching_loss": loss, "matching_accuracy": ((logits > 0) == belongs).sum()}

        return PlannedPass(planner_for(self.model, batch, said.tolist()).summary("match", language, video), losses)

    def _with_hard_negatives(self, batch: Batch, pairs: list[tuple[int, int]]) -> Patches:
        """Return each pair's frames, with some negatives replaced by those whose vector is nearest to the sound's.

        The choice stays on the device, so it is made among clips that have as many frames as the partner.
        """
        allowed = torch.zeros(len(pairs), len(batch.video), dtype=torch.bool)
        for row, (said, shown) in zip(allowed, pairs, strict=True):
            clip = batch.clips[said]
            if said != shown and clip.random("hard negative").random() < self.hard_negatives:
                for place, other in enumerate(batch.clips):
                    is_alike = batch.frame_counts[place] == batch.frame_counts[shown]
                    row[place] = is_alike and other.origin[0] != clip.origin[0]
            row[shown] = True
        with torch.no_grad():
            language, video = project_clips(self.model, batch, self.drop_ratio)
        # A borrowed partner has no vector, and is taken only where no other clip is allowed.
        cosines = F.pad(language @ video.T, (0, len(batch.video) - len(video)), value=-2.0)
        cosines = cosines.index_select(0, ops.to_device(torch.tensor([said for said, _ in pairs]), video.device))
        chosen = cosines.where(ops.to_device(allowed, video.device), -torch.inf).argmax(1)
        frame_counts = [batch.frame_counts[shown] for _, shown in pairs]
        patches = self.model.video_patches(batch.video.index_select(0, chosen), frame_counts)
        return unmerged(patches)  # the host, which plans the merging, does not know what was chosen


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
    """Each query and each candidate is embedded once, however many pairs it is in.

    A pair's score is its matching logit. A model that was also trained with the contrastive loss adds that loss's
    logit, the cosine over the temperature, as the matching head has met few hard negatives and ranks worse alone.
    """

    def __init__(self, model: Tvlt, settings: AlignmentSettings | None = None) -> None:
        self.model = model
        self.cosine_weight = 1 / settings.temperature if settings and settings.contrastive_weight else 0.0
        # A query's unit vector travels in so many rows after its tokens.
        self._vector_rows = math.ceil(model.config.contrastive_width / model.config.width) if self.cosine_weight else 0

    def queries(self, batch: Batch) -> list[Tensor]:
        language = language_of(self.model, batch)
        (tokens, counts), _weights = self._tokens(language, None)
        queries = tokens.float().split(counts.tolist())
        if not self.cosine_weight:
            return list(queries)
        vectors = self._project(language, None)
        rows = F.pad(vectors, (0, -vectors.shape[1] % tokens.shape[1])).unflatten(1, (self._vector_rows, -1))
        return [torch.cat([query, own]) if len(query) else query for query, own in zip(queries, rows, strict=True)]

    def candidates(self, batch: Batch) -> list[Tensor]:
        """Frames on the host, which take a quarter of the room of their tokens."""
        return [batch.video[at, : batch.frame_counts[at]].to("cpu", copy=True) for at in range(len(batch.clips))]

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        patches = self.model.video_patches(ops.to_device(candidate[None], queries[0].device))
        (video, _counts), weights = self._tokens(None, patches)
        scores = []
        for first in range(0, len(queries), at_once):
            some = [self._own_tokens(query) for query in queries[first : first + at_once]]
            language = PackedTokens(torch.cat(some), torch.tensor([len(query) for query in some]))
            all_weights = None if weights is None else weights.repeat(len(some))
            scores.append(self._logits(language, PackedTokens.repeated(video, len(some)), all_weights))
        return torch.cat(scores) + self._contrastive_logits(queries, patches)

    def search(self, query: Tensor, batch: Batch) -> Tensor:
        patches = own_patches(self.model, batch)
        video, weights = self._tokens(None, patches)
        logits = self._logits(PackedTokens.repeated(self._own_tokens(query), len(batch.clips)), video, weights)
        return logits + self._contrastive_logits([query], patches)

    def _own_tokens(self, query: Tensor) -> Tensor:
        return query[: len(query) - self._vector_rows]

    def _contrastive_logits(self, queries: list[Tensor], video: Patches) -> Tensor | float:
        """Compare many queries with one clip, or one query with many."""
        if not self.cosine_weight:
            return 0.0
        shown = self._project(None, video)
        said = torch.stack([query[-self._vector_rows :].flatten() for query in queries])[:, : shown.shape[1]]
        return self.cosine_weight * (said * shown).sum(1)

    def _project(self, language: Language | None, video: Patches | None) -> Tensor:
        return self.model(plan=self._planner.summary("project", language, video)).float()

    @property
    def _planner(self) -> Planner:
        return Planner(self.model.config, self.model.cls_token.device)

    def _tokens(self, language: Language | None, video: Patches | None) -> tuple[PackedTokens, Tensor | None]:
        """Embed the one modality that is given. Merged video comes with its tokens' weights."""
        video = self._planner.merged(video)
        (tokens,) = self.model.embed_tokens(self._planner.summary("match", language, video))
        given = language or video
        assert given is not None
        return PackedTokens(tokens, given.counts), self._planner.video_weights(video)

    def _logits(self, language: PackedTokens, video: PackedTokens, weights: Tensor | None) -> Tensor:
        plan = self._planner.pairs([language.counts, video.counts], weights)
        logits = self.model.apply_head(self.model.encode_jointly([language.tokens, video.tokens], plan), plan)
        assert isinstance(logits, Tensor)
        return logits
