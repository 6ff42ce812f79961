"""SOURCE, as the command line takes it."""

import contextlib
import itertools
import logging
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
from . import archives, tables, version_1
from .fingerprint import fingerprint, row_keys
from .folder_tables import read_folder_tables
from .folders import media_among, named_by_folders, warn_left_out
from .listing import (
    ANIMATION_SUFFIXES,
    AUDIO_SUFFIXES,
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    VIDEO_SUFFIXES,
    as_text,
    files_below,
    path_below,
)
from .manifest import Manifest

PROBED_ROWS = 4
MAX_STRAY_IMAGES = 16

logger = logging.getLogger("tvlt_fast")


def open_source(source: str | os.PathLike, stored: str | None = None) -> Manifest:
    """Open a folder of media, a manifest, prepared shards, a published dataset's folder, or "demo".

    `stored` is a run's checksum of its data. If an earlier release's rules give those rows, they are used.
    """
    path = demo.ensure_demo() if source == "demo" else Path(source).expanduser()
    if not path.exists():
        raise DataError(f"{source} does not exist")
    try:
        manifest = _open(path)
    except DataError:
        if stored and (earlier := _as_read_earlier(path, stored)):
            return earlier
        raise
    if not stored or manifest.is_prepared or fingerprint(row_keys(manifest)) == stored:
        return manifest
    return _as_read_earlier(path, stored) or manifest


def _open(path: Path) -> Manifest:
    if path.is_dir():
        return shard_index.open_shards(path) if shard_index.is_prepared(path) else _open_folder(path)
    if path.suffix.lower() in VIDEO_SUFFIXES + ANIMATION_SUFFIXES + AUDIO_SUFFIXES:
        return _of_files(str(path), path.parent, {"video": [as_text(path.name)]})
    if archives.is_archive(path):
        return archives.read_archives(path, path.parent, [as_text(path.name)])
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{path} is not a folder, a video, a sound, a tar or a manifest ({', '.join(tables.SUFFIXES)})")
    return datasets.read_kinetics_table(path) or Manifest.read(path, {"video": ("file_name",)})


def _open_folder(folder: Path) -> Manifest:
    if published := datasets.read(folder):
        return published
    found = sorted(files_below(folder, (*MEDIA_SUFFIXES, *tables.SUFFIXES, archives.TAR_SUFFIX)))
    media = [path for path in found if path.lower().endswith(MEDIA_SUFFIXES)]
    # A download's few images, such as those of its README, do not hide its archives.
    may_be_packed = len(media) <= MAX_STRAY_IMAGES and all(path.lower().endswith(IMAGE_SUFFIXES) for path in media)
    if may_be_packed and (packed := [path for path in found if archives.is_archive(Path(path_below(folder, path)))]):
        warn_left_out(folder, media, "an image beside archives")
        return archives.read_archives(folder, folder, packed)
    if not media:
        raise DataError(f"{folder} holds no videos, sounds or images ({', '.join(MEDIA_SUFFIXES)})")
    found_tables = [path for path in found if path.lower().endswith(tables.SUFFIXES)]
    if by_tables := read_folder_tables(folder, media, found_tables):
        return by_tables
    columns = named_by_folders(folder, media_among(media, folder))
    unread = [path for path in found_tables if "/" not in path and not path.lower().endswith(".txt")]
    if unread and "label" in columns:
        logger.warning("%s: its folders name the classes; to use %s instead, give that as the data", folder, unread[0])
    return _of_files(str(folder), folder, columns)


def _as_read_earlier(path: Path, stored: str) -> Manifest | None:
    """Read the source as 0.1.0 or 0.2.0 did, if that gives the `stored` checksum."""
    if path.is_dir():  # 0.2.0 read no sound files, and no tables but those of some datasets
        with contextlib.suppress(DataError):
            pictures = sorted(files_below(path, VIDEO_SUFFIXES + ANIMATION_SUFFIXES + IMAGE_SUFFIXES))
            listed = _of_files(str(path), path, named_by_folders(None, media_among(pictures)))
            if pictures and fingerprint(row_keys(listed)) == stored:
                logger.info("%s: reading its folders' names, as the run did when it began", path)
                return listed
    return version_1.read_if_stored(path, stored)


def open_inputs(files: str | os.PathLike | Sequence[str | os.PathLike], cells: Cells | None = None) -> list[Manifest]:
    """Open media files of any kind, and sources, in the order given. Every row gets `cells`."""
    names = [os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    manifests: list[Manifest] = []
    for is_source, group in itertools.groupby(names, _names_many):
        if is_source:
            manifests += map(open_source, group)
        else:
            manifests.append(_of_files("the files given", Path(), {"video": list(map(as_text, group))}))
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
    return name == "demo" or Path(name).is_dir() or Path(name).suffix.lower() in (*tables.SUFFIXES, archives.TAR_SUFFIX)


def _of_files(name: str, root: Path, columns: dict[str, list]) -> Manifest:
    numbers = np.arange(1, len(columns["video"]) + 1)
    return Manifest(name, root.absolute(), pa.table(columns | {tables.ROW: numbers}))
