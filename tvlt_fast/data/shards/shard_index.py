"""Reading prepared shards: WebDataset tar files of small videos, and their index. docs/shards.md has the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ... import files
from ...batch import ClipSettings
from ...errors import DataError
from ..sources.manifest import STORED_COLUMNS, Manifest
from ..sources.tables import ROW

FORMAT_VERSION = 2
PLAN_FILE = "shards.json"
INDEX_FILE = "index.parquet"
SKIPPED_FILE = "skipped.jsonl"
VERSION_1_INDEX_FILE = "index-1.parquet"  # kept on repairing, as it is how the runs of that version know their data
FRAME_FIELDS = ("frame_height", "frame_width", "letterbox")


def is_prepared(folder: Path) -> bool:
    return (folder / PLAN_FILE).exists()


def read_plan(folder: Path) -> dict[str, Any]:
    try:
        plan = json.loads((folder / PLAN_FILE).read_bytes())
        version = plan["format_version"]
        if version > FORMAT_VERSION:
            raise DataError(f"{folder} has format version {version}; upgrade tvlt-fast to read it")
        if not plan.keys() >= {"window_samples", "frames_a_window", *FRAME_FIELDS}:
            raise ValueError("it lacks the settings")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder / PLAN_FILE} is damaged, or was not written by `tvlt-fast prepare`") from error
    return plan


def stored_source(folder: Path) -> str | None:
    """Read the checksum that shards of format version 1 have of their source, for `open_source`."""
    return read_plan(folder).get("source") if is_prepared(folder) else None


def open_shards(folder: Path) -> Manifest:
    read_plan(folder)
    if not (folder / INDEX_FILE).exists():
        raise DataError(f"{folder} is only partly prepared; run the same `tvlt-fast prepare` again to finish it")
    return read_index(folder / INDEX_FILE)


def read_index(path: Path) -> Manifest:
    """Read an index as it was written: its columns were checked and tidied when the source was read."""
    try:
        table = pyarrow.parquet.read_table(path, page_checksum_verification=True)
        table.select(["video", "source_video", *STORED_COLUMNS])
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DataError(f"{path} is damaged; the same `tvlt-fast prepare` writes it again") from error
    table = table.append_column(ROW, pa.array(np.arange(1, len(table) + 1)))
    return Manifest(str(path), path.parent.absolute(), table)


def skipped_sources(folder: Path) -> list[str]:
    """List the file of each row that `prepare` left out."""
    return [str(row.get("file")) for row in files.read_json_lines(folder / SKIPPED_FILE)]


def check_serves(manifest: Manifest, settings: ClipSettings) -> None:
    """Raise if these clips need frames that the shards did not keep, or at another size."""
    if not manifest.is_prepared:
        return
    plan = read_plan(manifest.root)
    folder = manifest.url or manifest.root
    if manifest.has("shard_has_picture") and not pc.any(manifest.table["shard_has_picture"].fill_null(True)).as_py():
        return
    advice = "prepare them again with this recipe's settings, or train on the files"
    for field in FRAME_FIELDS:
        if plan[field] != getattr(settings, field):
            raise DataError(f"{folder} has {field} {plan[field]}, not {getattr(settings, field)}; {advice}")
    if settings.num_frames > plan["frames_a_window"]:
        raise DataError(
            f"{folder} keeps {plan['frames_a_window']} frames a window, not {settings.num_frames}; {advice}"
        )
    kept = pc.max(manifest.table["shard_frame_period"]).as_py()
    wanted = settings.window_seconds / settings.num_frames
    if kept and kept > 1.01 * wanted:
        raise DataError(f"{folder} keeps a frame every {kept:.3g} s, not every {wanted:.3g} s; {advice}")
