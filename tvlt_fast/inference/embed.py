"""A vector for each file, or for each of its windows."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ..batch import ClipInfo
from ..data.source import open_inputs
from ..tasks.inputs import embed_clips
from .loading import Source, Weights, load
from .results import Record, Results, collect, window_reading
from .rows import Rows


def embed(
    source: Weights,
    files: Source | Sequence[Source],
    *,
    windows: bool = False,
    stride: float | None = None,
    **overrides: Any,
) -> Results:
    """What `tvlt-fast embed` does. Each row has `start`, `end` and its `embedding`, a float32 array.

    That is the mean over the file's windows; or with `windows`, each window has a row.
    """
    reading = window_reading(windows, stride)
    loaded = load(source, overrides, encoder_only=True)
    reading = dataclasses.replace(reading, frames_only=loaded.lacks_sound(("audio_embedding.",)))

    def vectors(rows: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        for clip, vector in rows.averaged(functools.partial(embed_clips, loaded.task.model)):
            yield clip, {"embedding": vector.numpy()}

    return collect(loaded, open_inputs(files), vectors, reading, with_times=True)
