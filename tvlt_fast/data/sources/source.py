"""SOURCE, as the command line takes it."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...batch import Cells
from ...errors import DataError
from .. import datasets, demo
from ..shards import shard_index
from . import tables
from .folders import list_folder
from .listing import ANIMATION_SUFFIXES, AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_below
from .manifest import Manifest


def open_source(source: str | os.PathLike) -> Manifest:
    """A folder of videos, a manifest, prepared shards, a published dataset's folder, or "demo"."""
    if source == "demo":
        return Manifest.read(demo.ensure_demo())
    path = Path(source).expanduser()
    if path.is_dir():
        return (
            shard_index.open_shards(path)
            if shard_index.is_prepared(path)
            else datasets.read(path) or _list_folder(path)
        )
    if not path.exists():
        raise DataError(f"{source} does not exist")
    if path.suffix.lower() in VIDEO_SUFFIXES + ANIMATION_SUFFIXES:
        return _of_files(str(path), path.parent, [path.name])
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{source} is not a folder, a video or a manifest ({', '.join(tables.SUFFIXES)})")
    return datasets.read_kinetics_table(path) or Manifest.read(path)


def open_inputs(
    files: str | os.PathLike | Sequence[str | os.PathLike], cells: Cells | None = None, audio_folders: bool = False
) -> list[Manifest]:
    """Media files of any kind, and sources, in the order given. Every row gets `cells`.

    With `audio_folders`, a folder that has no videos or images gives its audio files, if it has any.
    """
    names = [os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    manifests: list[Manifest] = []
    for is_source, group in itertools.groupby(names, _names_many):
        if is_source:
            manifests += map(_sound_or_source if audio_folders else open_source, group)
        else:
            manifests.append(_of_files("the files given", Path(), list(group)))
    return [manifest.with_cells(cells or {}) for manifest in manifests]


def _sound_or_source(source: str) -> Manifest:
    folder = Path(source).expanduser()
    if source == "demo" or not folder.is_dir() or shard_index.is_prepared(folder):
        return open_source(source)
    has_pictures = any(files_below(folder, VIDEO_SUFFIXES + ANIMATION_SUFFIXES + IMAGE_SUFFIXES))
    sounds = [] if has_pictures else sorted(files_below(folder, AUDIO_SUFFIXES))
    return _of_files(str(folder), folder, sounds) if sounds else open_source(source)


def _names_many(name: str) -> bool:
    return name == "demo" or Path(name).is_dir() or Path(name).suffix.lower() in tables.SUFFIXES


def _of_files(name: str, root: Path, paths: list[str], **columns: list) -> Manifest:
    try:
        table = pa.table({"video": paths, **columns, tables.ROW: np.arange(1, len(paths) + 1)})
    except UnicodeError as error:
        raise DataError(f"{name}: a file's name is not UTF-8; rename it: {error}") from error
    return Manifest(name, root.absolute(), table)


def _list_folder(folder: Path) -> Manifest:
    columns = list_folder(folder)
    return _of_files(str(folder), folder, columns.pop("video"), **columns)
