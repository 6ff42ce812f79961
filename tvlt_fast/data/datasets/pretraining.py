"""HowTo100M and YT-Temporal, which may share a folder: one row a video."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from .common import read_json, videos_by_id

CUES = pa.list_(pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()}))  # no word timings


def read(folder: Path) -> pa.Table:
    """List the videos that are there, as no download of either set is complete."""
    how_to = videos_by_id(folder, "videos_ht")
    youtube = videos_by_id(folder, "videos_yt")
    path = folder / "caption.json"
    captions = read_json(path, object_hook=_compacted) if how_to and path.exists() else {}
    absent = pa.nulls(1, CUES)
    column = [captions.get(name, absent) for name in how_to] + [pa.nulls(len(youtube), CUES)]
    return pa.table({"video": [*how_to.values(), *youtube.values()], "captions": _in_chunks(column)})


def _compacted(entry: dict[str, Any]) -> Any:
    """Video by video, as 136 million captions would not fit in memory as Python objects."""
    if not isinstance(entry.get("text"), list):
        return entry
    texts = [text if isinstance(text, str) else "" for text in entry["text"]]  # some are NaN
    cues = pa.StructArray.from_arrays([entry["start"], entry["end"], texts], fields=list(CUES.value_type))
    return pa.ListArray.from_arrays([0, len(cues)], cues, CUES)


def _in_chunks(arrays: list[pa.Array]) -> pa.ChunkedArray:
    """Few enough to index quickly, and each within Arrow's 2 GiB of text."""
    return pa.chunked_array([pa.concat_arrays(arrays[at : at + 10_000]) for at in range(0, len(arrays), 10_000)], CUES)
