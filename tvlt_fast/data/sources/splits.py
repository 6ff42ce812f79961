"""Dividing rows into training and held-out ones that never share a video, however its path is spelled."""

import collections
import contextlib
import logging
import os
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .groups import group_names, row_groups
from .listing import as_text
from .manifest import Manifest
from .tables import tidy_name

MAX_HELD_OUT_VIDEOS = 1000
NO_FOLD = -1

logger = logging.getLogger("tvlt_fast")


def real_names(manifest: Manifest) -> pa.DictionaryArray:
    """Give each row's video one name: its path from the manifest's folder, with every link followed."""
    written = manifest.sources.cast(pa.large_string()).combine_chunks().dictionary_encode()
    if manifest.is_prepared:
        return written
    root = os.path.realpath(manifest.root)
    links: list[bytes] = []

    def real_folder(folder: str) -> str:
        """Resolve a folder and note the links in it. One listing is far cheaper than a look-up for every file."""
        real = os.path.join(root, folder)
        with contextlib.suppress(OSError, ValueError):
            real = os.path.realpath(real)
            with os.scandir(real) as entries:
                links.extend(os.fsencode(folder + entry.name) for entry in entries if entry.is_symlink())
        return as_text(os.path.relpath(real, root))

    paths = written.dictionary
    real = with_folders(paths, real_folder)
    is_link = pc.is_in(paths.cast(pa.large_binary()), pa.array(links, pa.large_binary()))
    targets = [name_below(root, os.path.join(root, path)) for path in paths.filter(is_link).to_pylist()]
    real = pc.replace_with_mask(real, is_link, pa.array(targets, pa.large_binary()))
    return real.cast(pa.large_string()).dictionary_encode().take(written.indices)


def with_folders(paths: pa.Array, renamed: Callable[[str], str]) -> pa.Array:
    """Normalise paths to bytes, with each folder `renamed`. Python sees only the folders, as files are many."""
    parts = pc.extract_regex(paths, r"(?s)^(?P<folder>.*/)?(?P<name>[^/]*)$")
    folders = parts.field("folder").dictionary_encode()
    new_folders = [renamed(folder) for folder in folders.dictionary.to_pylist()]
    prefixes = [b"" if folder == "." else os.fsencode(os.path.join(folder, "")) for folder in new_folders]
    prefix = pa.array(prefixes, pa.large_binary()).take(folders.indices)
    names = parts.field("name").cast(pa.large_binary())
    joined = pc.binary_join_element_wise(prefix, names, pa.scalar(b"", pa.large_binary()))
    is_folder = pc.is_in(names, pa.array(["", ".", ".."], pa.large_binary()))
    normalised = [os.path.normpath(path) for path in joined.filter(is_folder).to_pylist()]
    return pc.replace_with_mask(joined, is_folder, pa.array(normalised, pa.large_binary()))


def name_below(root: str | os.PathLike, path: str) -> str:
    return as_text(os.path.relpath(os.path.realpath(path), os.path.realpath(root)))


def assign_splits(
    manifest: Manifest,
    videos: pa.DictionaryArray,
    share: float,
    seed: int,
    classes: Iterable[list[str]] | None = None,
    *,
    fold: int = NO_FOLD,
    group_by: str = "",
) -> pa.Array:
    """Give each row its split: by `fold`, by the `split` column, or else by holding out `share` of the videos.

    Given each row's `classes`, that share of every class is held out. A group's rows stay together (see groups.py).
    """
    groups = group_names(manifest, group_by)
    if fold == NO_FOLD and not manifest.has("split"):
        is_held_out = draw_hold_out(videos, share, seed)
        if is_held_out.any() and (classes is not None or groups is not None):
            share = min(share, MAX_HELD_OUT_VIDEOS / len(videos.dictionary))
            units = row_groups(manifest, videos, group_by)
            is_held_out = _stratified_hold_out(units, classes or [[]] * len(manifest), share, seed)
            if groups is not None and not is_held_out.any():
                logger.warning("%s: no group can be held out, as each has a class that no other has", manifest.name)
        return pc.if_else(pa.array(is_held_out), "val", "train")
    splits = manifest.table["split"].combine_chunks() if fold == NO_FOLD else _splits_of_fold(manifest, fold)
    if not pc.any(pc.equal(splits, "train")).as_py():
        raise DataError(f"{manifest.name} has no row whose split is train")
    where = "split" if fold == NO_FOLD else "fold"
    column = "source_video" if manifest.has("source_video") else "video"
    problem = f"is in both train and val; put all of a video's rows in one {where}"
    manifest.refuse_rows(_leaks(videos.indices, splits), column, problem)
    if groups is not None:
        leaks = _leaks(groups, splits)
        if group_by:
            problem = f"is in both train and val; put all of a group's rows in one {where}, or remove that column"
            manifest.refuse_rows(leaks, tidy_name(group_by), problem)
        elif pc.any(leaks).as_py():
            logger.warning("%s: group %s is in both train and val", manifest.name, groups.filter(leaks)[0])
    return splits


def _leaks(names: pa.Array | pa.ChunkedArray, splits: pa.Array) -> pa.Array:
    """Flag the training rows whose name a validation row has too."""
    held_out = names.filter(pc.equal(splits, "val"))
    return pc.and_(pc.equal(splits, "train"), pc.is_in(names, held_out, skip_nulls=True))


def _splits_of_fold(manifest: Manifest, fold: int) -> pa.Array:
    if not manifest.has("fold"):
        raise DataError(f"{manifest.name} has no column named fold, which --fold needs")
    if manifest.has("split"):
        raise DataError(f"{manifest.name} has splits already; to use --fold, remove its split column")
    numbers = pc.extract_regex(manifest.text("fold"), r"(?i)^(?:fold[ _-]?)?(?P<number>\d{1,9})(?:\.0*)?$")
    manifest.refuse_rows(pc.is_null(numbers), "fold", "must be a whole number")
    folds = pc.struct_field(numbers, "number").cast(pa.int64()).to_numpy()
    if not (folds == fold).any() or (folds == fold).all():
        known = ", ".join(map(str, np.unique(folds)[:20]))
        raise DataError(f"--fold {fold} must be one of two or more folds; {manifest.name} has {known}")
    return pc.if_else(pa.array(folds == fold), "val", "train")


def draw_hold_out(videos: pa.DictionaryArray, share: float, seed: int) -> np.ndarray:
    """Flag the rows of a random `share` of the videos, rounded down."""
    count = min(int(share * len(videos.dictionary)), MAX_HELD_OUT_VIDEOS)
    if count < 2:  # one video has no negative to be scored against
        return np.zeros(len(videos), bool)
    chosen = np.random.default_rng(seed).choice(len(videos.dictionary), count, replace=False)
    return np.isin(videos.indices.to_numpy(), chosen)


def _stratified_hold_out(
    videos: pa.DictionaryArray, classes: Iterable[list[str]], share: float, seed: int
) -> np.ndarray:
    """Every class gives at least one video, unless that would leave it or another with none to train on."""
    row_videos = videos.indices.to_numpy()
    classes_in: dict[int, set[str]] = collections.defaultdict(set)
    for video, names in zip(row_videos.tolist(), classes, strict=True):
        classes_in[video].update(names or [""])
    members: dict[str, list[int]] = collections.defaultdict(list)
    for video in np.random.default_rng(seed).permutation(list(classes_in)).tolist():
        for name in classes_in[video]:
            members[name].append(video)
    held_out: set[int] = set()
    taken: collections.Counter[str] = collections.Counter()
    # The rarest first, since their videos also count towards the commoner classes that they show.
    for name in sorted(members, key=lambda name: (len(members[name]), name)):
        wanted = max(round(share * len(members[name])), 1)
        for video in members[name]:
            if taken[name] >= wanted:
                break
            if video not in held_out and all(taken[other] + 1 < len(members[other]) for other in classes_in[video]):
                held_out.add(video)
                taken.update(classes_in[video])
    return np.isin(row_videos, list(held_out))


def rows_of_split(manifest: Manifest, split: str | None) -> tuple[str, Manifest]:
    """Select a split's rows by the `split` column, by default test or else val, and return its name too."""
    for name in [split] if split else ["test", "val"]:
        if manifest.has("split"):
            rows = manifest.select(pc.equal(manifest.table["split"], name))
            if len(rows):
                return name, rows
    raise DataError(f"{manifest.name} has no row whose split is {split or 'test or val'}; --split all scores every row")
