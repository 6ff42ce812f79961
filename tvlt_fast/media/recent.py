"""What took a read through a whole file to learn, kept for that file's next window."""

import dataclasses
import functools
import os
import threading
from collections.abc import Hashable
from typing import Any

from .clock import Splices

KEPT_DEMUXERS = 2  # a video, and its separate sound


@dataclasses.dataclass
class Notes:
    is_probed: bool = False
    splices: Splices | None = None
    ends: dict[int, float] = dataclasses.field(default_factory=dict)  # by stream


@functools.lru_cache(maxsize=256)
def notes_on(identity: Hashable) -> Notes:
    """`identity` must change whenever the file does."""
    return Notes()


class _Demuxers:
    """FFmpeg builds the index that a file lacks while it reads, and forgets it when the file is closed."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # parent and child would share one place in the file

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, Any] = {}

    def take(self, identity: Hashable) -> Any:
        """None if there is none. It is the caller's alone until it is kept again."""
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
