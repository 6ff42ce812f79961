"""Local copies of a few objects, such as tables, so that the code which reads local ones serves for both."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from .. import files
from ..errors import TvltError
from . import store


def folder_for(url: str, parent: Path) -> Path:
    return parent / hashlib.sha256(url.encode()).hexdigest()[:32]


@contextlib.contextmanager
def copied(url: str, objects: dict[str, store.Info], folder: Path) -> Iterator[None]:
    """Make `folder` hold just these objects from below `url`. Only those that have changed are downloaded."""
    record = folder / ".versions.json"
    with files.reporting(folder, "Set TORCH_HOME to a folder with room"):
        folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"), named_as(url, folder):  # every rank opens the data
        wanted = {name: list(found) for name, found in objects.items()}
        held = json.loads(record.read_bytes()) if record.exists() else {}
        kept = {name: held[name] for name in held if held[name] == wanted.get(name) and (folder / name).exists()}
        if kept != wanted or kept != held:
            files.write_text(record, json.dumps(kept))
            for path in list(folder.rglob("[!.]*")):
                if path.is_file() and path.relative_to(folder).as_posix() not in kept:
                    path.unlink()
            for name in wanted.keys() - kept.keys():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                store.download(store.joined(url, name), objects[name], folder / name)
            files.write_text(record, json.dumps(wanted))
        yield


@contextlib.contextmanager
def named_as(url: str, folder: Path) -> Iterator[None]:
    """Make errors and log messages name the URL that the user gave, and not its local copy."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg = record.getMessage().replace(str(folder), url)
        record.args = ()
        return True

    logger = logging.getLogger("tvlt_fast")
    logger.addFilter(rename)
    try:
        yield
    except TvltError as error:
        error.args = tuple(str(part).replace(str(folder), url) for part in error.args)
        raise
    finally:
        logger.removeFilter(rename)
