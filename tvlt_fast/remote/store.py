"""Requests to object storage, with retries.

A missing object raises FileNotFoundError, as a missing file does. Any other failure raises StorageError, which is no
OSError: an outage must stop a run, and not pass for an unreadable file that another row replaces.
"""

import contextlib
import errno
import logging
import os
import posixpath
import random
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import files
from ..errors import StorageError
from ..redaction import without_secrets

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"}
PATIENCE = 300.0  # seconds for which a failing request is repeated
FIRST_PAUSE = 0.1  # seconds; each later one is twice as long
MAX_PAUSE = 10.0
_URL = re.compile(r"([a-z][a-z0-9+:]+)://", re.IGNORECASE)

Result = TypeVar("Result")
logger = logging.getLogger("tvlt_fast")
# A loader's worker replaces this, so that a wait for the store does not count as a hung decoder.
waiting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
# By process, as connections do not survive a fork. A child keeps its parent's, since freeing them would close them.
_clients: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


class Info(NamedTuple):
    size: int
    version: str  # changes when the object does


def is_url(name: str | os.PathLike) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None


def checked(url: str) -> str:
    """Normalise a URL that a user gave. The errors do not repeat it, as it may hold a password or a signature."""
    protocol, _, path = url.partition("://")
    if protocol not in LIBRARIES:
        raise StorageError(f"{protocol}:// cannot be read; a URL must begin with s3://, gs:// or hf://")
    if re.match(r"[^/]*:.*@|[^/]*@", path) or "?" in path:
        raise StorageError("a URL may have no credentials and no ?; set them in the environment (see docs/storage.md)")
    path = posixpath.normpath(path.lstrip("/"))
    if path.startswith("."):
        raise StorageError(f"{url} names no bucket")
    return f"{protocol}://{path}"


def joined(folder: str, name: str) -> str:
    protocol, _, path = folder.partition("://")
    return f"{protocol}://{posixpath.normpath(posixpath.join(path, name))}"


def kind_of(url: str) -> str | None:
    """Return "file", "directory" or None. As a command's first request it is not repeated, so a mistake shows soon."""
    try:
        return request(url, lambda client, path: _fresh_info(client, path)["type"], patience=0)
    except FileNotFoundError:
        return None


def info(url: str, patience: float | None = None) -> Info:
    found = request(url, _fresh_info, patience)
    if found["type"] != "file":
        raise IsADirectoryError(errno.EISDIR, "it is not a file")
    return _as_info(found)


def listing(folder: str) -> dict[str, Info]:
    """List every object below a prefix, by its path from there. Hidden ones are left out."""

    def find(client: Any, path: str) -> dict[str, Info]:
        client.invalidate_cache()
        found = client.find(path, detail=True)
        prefix = client.info(path)["name"].rstrip("/") + "/" if found else ""  # as the library spells it
        client.invalidate_cache()
        return {name.removeprefix(prefix): _as_info(entry) for name, entry in found.items() if name.startswith(prefix)}

    found = request(folder, find)
    return {name: found[name] for name in sorted(found) if not re.search(r"(^|/)(\.|/|$)", name)}


def names_in(folder: str) -> list[str]:
    """List what lies directly in a folder."""
    with waiting():
        paths = request(folder, lambda client, path: client.ls(path, detail=False, refresh=True))
    return list(map(posixpath.basename, paths))


def read(url: str, start: int, stop: int, patience: float | None = None) -> bytes:
    """Read exactly these bytes."""
    options = {"cache_type": "none"} if url.startswith("hf:") else {}  # or it would read 5 MiB further

    def read_range(client: Any, path: str) -> bytes | None:
        try:
            data = client.cat_file(path, start=start, end=stop, **options)
            if len(data) != stop - start:
                raise ConnectionError(f"the reply has {len(data)} bytes of {stop - start}")
        except OSError as error:
            if not isinstance(error, FileNotFoundError | PermissionError) and _fresh_info(client, path)["size"] < stop:
                return None
            raise
        return data

    data = request(url, read_range, patience)
    if data is None:
        raise OSError(errno.EIO, "the file has been cut short")
    return data


def download(url: str, found: Info, path: Path) -> None:
    piece = 2**24
    with files.atomically(path) as partial, partial.open("wb") as file:
        for start in range(0, found.size, piece):
            file.write(read(url, start, min(start + piece, found.size)))


def upload(path: Path, url: str) -> None:
    """Write an object, which appears whole or not at all."""
    request(url, lambda client, name: client.put_file(str(path), name))


def delete(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        request(url, lambda client, path: client.rm_file(path))


def request(url: str, send: Callable[[Any, str], Result], patience: float | None = None) -> Result:
    """Call `send` with the store's client and the object's path, until it works or `patience` seconds have passed."""
    protocol, _, path = url.partition("://")
    patience = PATIENCE if patience is None else patience
    deadline = time.monotonic() + patience
    pause = FIRST_PAUSE
    while True:
        try:
            return send(_client(protocol), path)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        except ImportError:
            raise StorageError(f"{protocol}:// needs a library: pip install {LIBRARIES[protocol]}") from None
        except Exception as error:  # each store's library has errors of its own
            cause = without_secrets(f"{type(error).__name__}: {error}")
            is_final = isinstance(error, PermissionError) or time.monotonic() + pause > deadline
        if is_final:  # raised out here, so that no traceback shows the library's own message
            raise StorageError(f"{url} cannot be reached: {cause}")
        if pause >= 1:
            logger.warning("Trying %s again, after %s", url, cause)
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # so that all workers do not return at once
        pause = min(2 * pause, MAX_PAUSE)


def _client(protocol: str) -> Any:
    process = os.getpid()
    with _locks.setdefault(process, threading.Lock()):
        if (process, protocol) not in _clients:
            import fsspec  # only a URL pays for the import

            _clients[process, protocol] = fsspec.filesystem(protocol, skip_instance_cache=True)
        return _clients[process, protocol]


def _fresh_info(client: Any, path: str) -> dict[str, Any]:
    client.invalidate_cache(path)
    return client.info(path)


def _as_info(entry: dict[str, Any]) -> Info:
    return Info(entry["size"], str(entry.get("ETag") or entry.get("etag") or entry.get("blob_id")))
