"""Recognising the data of a run or of shards in format version 1, which stored only one checksum of it.

The checksum was of the table as that version read it, so this file keeps that reading. It must never change.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ..shards import shard_index
from .listing import files_below
from .manifest import Manifest
from .tables import ROW, read_table

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
TIDIED_COLUMNS = ("audio", "start", "end", "split", "captions")


def recognise(manifest: Manifest, checksum: str) -> Manifest | None:
    """The rows as version 1 read them, if this is the data that had that checksum."""
    with contextlib.suppress(DataError, pa.ArrowException, UnicodeError):
        for table in _readings(manifest):
            if _checksum(table) == checksum:
                return Manifest(manifest.name, manifest.root, table)
    return None


def _readings(manifest: Manifest) -> Iterator[pa.Table]:
    yield manifest.table
    source = Path(manifest.name)
    if manifest.is_prepared:
        yield shard_index.read_index(manifest.root / shard_index.VERSION_1_INDEX_FILE).table
    elif source.is_dir():
        yield _list_folder(source)
    else:
        yield _read_file(source, manifest)


def _list_folder(folder: Path) -> pa.Table:
    videos = sorted(files_below(folder, VIDEO_SUFFIXES)) or sorted(files_below(folder, IMAGE_SUFFIXES))
    table = pa.table({"video": videos, ROW: np.arange(1, len(videos) + 1)})
    splits = [SPLITS.get(video.partition("/")[0].lower()) for video in videos]
    has_splits = all(splits) and "train" in splits
    if has_splits:
        table = table.append_column("split", pa.array(splits))
    folders = [video.split(os.sep)[int(has_splits) : -1] for video in videos]
    labels = [names[0] if names else None for names in folders]
    return table.append_column("label", pa.array(labels)) if any(labels) else table


def _read_file(path: Path, today: Manifest) -> pa.Table:
    """The file's own cells, but for the paths, times and splits, which are tidied as they were."""
    table = read_table(path, ("video", "image"))
    columns = {name: table[name] for name in table.column_names if name != "image"}
    for name in ("video", *TIDIED_COLUMNS):
        if today.has(name) and (name == "video" or name in columns):
            columns[name] = today.table[name]
    return pa.table(columns)


def _checksum(table: pa.Table) -> str:
    checksum = 0
    for name in sorted(set(table.column_names) - {ROW}):
        if not pa.types.is_nested(table[name].type):
            for chunk in table[name].chunks:
                cells = pc.binary_join_element_wise(chunk.cast(pa.string()), "", "\n", null_handling="replace")
                checksum = zlib.crc32(cells.buffers()[2] or b"", checksum)
    return f"{len(table)} rows, checksum {checksum:08x}"
