"""Dividing rows into training and held-out ones that never share a video, however its path is spelled."""

import functools
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from .manifest import Manifest

MAX_HELD_OUT_VIDEOS = 1000


def real_names(manifest: Manifest) -> pa.DictionaryArray:
    """Each row's video by one name: its path from the manifest's folder, with every link followed."""
    written = manifest.sources.cast(pa.large_string()).combine_chunks().dictionary_encode()
    if manifest.is_prepared:
        return written
    root = os.path.realpath(manifest.root)

    @functools.lru_cache(maxsize=2**14)
    def look_into(folder: str) -> tuple[str, set[str]]:
        """Its real name, and the links in it. One listing is far cheaper than a look-up for every file."""
        try:
            real = os.path.realpath(os.path.join(root, folder))
            with os.scandir(real) as entries:
                return os.path.relpath(real, root), {entry.name for entry in entries if entry.is_symlink()}
        except (OSError, ValueError):
            return os.path.relpath(os.path.join(root, folder), root), set()

    def real_name(path: str) -> str:
        folder, name = os.path.split(path)
        real_folder, links = look_into(folder)
        if name in links:
            return name_below(root, os.path.join(root, path))
        return _as_utf8(os.path.normpath(os.path.join(real_folder, name)))

    real = pa.array(map(real_name, written.dictionary.to_pylist()), pa.large_string())
    return real.dictionary_encode().take(written.indices)


def name_below(root: str | os.PathLike, path: str) -> str:
    return _as_utf8(os.path.relpath(os.path.realpath(path), os.path.realpath(root)))


def _as_utf8(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def assign_splits(manifest: Manifest, videos: pa.DictionaryArray, share: float, seed: int) -> pa.Array:
    """Each row's split. Without a `split` column, `share` of the `videos` is held out, rounded down."""
    if not manifest.has("split"):
        return pc.if_else(pa.array(draw_hold_out(videos, share, seed)), "val", "train")
    splits = manifest.table["split"].combine_chunks()
    is_training = pc.equal(splits, "train")
    if not pc.any(is_training).as_py():
        raise DataError(f"{manifest.name} has no row whose split is train")
    held_out = videos.indices.filter(pc.equal(splits, "val"))
    leaks = pc.and_(is_training, pc.is_in(videos.indices, held_out))
    column = "source_video" if manifest.has("source_video") else "video"
    manifest.refuse_rows(leaks, column, "is in both train and val; put all of a video's rows in one split")
    return splits


def draw_hold_out(videos: pa.DictionaryArray, share: float, seed: int) -> np.ndarray:
    """A flag for each row."""
    count = min(int(share * len(videos.dictionary)), MAX_HELD_OUT_VIDEOS)
    if count < 2:  # one video has no negative to be scored against
        return np.zeros(len(videos), bool)
    chosen = np.random.default_rng(seed).choice(len(videos.dictionary), count, replace=False)
    return np.isin(videos.indices.to_numpy(), chosen)


def rows_of_split(manifest: Manifest, split: str | None) -> tuple[str, Manifest]:
    """The split that the `split` column names so, and its rows; by default test, else val."""
    for name in [split] if split else ["test", "val"]:
        if manifest.has("split") and len(rows := manifest.select(pc.equal(manifest.table["split"], name))):
            return name, rows
    raise DataError(f"{manifest.name} has no row whose split is {split or 'test or val'}; --split all scores every row")
