"""AudioSet and VGGSound: tables of ten-second segments of YouTube videos, beside whatever has been downloaded."""

import collections
import csv
import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..sources.folders import media_among, warn_left_out
from ..sources.listing import AUDIO_SUFFIXES, VIDEO_SUFFIXES, files_below
from .common import are_cut, lines_of, table_of

AUDIOSET_TABLES = {
    "balanced_train_segments.csv": "train",
    "unbalanced_train_segments.csv": "train",
    "eval_segments.csv": "test",
}
VGGSOUND_TABLE = "vggsound.csv"
VGGSOUND_SECONDS = 10
# Downloaders name a clip ID, ID_START or ID_START_END, in seconds or milliseconds. Some put a Y first.
_CLIP_NAME = re.compile(r"Y?(?P<id>[\w-]{11})(?:_(?P<start>\d+(?:\.\d+)?)(?:_\d+(?:\.\d+)?)?)?")

Segments = list[dict[str, Any]]


def read_audioset(folder: Path) -> pa.Table:
    names = {mid: name for _, mid, name in _rows(folder / "class_labels_indices.csv")}
    segments = [
        {"group": video, "start": float(start), "end": float(end), "split": split}
        | {"label": [names[mid] for mid in mids.split(",")]}
        for table, split in AUDIOSET_TABLES.items()
        if (folder / table).exists()
        for video, start, end, mids in _rows(folder / table)
    ]
    return _downloaded(folder, segments)


def read_vggsound(folder: Path) -> pa.Table:
    segments = [
        {"group": video, "start": float(start), "end": float(start) + VGGSOUND_SECONDS, "split": split, "label": label}
        for video, start, label, split in _rows(folder / VGGSOUND_TABLE)
    ]
    return _downloaded(folder, segments)


def _rows(path: Path) -> list[list[str]]:
    return list(csv.reader((line for line in lines_of(path) if not line.startswith("#")), skipinitialspace=True))


def _downloaded(folder: Path, segments: Segments) -> pa.Table:
    """Give a row to each segment whose file is there, as no download is complete."""
    by_video: dict[str, Segments] = collections.defaultdict(list)
    for segment in segments:
        by_video[segment["group"]].append(segment)
    rows = []
    unlisted = []
    for path in media_among(sorted(files_below(folder, VIDEO_SUFFIXES + AUDIO_SUFFIXES)), folder):
        name = _CLIP_NAME.fullmatch(os.path.splitext(os.path.basename(path))[0])
        own = by_video.get(name["id"], []) if name else []
        if name and name["start"]:  # it is cut already
            starts = float(name["start"]), float(name["start"]) / 1000
            own = [segment | {"start": None, "end": None} for segment in own if segment["start"] in starts]
        rows += [{"video": path} | segment for segment in own]
        if not own:
            unlisted.append(path)
    warn_left_out(folder, unlisted, "in none of its tables")
    table = table_of(rows)
    return table.drop_columns(["start", "end"]) if rows and are_cut(folder, rows) else table
