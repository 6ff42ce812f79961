"""A folder whose own tables give its labels or its splits: metadata.csv, or train.csv, val.csv and test.csv."""

import collections
import contextlib
import functools
import logging
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .folders import FOLDER_SPLITS, media_among, named_by_folders, split_named, warn_left_out
from .manifest import Manifest
from .tables import ROW, MissingColumn

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as Hugging Face's videofolder has them
# What other tools call the two columns, in the order of preference.
FILE_ALIASES = (
    *("file_name", "filename", "fname", "file", "path", "file_path", "filepath"),
    *("video_path", "audio_path", "video_name", "video_id"),
)
LABEL_ALIASES = ("labels", "class", "class_name", "category", "tag", "target")
_FILLER = "list|labels|annotations|manifest|set|split|videos|clips|data"
_SPLIT_TABLE = re.compile(rf"({'|'.join(FOLDER_SPLITS)})(?:[ _-]?(?:{_FILLER}|\d++))*")

logger = logging.getLogger("tvlt_fast")


class FileFinder:
    """Finds a table's files in its folder. Tables often leave out the folders above a file, or its suffix."""

    def __init__(self, folder: Path, files: list[str]) -> None:
        self._folder = folder
        self._listed = files

    @functools.cached_property
    def _files(self) -> set[str]:
        return set(self._listed)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = collections.defaultdict(list)
        for path in self._listed:
            name = os.path.basename(path)
            by_name[name].append(path)
            by_name[os.path.splitext(name)[0]].append(path)
        return by_name

    def locate(self, rows: Manifest, beside: str = "") -> pa.Table:
        """Give the rows paths from the top of the folder. `beside` is the subfolder that their table lies in."""
        paths = [self._find(rows, os.path.normpath(name), beside) for name in rows.table["video"].to_pylist()]
        if not any(path in self._files or os.path.exists(self._folder / path) for path in paths):
            raise DataError(f"{rows.name} lists files that are not in its folder, such as {paths[0]}")
        table = _with_column(rows.table, "video", paths)
        for column in ("audio", "captions", "boxes_file"):
            if beside and rows.has(column):
                cells = [rows.cell(row, column) for row in range(len(rows))]
                if all(isinstance(cell, str | None) for cell in cells):  # captions may be listed in their cell
                    table = _with_column(table, column, [cell and os.path.join(beside, cell) for cell in cells])
        return table

    def _find(self, rows: Manifest, name: str, beside: str) -> str:
        """A file that is missing keeps its name, and is reported when it is read."""
        as_written = os.path.join(beside, name)
        if as_written in self._files or os.path.isabs(name):
            return as_written
        alike = self._by_name.get(os.path.basename(name), [])
        found = [path for path in alike if f"/{os.path.dirname(path)}".endswith(_with_slash(os.path.dirname(name)))]
        found = media_among(found) if len(found) > 1 else found  # a video comes before its thumbnail
        if len(found) > 1:
            raise DataError(f"{rows.name}: {name} could be {found[0]} or {found[1]}; give its whole path")
        return found[0] if found else as_written


def read_folder_tables(folder: Path, media: list[str], found_tables: list[str]) -> Manifest | None:
    """Read the folder by its tables, which like its `media` are paths within it. None if it has no such table."""
    finder = FileFinder(folder, media)

    def read(path: str, aliases: tuple[str, ...]) -> pa.Table:
        try:
            rows = Manifest.read(folder / path, {"video": aliases, "label": LABEL_ALIASES})
            return finder.locate(rows, os.path.dirname(path))
        except DataError as error:
            raise type(error)(f"{error}. To read {folder} without that table, move or rename it") from error

    metadata = {}
    for path in found_tables:
        if os.path.basename(path).lower() in METADATA_FILES:
            with contextlib.suppress(MissingColumn):  # it is about something else than the files
                metadata[path] = read(path, FILE_ALIASES)
    lists = _split_tables(folder, media, found_tables)
    if not metadata and not lists:
        return None
    logger.info("%s: reading its rows from %s", folder, ", ".join([*metadata, *lists.values()][:6]))
    parts = []
    for split, path in lists.items():
        table = read(path, (*FILE_ALIASES, "name", "id"))
        parts.append(_with_column(table, "split", [split] * len(table)))
    if metadata:
        described = _joined(folder, list(metadata.values()))
        parts = [_with_splits_of(folder, described, _joined(folder, parts), "train" in lists) if lists else described]
    listed = {path for part in parts for path in part["video"].to_pylist()}
    others = [path for path in media_among(media) if path not in listed]
    if metadata or "train" in lists:
        warn_left_out(folder, others, "in none of its tables")
    elif others:
        parts.append(pa.table({"video": others, "split": ["train"] * len(others), ROW: range(1, len(others) + 1)}))
    return Manifest(str(folder), folder.absolute(), _with_folder_names(folder, _joined(folder, parts)))


def _split_tables(folder: Path, media: list[str], found_tables: list[str]) -> dict[str, str]:
    """Map each split to the table at the top that is named after it. A test.txt beside test.mp4 is a transcript."""
    stems = {os.path.splitext(path)[0] for path in media if "/" not in path}
    lists: dict[str, str] = {}
    for path in found_tables:
        stem = os.path.splitext(path)[0]
        if (named := _SPLIT_TABLE.fullmatch(stem.lower())) and stem not in stems:
            split = FOLDER_SPLITS[named[1]]
            if split in lists:
                raise DataError(f"{folder} has two tables of the {split} split, {lists[split]} and {path}; keep one")
            lists[split] = path
    return lists


def _with_splits_of(folder: Path, rows: pa.Table, lists: pa.Table, lists_training: bool) -> pa.Table:
    splits = lists["split"].take(pc.index_in(rows["video"], lists["video"]))
    if not lists_training:
        splits = splits.fill_null("train")
    warn_left_out(folder, rows["video"].filter(splits.is_null()).to_pylist(), "in no split's table")
    return _with_column(rows, "split", splits).filter(splits.is_valid())


def _with_folder_names(folder: Path, table: pa.Table) -> pa.Table:
    """Take what the tables leave out from the names of the folders: the splits, and the classes."""
    paths = table["video"].to_pylist()
    if "split" not in table.column_names:
        named = named_by_folders(folder, list(dict.fromkeys(paths)))
        if "split" in named:
            splits = pa.array(named["split"]).take(pc.index_in(table["video"], pa.array(named["video"])))
            table = _with_column(table, "split", splits).filter(splits.is_valid())
            paths = table["video"].to_pylist()
    classes = [os.path.basename(os.path.dirname(path)) for path in paths]
    if "label" not in table.column_names:
        are_classes = len(set(classes)) > 1 and all(classes) and not all(map(split_named, set(classes)))
        return _with_column(table, "label", classes) if are_classes else table
    if not table["label"].null_count or pa.types.is_nested(table["label"].type):
        return table
    # A list of test files often has no labels. Folders fill them in only if the other rows show them to be classes.
    labels = table["label"].to_pylist()
    pairs = {(name, label) for name, label in zip(classes, labels, strict=True) if label is not None}
    if not 1 < len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        return table
    label_of = dict(pairs)
    filled = [label_of.get(name) if label is None else label for name, label in zip(classes, labels, strict=True)]
    return _with_column(table, "label", filled)


def _joined(folder: Path, parts: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{folder}: its tables give one column different types: {error}") from error


def _with_column(table: pa.Table, name: str, cells: list | pa.Array | pa.ChunkedArray) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | {name: cells})


def _with_slash(folder: str) -> str:
    return folder and f"/{folder}"
