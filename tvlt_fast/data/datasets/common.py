"""What the readers of published datasets share."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import MediaError
from ...media.container import Container
from ..sources.listing import VIDEO_SUFFIXES, files_below

PROBED_FILES = 8
MAX_EXCESS = 2.0  # seconds by which a clip that is cut already may be longer than its row says


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(path.read_bytes(), **options)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def json_lines(path: Path) -> Iterator[Any]:
    """Yield one object at a time, as the file may be large."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError as error:
                raise ValueError(f"{path.name}, line {number}: {error}") from error


def videos_by_id(folder: Path, below: str) -> dict[str, str]:
    """Map each video's name without its suffix to its path, as downloads come in mixed formats."""
    found = sorted(files_below(folder / below, VIDEO_SUFFIXES)) if (folder / below).is_dir() else []
    return {os.path.splitext(os.path.basename(path))[0]: f"{below}/{path}" for path in found}


def are_cut(folder: Path, rows: list[dict[str, Any]]) -> bool:
    """Tell by their lengths whether files that are named by a video's id alone are just the clips, or whole videos."""
    for row in [row for row in rows if row.get("start") is not None][:PROBED_FILES]:
        with contextlib.suppress(MediaError), Container(folder / row["video"]) as file:
            if file.duration > row["end"] - row["start"] + MAX_EXCESS:
                return False
    return True


def table_of(rows: list[dict[str, Any]]) -> pa.Table:
    columns = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in columns})
