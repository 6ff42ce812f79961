"""SOURCE, as the command line takes it."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc

from ...batch import Cells
from ...errors import DataError, MediaError
from ...media.segment import OpenSegment
from ...remote import store
from .. import datasets, demo
from ..shards import shard_index
from . import archives, contents, tables, version_1
from .contents import of_files
from .fingerprint import fingerprint, row_keys
from .folders import media_among, named_by_folders
from .listing import (
    ANIMATION_SUFFIXES,
    AUDIO_SUFFIXES,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    as_text,
    files_below,
    path_below,
)
from .manifest import Manifest
from .remote_source import open_remote

PROBED_ROWS = 4

logger = logging.getLogger("tvlt_fast")


def open_source(source: str | os.PathLike, stored: str | None = None) -> Manifest:
    """Open a folder of media, a manifest, prepared shards, a published dataset's folder, a URL, or "demo".

    `stored` is a run's checksum of its data. If an earlier release's rules give those rows, they are used.
    """
    if store.is_url(source):
        return open_remote(str(source))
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
        return of_files(str(path), path.parent, {"video": [as_text(path.name)]})
    if archives.is_archive(path):
        return archives.read_archives(path, path.parent, [as_text(path.name)])
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{path} is not a folder, a video, a sound, a tar or a manifest ({', '.join(tables.SUFFIXES)})")
    return datasets.read_kinetics_table(path) or Manifest.read(path, {"video": ("file_name",)})


def _open_folder(folder: Path) -> Manifest:
    if published := datasets.read(folder):
        return published
    found = sorted(files_below(folder, contents.SUFFIXES))
    if packed := contents.archives_among(folder, found, lambda name: Path(path_below(folder, name))):
        return archives.read_archives(folder, folder, packed)
    return contents.read_media(folder, found)


def _as_read_earlier(path: Path, stored: str) -> Manifest | None:
    """Read the source as 0.1.0 or 0.2.0 did, if that gives the `stored` checksum."""
    if path.is_dir():  # 0.2.0 read no sound files, and no tables but those of some datasets
        with contextlib.suppress(DataError):
            pictures = sorted(files_below(path, VIDEO_SUFFIXES + ANIMATION_SUFFIXES + IMAGE_SUFFIXES))
            listed = of_files(str(path), path, named_by_folders(None, media_among(pictures)))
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
            manifests.append(of_files("the files given", Path(), {"video": list(map(as_text, group))}))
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
    if name == "demo" or store.is_url(name):
        return True
    return Path(name).is_dir() or Path(name).suffix.lower() in (*tables.SUFFIXES, archives.TAR_SUFFIX)
