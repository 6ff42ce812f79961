"""What took a read through a whole file to learn, kept for that file's next window."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from .clock import Splices

KEPT_DEMUXERS = 2  # a video, and its separate sound
LARGE_FILE = 2**24  # bytes, from which it is noted on disk that a file has one clock


@dataclasses.dataclass
class Notes:
    is_probed: bool = False
    splices: Splices | None = None
    ends: dict[int, float] = dataclasses.field(default_factory=dict)  # by stream


@functools.lru_cache(maxsize=256)
def notes_on(identity: Hashable) -> Notes:
    """Return the notes on a file, whose `identity` must change whenever the file does."""
    return Notes()


def cache_folder() -> Path:
    return Path(torch.hub.get_dir()).parent / "tvlt_fast"


def is_marked_steady(identity: Hashable, size: int) -> bool:
    return size >= LARGE_FILE and os.path.exists(_mark_of(identity))


def mark_steady(identity: Hashable, size: int) -> None:
    """Note on disk that a large file has one clock, so that other workers and runs need not read it all."""
    if size >= LARGE_FILE:
        mark = _mark_of(identity)
        with contextlib.suppress(OSError):  # a cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _mark_of(identity: Hashable) -> Path:
    name = hashlib.sha256(repr(identity).encode()).hexdigest()
    return cache_folder() / "steady-clocks" / name


class _Demuxers:
    """FFmpeg builds the index that a file lacks while it reads, and forgets it when the file is closed."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # parent and child would share one place in the file

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, Any] = {}

    def take(self, identity: Hashable) -> Any:
        """Take a kept demuxer, or None. It is the caller's alone until it is kept again."""
        with self._lock:
            return self._kept.pop(identity, None)

    def keep(self, identity: Hashable, demuxer: Any) -> None:
        with self._lock:
            if identity in self._kept:
                self._kept.pop(identity).close()
            self._kept[identity] = demuxer
            if len(self._kept) > KEPT_DEMUXERS:
                self._kept.pop(next(iter(self._kept))).close()


demuxers = _Demuxers()
