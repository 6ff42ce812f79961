"""Prepared shards: WebDataset tar files of small videos that are cheap to decode. docs/data.md has the format."""

import json
from pathlib import Path

from ..errors import DataError
from .manifest import Manifest

FORMAT_VERSION = 1
PLAN_FILE, INDEX_FILE = "shards.json", "index.parquet"


def is_prepared(folder: Path) -> bool:
    return (folder / PLAN_FILE).exists()


def read_plan(folder: Path) -> dict:
    try:
        plan = json.loads((folder / PLAN_FILE).read_bytes())
        version = plan["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder / PLAN_FILE} is damaged, or was not written by `tvlt-fast prepare`") from error
    if version > FORMAT_VERSION:
        raise DataError(f"{folder} has format version {version}; upgrade tvlt-fast to read it")
    return plan


def open_shards(folder: Path) -> Manifest:
    read_plan(folder)
    if not (folder / INDEX_FILE).exists():
        raise DataError(f"{folder} is only partly prepared; run the same `tvlt-fast prepare` again to finish it")
    return Manifest.read(folder / INDEX_FILE)
