"""What `index` must drop and add for an index to match its source again."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...data.sources.manifest import Manifest
from ...errors import DataError
from ..result_files import digest, file_stamp
from ..windows import place_columns
from . import store

PART_WINDOWS = 65_536  # about the most in a part; merging holds twice as many in memory

logger = logging.getLogger("tvlt_fast")


class Changes(NamedTuple):
    to_add: list[tuple[int, str]]  # rows of the source, each with its key
    unchanged: int
    dropped: int  # deleted or changed
    away: int


def keys_of(manifest: Manifest) -> list[str]:
    """Name each row by where it is within the source, and by its files' sizes and times of change."""
    keys = []
    for row, place in enumerate(place_columns(manifest).to_pylist()):
        stamps = [file_stamp(path) for path in manifest.segment(row).files()]
        keys.append(digest([{name: cell for name, cell in place.items() if cell is not None}, stamps]))
    return keys


def drop_outdated(
    folder: Path, catalogue: store.Catalogue, manifest: Manifest, source: str, drop_away: bool
) -> Changes:
    """Drop the windows of files that have changed or been deleted, and list the rows that are not indexed yet."""
    rows = {key: row for row, key in enumerate(keys_of(manifest))}
    has_files = functools.cache(_has_files)
    current: set[str] = set()
    away: dict[str, str] = {}  # each key's missing file
    dropped: set[str] = set()
    damaged = []
    outdated = []
    for entry in catalogue["parts"]:
        try:
            part = store.Part(folder, entry)
            part.check()
            windows = Manifest(str(folder), manifest.root, part.read_table())
        except store.Damaged as error:
            logger.warning("%s", str(error).replace("repeat `tvlt-fast index`, which makes", "making"))
            damaged.append(entry)
            continue
        before = len(dropped)
        is_whole = windows.table["is_whole"].to_pylist()
        for key, row in {key: row for row, key in enumerate(windows.table["key"].to_pylist())}.items():
            if key in rows and is_whole[row]:
                current.add(key)
            elif not drop_away and (missing := _away_file(windows, row, has_files)):
                away[key] = missing
            else:
                dropped.add(key)
        if len(dropped) > before:
            outdated.append(entry)
    if source != catalogue["source"] and (dropped or away) and not current:
        raise DataError(
            f"{folder} is the index of {catalogue['source']}, and {source} has none of its files unchanged; "
            "index into a new folder"
        )
    store.write_catalogue(folder, catalogue | {"source": source, "root": str(manifest.root)})
    store.commit(folder, removed=damaged)
    merge(folder, outdated, dropped)
    if away:
        logger.warning(
            "%d files stay in the index though their folders are missing or empty, as those of an unmounted disk are; "
            "such as %s. If they are gone for good, pass --drop-missing",
            len(away),
            next(iter(away.values())),
        )
    to_add = sorted((row, key) for key, row in rows.items() if key not in current)
    return Changes(to_add, len(current), len(dropped), len(away))


def _away_file(windows: Manifest, row: int, has_files: Callable[[str], bool]) -> str | None:
    """Find a file that is missing together with its whole folder, or whose link leads into such a folder."""
    for path in windows.segment(row).files():
        if not os.path.exists(path) and not has_files(os.path.dirname(os.path.realpath(path))):
            return path
    return None


def _has_files(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(not entry.name.startswith(".") for entry in entries)
    except OSError:
        return False


def merge_small_parts(folder: Path) -> None:
    small = [entry for entry in store.read_catalogue(folder)["parts"] if entry["windows"] < PART_WINDOWS // 2]
    if len(small) > 1:
        merge(folder, small, set())


def merge(folder: Path, entries: list[store.Entry], dropped: set[str]) -> None:
    """Rewrite these parts as fewer, without the windows of the `dropped` keys."""
    keys = pa.array(dropped, pa.string())
    for group in _groups(entries):
        parts = [store.Part(folder, entry) for entry in group]
        table = pa.concat_tables([part.read_table() for part in parts], promote_options="permissive")
        is_kept = pc.invert(pc.is_in(table["key"], keys))
        kept = torch.tensor(is_kept.to_numpy())
        kinds = [name.removeprefix("has_") for name in group[0]["crc32"] if name.startswith("has_")]
        vectors = {kind: torch.cat([part.tensor(kind) for part in parts])[kept] for kind in kinds}
        merged = [store.write_part(folder, table.filter(is_kept), vectors)] if kept.any() else []
        store.commit(folder, merged, removed=group)


def _groups(entries: list[store.Entry]) -> Iterable[list[store.Entry]]:
    groups: list[list[store.Entry]] = []
    windows = PART_WINDOWS
    for entry in entries:
        windows += entry["windows"]
        if windows > PART_WINDOWS:
            groups.append([])
            windows = entry["windows"]
        groups[-1].append(entry)
    return groups
