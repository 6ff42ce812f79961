"""SOURCE, as the command line takes it."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...batch import Cells
from ...errors import DataError, MediaError
from ...media.segment import OpenSegment
from .. import datasets, demo
from ..shards import shard_index
from . import tables
from .folders import list_folder
from .listing import ANIMATION_SUFFIXES, AUDIO_SUFFIXES, VIDEO_SUFFIXES
from .manifest import Manifest

PROBED_ROWS = 4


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
    if path.suffix.lower() in VIDEO_SUFFIXES + ANIMATION_SUFFIXES + AUDIO_SUFFIXES:
        return _of_files(str(path), path.parent, [path.name])
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{source} is not a folder, a video, a sound or a manifest ({', '.join(tables.SUFFIXES)})")
    return datasets.read_kinetics_table(path) or Manifest.read(path)


def open_inputs(files: str | os.PathLike | Sequence[str | os.PathLike], cells: Cells | None = None) -> list[Manifest]:
    """Open media files of any kind, and sources, in the order given. Every row gets `cells`."""
    names = [os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    manifests: list[Manifest] = []
    for is_source, group in itertools.groupby(names, _names_many):
        if is_source:
            manifests += map(open_source, group)
        else:
            manifests.append(_of_files("the files given", Path(), list(group)))
    return [manifest.with_cells(cells or {}) for manifest in manifests]


def is_sound_only(manifest: Manifest) -> bool:
    """Tell whether every row is a sound file, by its suffix. A few are opened too, as an .ogg may hold a video."""
    suffixes = "|".join(map(re.escape, AUDIO_SUFFIXES))
    if not pc.all(pc.match_substring_regex(manifest.sources, f"(?:{suffixes})$", ignore_case=True)).as_py():
        return False
    probed = manifest.sample(PROBED_ROWS)
    for row in range(len(probed)):
        with contextlib.suppress(MediaError), OpenSegment(probed.segment(row)) as segment:
            if segment.has_picture:
                return False
    return True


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
