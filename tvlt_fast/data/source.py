"""SOURCE, as the command line takes it, and its division into training and held-out rows."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..batch import Cells
from ..errors import DataError
from . import datasets, demo, shards, tables
from .listing import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_below
from .manifest import SPLITS, Manifest

MAX_HELD_OUT_VIDEOS = 1000


def open_source(source: str | os.PathLike) -> Manifest:
    """A folder of videos, a manifest, prepared shards, a published dataset's folder, or "demo"."""
    if source == "demo":
        return Manifest.read(demo.ensure_demo())
    path = Path(source).expanduser()
    if path.is_dir():
        return shards.open_shards(path) if shards.is_prepared(path) else datasets.read(path) or _list_folder(path)
    if not path.exists():
        raise DataError(f"{source} does not exist")
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return _of_files(str(path), path.parent, [path.name])
    if path.suffix.lower() not in tables.SUFFIXES:
        raise DataError(f"{source} is not a folder, a video or a manifest ({', '.join(tables.SUFFIXES)})")
    return Manifest.read(path)


def open_inputs(files: str | os.PathLike | Sequence[str | os.PathLike], cells: Cells | None = None) -> list[Manifest]:
    """Media files of any kind, and sources, in the order given. Every row gets `cells`."""
    names = [os.fspath(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
    manifests: list[Manifest] = []
    for is_source, group in itertools.groupby(names, _names_many):
        if is_source:
            manifests += map(open_source, group)
        else:
            manifests.append(_of_files("the files given", Path(), list(group)))
    return [each.with_cells(cells or {}) for each in manifests]


def _names_many(name: str) -> bool:
    return name == "demo" or Path(name).is_dir() or Path(name).suffix.lower() in tables.SUFFIXES


def _of_files(name: str, root: Path, paths: list[str], **columns: list) -> Manifest:
    try:
        table = pa.table({"video": paths, **columns, tables.ROW: np.arange(1, len(paths) + 1)})
    except UnicodeError as error:
        raise DataError(f"{name}: a file's name is not UTF-8; rename it: {error}") from error
    return Manifest(name, root.absolute(), table)


def _list_folder(folder: Path) -> Manifest:
    """The first folder on a file's path is its label, after one named train, val or test, which is its split."""
    videos = sorted(files_below(folder, VIDEO_SUFFIXES)) or sorted(files_below(folder, IMAGE_SUFFIXES))
    if not videos:
        raise DataError(f"{folder} holds no videos ({', '.join(VIDEO_SUFFIXES)})")
    columns: dict[str, list] = {}
    splits = [SPLITS.get(each.partition("/")[0].lower()) for each in videos]
    if all(splits) and "train" in splits:
        columns["split"] = splits
    labels = [next(iter(each.split("/")[len(columns) : -1]), None) for each in videos]
    return _of_files(str(folder), folder, videos, **columns | ({"label": labels} if any(labels) else {}))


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
