"""Recognises the data of a run or of shards in format version 1 (release 0.1.0), which stored only one checksum of it.

The checksum was of the table as that version read it, so this file keeps that reading. It must never change.
"""

import contextlib
import os
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ..shards import shard_index
from .fingerprint import fingerprint, row_keys
from .listing import files_below
from .manifest import PICTURE_COLUMNS, Manifest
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
    """Give the rows as version 1 read them, if this is the data that had that checksum."""
    with contextlib.suppress(DataError, pa.ArrowException):
        if _checksum(manifest.table) == checksum:
            return manifest
        if manifest.is_prepared:
            table = shard_index.read_index(manifest.root / shard_index.VERSION_1_INDEX_FILE).table
            return Manifest(manifest.name, manifest.root, table) if _checksum(table) == checksum else None
    return None if manifest.is_prepared else read_if_stored(Path(manifest.name), checksum)


def read_if_stored(source: Path, checksum: str) -> Manifest | None:
    """Read a folder or a table as version 1 did, if that gives this checksum: its own, or ours once it is resumed."""
    with contextlib.suppress(DataError, pa.ArrowException):
        table = _list_folder(source) if source.is_dir() else _read_file(source)
        # These columns meant nothing then.
        names = [f"own_{name}" if name in PICTURE_COLUMNS else name for name in table.column_names]
        then = Manifest(
            str(source), (source if source.is_dir() else source.parent).absolute(), table.rename_columns(names)
        )
        if checksum.startswith(f"{len(table)} rows") and checksum in (_checksum(table), fingerprint(row_keys(then))):
            return then
    return None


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


def _read_file(path: Path) -> pa.Table:
    """Keep the file's own cells, but for the paths, times and splits, which are tidied as they were."""
    table = read_table(path, ("video", "image"))
    known = [name for name in table.column_names if name in ("video", "image", ROW, *TIDIED_COLUMNS)]
    tidied = Manifest.of(str(path), path.parent, table.select(known)).table
    columns = {name: table[name] for name in table.column_names if name != "image"}
    return pa.table(columns | {name: tidied[name] for name in tidied.column_names})


def _checksum(table: pa.Table) -> str:
    checksum = 0
    for name in sorted(set(table.column_names) - {ROW}):
        if not pa.types.is_nested(table[name].type):
            for chunk in table[name].chunks:
                cells = pc.binary_join_element_wise(chunk.cast(pa.string()), "", "\n", null_handling="replace")
                checksum = zlib.crc32(cells.buffers()[2] or b"", checksum)
    return f"{len(table)} rows, checksum {checksum:08x}"
