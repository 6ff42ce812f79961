"""Kinetics as it is downloaded: clips named after their YouTube videos, and a table of labels for each split."""

import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..sources.folders import split_named, warn_left_out
from ..sources.listing import VIDEO_SUFFIXES, files_below
from ..sources.manifest import SPLITS
from ..sources.tables import read_table
from .common import are_cut, table_of


def is_table(path: Path) -> bool:
    """Tell whether this is one of Kinetics' own tables, to which no column of files has been added."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return False
    with path.open("rb") as file:
        names = set(re.findall(rb"\w+", file.readline(2**12).lower()))
    return {b"youtube_id", b"time_start", b"time_end"} <= names and b"video" not in names


def tables_in(folder: Path) -> list[Path]:
    return sorted(filter(is_table, [*folder.glob("[!.]*.csv"), *folder.glob("annotations/[!.]*.csv")]))


def read(folder: Path, tables: list[Path] | None = None) -> pa.Table:
    """List the videos that are there, as no download is complete. With `tables`, only those that these name."""
    listed: dict[str, list[dict[str, Any]]] = {}
    for table_path in tables or tables_in(folder):
        for cells in read_table(table_path, ("youtube_id",)).to_pylist():
            split = SPLITS.get((cells.get("split") or re.split("[-_]", table_path.stem)[-1]).lower(), "test")
            start = float(cells["time_start"])
            end = float(cells["time_end"])
            row = {"split": split, "label": cells.get("label")}
            listed[f"{cells['youtube_id']}_{start:06.0f}_{end:06.0f}"] = [row]
            listed.setdefault(cells["youtube_id"], []).append(row | {"start": start, "end": end})
    rows = []
    unlisted = []
    for path in _videos(folder):
        folders = path.split("/")[:-1]
        own = listed.get(_stem(path))
        if len(folders) > 1 and split_named(folders[0]) and (own or not tables):  # sorted into classes already
            own = [row | {"split": split_named(folders[0]), "label": folders[1]} for row in own or [{}]]
        rows += [{"video": path} | row for row in own or []]
        unlisted += [] if own or tables else [path]
    warn_left_out(folder, unlisted, "in none of its tables")
    table = table_of(rows)
    return table.drop_columns(["start", "end"]) if "start" in table.column_names and are_cut(folder, rows) else table


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _videos(folder: Path) -> list[str]:
    """The published archive has a folder of replacements for clips that are damaged."""
    paths = sorted(files_below(folder, VIDEO_SUFFIXES))
    replaced = {_stem(path) for path in paths if path.startswith("replacement")}
    return [path for path in paths if path.startswith("replacement") or _stem(path) not in replaced]
