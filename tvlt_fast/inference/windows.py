"""Windows as rows of a manifest of their own, so that an index can store them and a hit can be read again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from ..batch import Batch, ClipSettings, Needs
from ..data.sources.manifest import PLACE_COLUMNS, Manifest
from ..data.sources.tables import ROW
from ..ranks import Ranks
from .loading import Loaded
from .results import TIME_DIGITS, Record
from .rows import Reading, Rows, Skip


def place_columns(manifest: Manifest) -> pa.Table:
    """Select the columns that say where a row's frames and sound are."""
    return manifest.table.select(
        [name for name in PLACE_COLUMNS if manifest.has(name) and name not in (ROW, "captions")]
    )


def window_table(manifest: Manifest, rows: Any, windows: Sequence[tuple[float, float]]) -> pa.Table:
    """Make a table with a row for each of these `windows` of these `rows`."""
    table = place_columns(manifest).take(pa.array(rows, pa.int64()))
    table = table.drop_columns([name for name in ("start", "end") if manifest.has(name)])
    starts, ends = np.array(windows, np.float64).reshape(-1, 2).T
    return table.append_column("start", pa.array(starts)).append_column("end", pa.array(ends))


def describe_window(windows: Manifest, row: int) -> Record:
    """Give a window's file, and its times in the source video."""
    times = {name: round(windows.source_time(row, windows.cell(row, name)), TIME_DIGITS) for name in ("start", "end")}
    return windows.describe(row) | times


def read_windows(
    loaded: Loaded, windows: Manifest, needs: Needs, function: Callable[[Batch], Tensor], clips: ClipSettings
) -> tuple[dict[int, Tensor], list[Skip]]:
    """Apply a function to each window that can still be read. Returns its values by row, and what was skipped."""
    table = windows.table.append_column(ROW, pa.array(range(1, len(windows) + 1)))
    is_still = pc.less_equal(table["end"], table["start"])
    table = table.set_column(table.column_names.index("end"), "end", pc.if_else(is_still, None, table["end"]))
    recipe = dataclasses.replace(loaded.recipe, clips=clips)
    manifest = dataclasses.replace(windows, table=table)
    rows = Rows(loaded.task, recipe, manifest, Ranks(loaded.device), Reading(needs=needs, new_files=True))
    return {clip.row: value for clip, value in rows.averaged(function)}, rows.skipped
