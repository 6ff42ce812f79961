"""Writing files so that a crash leaves the old state or the new, never half of one."""

import contextlib
import fcntl
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import TvltError

PARTIAL = ".partial"


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder; on success it is flushed to disk and becomes `path`."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        for each in (*partial.rglob("*"), partial):
            _flush(each)
        partial.replace(path)
        _flush(path.parent)
    finally:
        remove(partial)


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TvltError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_safe(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity; they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def exclusively(folder: Path, activity: str) -> Iterator[None]:
    """Create `folder` and keep other processes out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    # lockf, unlike flock, is not inherited: workers that outlive a killed parent do not keep the folder locked.
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise TvltError(f"another process is already {activity} in {folder}") from error
        except OSError as error:  # some cluster file systems are mounted without locks
            logging.getLogger("tvlt_fast").warning("%s cannot be locked against a second process: %s", folder, error)
        yield
