"""The moments of a collection whose frames match a sound or a text best."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch

from ..batch import Batch, ClipInfo
from ..data.sources.listing import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from ..data.sources.source import open_source
from ..errors import DataError, SettingError, WeightsError
from ..media.clip import load_central_waveform
from .loading import Loaded, Source, Weights, load
from .results import Job, Record, Results, window_reading
from .rows import FRAMES_ONLY, Progress, Rows

TOUCHING = 1e-3  # seconds by which two moments may overlap through rounding


def search(
    run: Weights,
    query: Source,
    data: Source,
    top: int = 10,
    *,
    stride: float | None = None,
    per_file: int | None = None,
    progress: Progress | None = None,
    **overrides: Any,
) -> Results:
    """What `tvlt-fast search` does. `query` is a file with sound, or for a model that reads text, the text.

    Every window is scored. The rows are the `top` best that do not overlap, and at most `per_file` of one file.
    """
    if top < 1 or (per_file is not None and per_file < 1):
        raise SettingError("top and per_file must be 1 or more")
    reading = dataclasses.replace(window_reading(True, stride, progress), needs=FRAMES_ONLY)
    loaded = load(run, overrides)
    ranker = loaded.task.ranker
    if ranker is None:
        raise WeightsError(
            f"{loaded.name} was not trained for matching; search needs a pretrain, retrieval or vatt run"
        )
    query_batch = _as_batch(query, loaded)

    def scores(rows: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        (tokens,) = ranker.queries(query_batch.to(loaded.device))
        if not len(tokens):
            raise DataError("the query is empty")
        for clip, score in rows.averaged(lambda batch: ranker.search(tokens, batch)):
            yield clip, {"score": score.item()}

    results = Job(loaded, [open_source(data)], scores, reading, with_times=True).collect()
    return dataclasses.replace(results, rows=best_moments(results.rows, top, per_file or top))


def _as_batch(query: Source, loaded: Loaded) -> Batch:
    settings = loaded.recipe.clips
    if loaded.task.needs.text_columns:
        if str(query).lower().endswith(AUDIO_SUFFIXES + VIDEO_SUFFIXES) and os.path.isfile(query):
            raise SettingError(f"{loaded.name} reads its query and does not listen to it: give text, not {query}")
        waveform = torch.zeros(0)
        clip = ClipInfo(0, 0, 0, text=str(query))
    else:
        waveform = load_central_waveform(query, settings.window_seconds)
        clip = ClipInfo(0, 0, len(waveform))
    unread_frame = torch.zeros(1, 1, 3, settings.frame_height, settings.frame_width, dtype=torch.uint8)
    return Batch([clip], unread_frame, [1], waveform[None])


def best_moments(windows: list[Record], top: int, per_file: int) -> list[Record]:
    """Non-maximum suppression: a window that overlaps a better one of its file shows the same moment."""
    moments: list[Record] = []
    by_file: dict[str, list[Record]] = collections.defaultdict(list)
    for window in sorted(windows, key=lambda window: -window["score"]):
        better = by_file[window["file"]]
        if len(better) < per_file and not any(_overlap(window, moment) for moment in better):
            better.append(window)
            moments.append(window)
            if len(moments) == top:
                break
    return moments


def _overlap(one: Record, other: Record) -> bool:
    is_same = (one["start"], one["end"]) == (other["start"], other["end"])  # as two rows of one image are
    return is_same or min(one["end"], other["end"]) - max(one["start"], other["start"]) > TOUCHING
