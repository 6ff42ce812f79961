"""Writing files so that a crash leaves the old state or the new, never half of one."""

import contextlib
import fcntl
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from .errors import TvltError

PARTIAL = ".partial"


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder; on success it is flushed to disk and becomes `path`."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        partial.replace(path)
        flush(path.parent)
    finally:
        remove(partial)


@contextlib.contextmanager
def reporting(
    path: Path, advice: str = "", kind: type[TvltError] = TvltError, causes: tuple[type[Exception], ...] = (OSError,)
) -> Iterator[None]:
    """Turn a failure to write into an error of this `kind`, which names the path and the cause."""
    try:
        yield
    except causes as error:
        message = f"cannot write to {path}: {getattr(error, 'strerror', None) or error}"
        raise kind(f"{message}. {advice}" if advice else message) from error


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_safe(row: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, by null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(json_safe(row)) + "\n" for row in rows)


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Read the whole rows of a file of ours. A crash can cut a line short, and a power cut leave NULs in any."""
    rows = []
    if path.exists():
        for line in path.read_bytes().replace(b"\0", b"\n").splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def exclusively(folder: Path, activity: str) -> Iterator[None]:
    """Create `folder` and keep other processes out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        lock(file, f"{activity} in {folder}")
        yield


def lock(file: IO, activity: str) -> None:
    """Lock an open file until it is closed, or raise if another process has."""
    try:
        # lockf, unlike flock, is not inherited: workers that outlive a killed parent do not keep it locked.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise TvltError(f"another process is already {activity}") from error
    except OSError as error:  # some cluster file systems are mounted without locks
        logging.getLogger("tvlt_fast").warning("%s cannot be locked against a second process: %s", file.name, error)
