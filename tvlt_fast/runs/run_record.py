"""Reading run.json, and through it the rows that a run trained on."""

import json
import os
from pathlib import Path
from typing import Any

from ..data.sources.manifest import Manifest
from ..data.sources.source import open_source
from ..errors import RunError
from .row_record import RowRecord

FORMAT_VERSION = 2
RUN_FILE = "run.json"


def read_record(run: Path) -> dict[str, Any] | None:
    """Read the run.json that `train` wrote, if there is one."""
    try:
        record = json.loads((run / RUN_FILE).read_bytes())
        is_ours = "task" in record["recipe"] and isinstance(record["data"], str)
        if is_ours and record["format_version"] > FORMAT_VERSION:
            raise RunError(f"{run} has format version {record['format_version']}; upgrade tvlt-fast to use it")
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if is_ours else None


def open_data_of(run: Path | None, source: str | os.PathLike) -> Manifest:
    """Open a source. If it is the run's own data, it is read by the rules of the release that began the run."""
    record = read_record(run) if run else None
    return open_source(source, stored=record["data"] if record else None)


def known_rows(run: Path, manifest: Manifest) -> RowRecord | None:
    """Read the run's record of its rows. Format version 1 kept none, but it can be made again from the same data."""
    record = read_record(run)
    if record is None:
        return None
    fields = record["recipe"]
    rows = RowRecord.read(run)
    return rows or RowRecord.of_version_1(manifest, record["data"], fields["validation_share"], fields["seed"])
