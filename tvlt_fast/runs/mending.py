"""Carrying a run on to data that has changed, and telling mended data from other data."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.loading.survey import survey
from ..data.shards import shard_index
from ..data.sources import fingerprint, splits
from ..data.sources.manifest import Manifest
from ..data.sources.tables import ROW
from .row_record import FORMERLY_TRAINED, SCHEMA, RowRecord, shows_any


def carry_over(old: RowRecord, new: RowRecord, has_splits: bool) -> RowRecord:
    """The new rows with the old hold-out. What was trained on stays on record, and is never held out."""
    table = new.table.cast(SCHEMA)
    if not has_splits:
        held_out = old.rows("val")
        was_held_out = shows_any(table, held_out) | np.isin(_loose_keys(table), _loose_keys(held_out))
        is_held_out = shows_any(table, table.filter(was_held_out)) & ~shows_any(table, old.trained)
        table = _with_split(table, pc.if_else(pa.array(is_held_out), "val", "train"))
    former = old.trained.filter(~shows_any(old.trained, table.filter(pc.equal(table["split"], "train"))))
    former = _with_split(former, pa.repeat(FORMERLY_TRAINED, len(former)))
    return dataclasses.replace(new, table=pa.concat_tables([table, former]))


def objection(old: RowRecord, new: RowRecord, manifest: Manifest, unreadable: set[str], workers: int) -> str | None:
    """Why this is other data, or None. Validation and test rows may change. So may the training rows that were bad:
    those in `unreadable`, and those that do not decode now.
    """
    before = old.rows("train")
    now = new.rows("train")
    gone = before.filter(~np.isin(before["key"], now["key"]))
    added = now.filter(~np.isin(now["key"], before["key"]))
    if 2 * np.isin(_loose_keys(before), _loose_keys(now)).sum() < len(before):
        return "most of its training rows have changed"
    if example := _first_good_row(gone, old, manifest, unreadable, workers):
        return f"the row of {example} could be read, and has been changed or removed"
    room = len(gone) + max(old.unprepared - new.unprepared, 0)
    if not manifest.has("split"):  # a held-out row that is mended under another name becomes a training row
        room += max(len(old.rows("val")) - len(new.rows("val")), 0)
    if len(added) > room:
        return f"it has {len(added)} new training rows, such as row {added['row'][0]} ({added['video'][0]})"
    return None


def _first_good_row(
    rows: pa.Table, old: RowRecord, manifest: Manifest, unreadable: set[str], workers: int
) -> str | None:
    """The video of one that is not known to be bad."""
    if old.is_prepared:  # they were whole once, so only a repair that found their sources gone may drop them
        lost = {Path(splits.name_below(old.root, file)).name for file in shard_index.skipped_sources(manifest.root)}
        return next((video for video in rows["video"].to_pylist() if Path(video).name not in lost), None)
    roots = dict.fromkeys([os.path.realpath(manifest.root), old.root])
    known_bad = {os.path.realpath(path) for path in unreadable}
    is_unknown = [
        known_bad.isdisjoint(os.path.realpath(Path(root, name)) for root in roots for name in paths.values() if name)
        for paths in rows.select(["video", "audio"]).to_pylist()
    ]
    rows = rows.filter(pa.array(is_unknown, pa.bool_()))
    table = rows.select(["video", "audio", "start", "end"]).append_column(ROW, rows["row"])
    for root in roots:
        for found in survey(Manifest(manifest.name, Path(root), table), workers, decode=True):
            if not (found.error or found.shortfall):
                return rows["video"][found.row].as_py()
    return None


def _loose_keys(rows: pa.Table) -> np.ndarray:
    """Those of a row stay the same when its files move to another folder."""
    return rows["content_key"].to_numpy() + fingerprint.path_keys(rows, folders=False)


def _with_split(rows: pa.Table, split: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index("split"), "split", split)
