"""Searching an index that stays open."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...batch import Batch, ClipInfo, Needs
from ...data.sources.listing import ANIMATION_SUFFIXES, AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from ...data.sources.manifest import Manifest
from ...data.sources.source import open_inputs
from ...errors import DataError, SettingError
from ...ranks import Ranks
from ...tasks.matching import MatchRanker
from ...tasks.projection import projector_for
from ..loading import Source, Weights, inferring, load
from ..moments import best_moments, without
from ..results import Record, Results
from ..rows import FRAMES_ONLY, Reading, Rows, Skip
from ..speed import quantize_blocks
from ..windows import describe_window, read_windows
from . import identity, store
from .lookup import Lookup

DEFAULT_RERANK = 0
MEDIA_SUFFIXES = AUDIO_SUFFIXES + VIDEO_SUFFIXES + IMAGE_SUFFIXES + ANIMATION_SUFFIXES
MODALITIES = ("video", "sound")
SOUND_ONLY = Needs(frames=False, sound_required=True)


@dataclasses.dataclass(frozen=True)
class Hits(Results):
    windows: Manifest | None = None  # where each of the rows is, for `draw_hits`


@dataclasses.dataclass(frozen=True)
class _Query:
    kind: str  # "video", "sound" or "text"
    batch: Batch  # of one clip, on the device
    vector: Tensor


class Index:
    """An index and its model, kept open between queries. It sees what `index` adds meanwhile."""

    def __init__(self, run: Weights, folder: Source, **overrides: Any) -> None:
        path = Path(folder).expanduser().absolute()
        if not store.is_index(path):
            raise DataError(f"{folder} is not an index; make one with `tvlt-fast index`")
        self._lookup = Lookup(path)
        remembered = identity.remembered(self._lookup.catalogue, "merge_threshold")
        self.loaded = loaded = load(run, remembered | overrides, encoder_only=True)
        self._projector = projector_for(loaded.task.model, loaded.name, loaded.recipe.clips.num_frames)
        self._settings = without(identity.settings_of(loaded, None), "stride", "precision")
        if loaded.recipe.training.precision == "int8" and not isinstance(run, torch.nn.Module):
            quantize_blocks(loaded.task.model, loaded.device)  # once, as the model is ours alone

    def search(
        self,
        query: Source,
        top: int = 10,
        *,
        rerank: int | None = None,
        by: str | None = None,
        find: str = "video",
        per_file: int | None = None,
    ) -> Hits:
        """Find the `top` moments whose frames, or with `find="sound"` whose sound, is nearest to the query.

        `query` is a media file, or a text for a model that reads. A file is searched `by` its "sound" or its "video";
        by default by its sound if it has any. `rerank` scores so many of the best again, with the joint model.
        """
        if top < 1 or (per_file is not None and per_file < 1) or (rerank or 0) < 0:
            raise SettingError("top and per_file must be 1 or more, and rerank 0 or more")
        if by not in (None, *MODALITIES) or find not in MODALITIES:
            raise SettingError(f"by and find must each be {' or '.join(MODALITIES)}")
        self._lookup = lookup = self._lookup.refreshed()
        loaded = self.loaded
        identity.check_same(lookup.catalogue, self._settings, loaded.name, lookup.folder)
        with inferring(loaded.task.model, loaded.recipe, loaded.device):
            asked = self._read_query(query, by)
            target = self._target(asked.kind, find)
            count = self._rerank_count(rerank, asked.kind, find)
            with torch.autocast("cpu", enabled=False):
                rows, windows = nearest_moments(lookup, target, asked.vector, max(top, count), per_file)
            if not count or not rows:
                return Hits(rows, [], windows=windows)
            scores, skipped = self._joint_scores(asked, windows)
        # A hit that can no longer be read keeps its place among the others of its kind, after those that can.
        order = sorted(range(len(rows)), key=lambda row: (row not in scores, -scores.get(row, 0)))[:top]
        rows = [rows[row] | {"score": scores.get(row), "similarity": rows[row]["score"]} for row in order]
        return Hits(rows, skipped, windows=dataclasses.replace(windows, table=windows.table.take(order)))

    def _read_query(self, query: Source, by: str | None) -> _Query:
        loaded = self.loaded
        hears = "sound" in self._projector.widths
        is_file = not isinstance(query, str) or query.lower().endswith(MEDIA_SUFFIXES) or os.path.isfile(query)
        if self._projector.reads_text and not is_file:
            return self._text_query(str(query), by)
        if by == "sound" and not hears:
            raise SettingError(f"{loaded.name} was not trained on sound; give a text, a picture or a clip")
        if not os.path.isfile(query):
            raise DataError(f"{query} is not a file" + ("" if is_file else f", and {loaded.name} reads no text"))
        if hears and by != "video":
            batch = self._central_window(query, SOUND_ONLY if by else Needs(frames=False))
            if batch.clips[0].samples:
                return _Query("sound", batch, self._projector.vectors(batch)["sound"][0])
        batch = self._central_window(query, FRAMES_ONLY)
        return _Query("video", batch, self._projector.vectors(batch)["video"][0])

    def _central_window(self, file: Source, needs: Needs) -> Batch:
        loaded = self.loaded
        recipe = dataclasses.replace(loaded.recipe, training=dataclasses.replace(loaded.recipe.training, workers=0))
        rows = Rows(loaded.task, recipe, open_inputs(file)[0], Ranks(loaded.device), Reading(needs=needs))
        batch = next(rows.clips(), None)
        if batch is None:
            raise DataError(": ".join(rows.skipped[0]))
        return batch

    def _text_query(self, text: str, by: str | None) -> _Query:
        if by is not None:
            raise SettingError(f"{text!r} is not a file, so it has no {by} to search by")
        if not self.loaded.task.model.tokenizer.encode(text):
            raise DataError("the query is empty")
        batch = Batch(
            [ClipInfo(0, 0, 0, text=text)], torch.zeros(1, 0, 3, 0, 0, dtype=torch.uint8), [0], torch.zeros(1, 0)
        )
        return _Query("text", batch.to(self.loaded.device), self._projector.text_vectors([text])[0])

    def _target(self, kind: str, find: str) -> str:
        """Name the stored vectors that this kind of query is compared with."""
        target = self._projector.text_target if kind == "text" and find == "video" else find
        shares_space = kind != "text" or find == "video" or self._projector.text_target == "video"
        if target not in self._projector.widths or not shares_space:
            raise SettingError(f"{self.loaded.name} was not trained to compare {kind} with {find}")
        return target

    def _rerank_count(self, rerank: int | None, kind: str, find: str) -> int:
        has_joint_model = isinstance(self.loaded.task.ranker, MatchRanker)
        is_pair = (kind == "video") != (find == "video")
        if rerank and not (has_joint_model and is_pair):
            raise SettingError(f"{self.loaded.name} has no joint model to rerank {find} for {kind}; leave --rerank out")
        return (DEFAULT_RERANK if rerank is None else rerank) if has_joint_model and is_pair else 0

    def _joint_scores(self, query: _Query, windows: Manifest) -> tuple[dict[int, float], list[Skip]]:
        ranker = self.loaded.task.ranker
        assert ranker is not None
        if query.kind == "video":
            (frames,) = ranker.candidates(query.batch)

            def score(batch: Batch) -> Tensor:
                return ranker.relevance(frames, ranker.queries(batch), len(batch.clips))
        else:
            (tokens,) = ranker.queries(query.batch)

            def score(batch: Batch) -> Tensor:
                return ranker.search(tokens, batch)

        needs = SOUND_ONLY if query.kind == "video" else FRAMES_ONLY
        scores, skipped = read_windows(self.loaded, windows, needs, score, self.loaded.recipe.clips)
        return {row: value.item() for row, value in scores.items()}, skipped


def nearest_moments(
    lookup: Lookup, kind: str, query: Tensor, count: int, per_file: int | None
) -> tuple[list[Record], Manifest]:
    """Look further down the ranking until `count` windows are left that do not overlap."""
    rough_scores = lookup.rough_scores(kind, query)
    wanted = count
    while True:
        windows, scores = lookup.best(kind, query, rough_scores, wanted)
        rows = [describe_window(windows, row) | {"score": score, "row": row} for row, score in enumerate(scores)]
        moments = best_moments(rows, count, per_file or count)
        if len(moments) == count or len(rows) < wanted:
            table = windows.table.take([moment["row"] for moment in moments]) if moments else windows.table
            return [without(moment, "row") for moment in moments], dataclasses.replace(windows, table=table)
        wanted *= 4
