"""SOURCE, as the command line takes it, and its division into training and held-out rows."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from . import demo, shards, tables
from .manifest import Manifest

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
MAX_HELD_OUT_VIDEOS = 1000


def open_source(source: str | os.PathLike) -> Manifest:
    """A folder of videos, a manifest, prepared shards, or "demo"."""
    if source == "demo":
        return Manifest.read(demo.ensure_demo())
    path = Path(source).expanduser()
    if path.is_dir():
        return shards.open_shards(path) if shards.is_prepared(path) else _list_folder(path)
    if not path.exists():
        raise DataError(f"{source} does not exist")
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return Manifest.of(str(path), path.parent, pa.table({"video": [path.name]}))
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{source} is not a folder, a video or a manifest ({', '.join(tables.SUFFIXES)})")
    return Manifest.read(path)


def _list_folder(folder: Path) -> Manifest:
    videos = sorted(_videos_below(folder))
    if not videos:
        raise DataError(f"{folder} holds no videos ({', '.join(VIDEO_SUFFIXES)})")
    try:
        table = pa.table({"video": videos, tables.ROW: np.arange(1, len(videos) + 1)})
    except UnicodeError as error:
        raise DataError(f"{folder} holds a file whose name is not UTF-8; rename it: {error}") from error
    return Manifest(str(folder), folder.absolute(), table)


def _videos_below(folder: Path) -> Iterator[str]:
    """Relative paths. Links are followed, each folder once; hidden files, such as macOS's ._ twins, are not."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "lost+found")
        prefix = os.path.relpath(parent, folder)
        for name in names:
            if name.lower().endswith(VIDEO_SUFFIXES) and not name.startswith("."):
                yield name if prefix == "." else f"{prefix}/{name}"


def split_for_training(manifest: Manifest, share: float, seed: int) -> tuple[Manifest, Manifest]:
    """Training and validation rows, which never share a source video.

    Without a `split` column, `share` of the source videos is held out, rounded down: none of a handful.
    """
    if not manifest.has("split"):
        videos = pc.unique(manifest.sources) if share else []
        count = min(int(share * len(videos)), MAX_HELD_OUT_VIDEOS)
        if count < 2:  # one video has no negative to be scored against
            return manifest, manifest.select(np.zeros(len(manifest), bool))
        held_out = pc.is_in(
            manifest.sources, pc.take(videos, np.random.default_rng(seed).choice(len(videos), count, False))
        )
        return manifest.select(pc.invert(held_out)), manifest.select(held_out)
    is_training = pc.equal(manifest.table["split"], "train")
    training, validation = manifest.select(is_training), manifest.select(pc.equal(manifest.table["split"], "val"))
    if not len(training):
        raise DataError(f"{manifest.name} has no row whose split is train")
    leaks = pc.is_in(training.sources, pc.unique(validation.sources))
    column = "source_video" if manifest.has("source_video") else "video"
    training.refuse_rows(leaks, column, "is in both train and val; put all of a video's rows in one split")
    return training, validation


def rows_to_score(manifest: Manifest, split: str | None) -> Manifest:
    """The named split; by default test, else val, and without a `split` column every row."""
    if split == "all" or (split is None and not manifest.has("split")):
        return manifest
    for name in [split] if split else ["test", "val"]:
        if manifest.has("split") and len(rows := manifest.select(pc.equal(manifest.table["split"], name))):
            return rows
    raise DataError(f"{manifest.name} has no row whose split is {split or 'test or val'}; --split all scores every row")
