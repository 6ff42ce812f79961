"""Resuming on data that has changed.

Training rows may change only if the run had listed them as unreadable, or with --accept-changed-data.
A held-out video stays held out either way.
"""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.sources import fingerprint
from ..data.sources.listing import path_below
from .row_record import FORMERLY_HELD_OUT, FORMERLY_TRAINED, SCHEMA, RowRecord, shares_video_with

logger = logging.getLogger("tvlt_fast")


def find_objection(old: RowRecord, new: RowRecord, unreadable: set[str]) -> str | None:
    """Say how the training rows have changed, unless only those with `unreadable` files are replaced or removed."""
    removed = _missing_from(new.rows("train"), old.rows("train"))
    added = _missing_from(old.rows("train"), new.rows("train"))
    listed = {os.path.realpath(path) for path in unreadable}
    for files in removed.select(["video", "audio"]).to_pylist():
        paths = (path_below(Path(root), name) for root in (old.root, new.root) for name in files.values() if name)
        if listed.isdisjoint(map(os.path.realpath, paths)):
            return f"the training row of {files['video']} has changed or gone, and was not listed as unreadable"
    if len(added) > len(removed):
        return f"it has {len(added)} new training rows, such as row {added['row'][0]} ({added['video'][0]})"
    return None


def keep_hold_out(old: RowRecord, new: RowRecord, has_splits: bool, groups: pa.ChunkedArray | None) -> RowRecord:
    """Return the new rows with the old hold-out. Videos that have left either side stay on record."""
    rows = new.table.cast(SCHEMA)
    held_out = old.rows("val", "test", FORMERLY_HELD_OUT)
    once_held_out = held_out.filter(~shares_video_with(held_out, rows))
    keys = _keys_when_moved(rows)
    is_new = ~np.isin(keys, _keys_when_moved(old.trained))
    was_held_out = shares_video_with(rows, held_out) | np.isin(keys, _keys_when_moved(held_out))
    was_held_out |= is_new & np.isin(_file_keys(rows), _file_keys(once_held_out))  # as in another class's folder
    if groups is not None and not has_splits:
        was_held_out |= pc.is_in(groups, groups.filter(was_held_out), skip_nulls=True).to_numpy()
    stays_out = shares_video_with(rows, rows.filter(was_held_out)) & ~shares_video_with(rows, old.trained)
    if has_splits:
        moved = stays_out & pc.equal(rows["split"], "train").to_numpy()
        if moved.any():
            logger.warning(
                "%d rows stay held out, though their split is now train; a new run can use them", moved.sum()
            )
        rows = _with_split(rows, pc.if_else(moved, "test", rows["split"]))
    else:
        rows = _with_split(rows, pc.if_else(stays_out, "val", "train"))

    is_training = pc.equal(rows["split"], "train")
    once_trained = old.trained.filter(~shares_video_with(old.trained, rows.filter(is_training)))
    parts = [
        rows,
        _with_split(once_trained, pa.repeat(FORMERLY_TRAINED, len(once_trained))),
        _with_split(once_held_out, pa.repeat(FORMERLY_HELD_OUT, len(once_held_out))),
    ]
    return dataclasses.replace(new, table=pa.concat_tables(parts))


def validation_differs(old: RowRecord, new: RowRecord) -> bool:
    """Compare the validation rows and their order, on which a row's masks and negatives depend."""
    before = old.rows("val")
    now = new.rows("val")
    return before["key"] != now["key"] and not np.array_equal(_keys_when_moved(before), _keys_when_moved(now))


def _missing_from(others: pa.Table, rows: pa.Table) -> pa.Table:
    """Return the `rows` that `others` lack. One whose file has only moved to another folder is the same row."""
    left = rows.filter(~np.isin(rows["key"], others["key"]))
    others_left = others.filter(~np.isin(others["key"], rows["key"]))
    keys, other_keys = (fingerprint.number_repeats(_keys_when_moved(table)) for table in (left, others_left))
    return left.filter(~np.isin(keys, other_keys))


def _keys_when_moved(rows: pa.Table) -> np.ndarray:
    """Hash all of each row but its folders."""
    return rows["content_key"].to_numpy() + _file_keys(rows)


def _file_keys(rows: pa.Table) -> np.ndarray:
    """Hash the names of each row's files, without their folders, and its video's size."""
    sizes = rows["size"].fill_null(0).to_numpy().astype(np.uint64) << np.uint64(20)  # clear of the repeats' numbers
    return fingerprint.path_keys(rows, folders=False) + sizes


def _with_split(rows: pa.Table, split: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index("split"), "split", split)
