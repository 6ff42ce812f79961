"""Shards that are written to object storage. A local folder holds only the rows and the shard that are in hand."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import files
from ...errors import DataError
from ...remote import store
from ..sources.manifest import Manifest
from . import shard_files, shard_index
from .shard_folder import WORK, ShardFolder

SMALL_FILES = shard_index.PLAN_FILE, shard_index.INDEX_FILE, shard_index.SKIPPED_FILE, shard_index.VERSION_1_INDEX_FILE
DOWNLOADS = ".downloads"


class RemoteShardFolder(ShardFolder):
    def __init__(self, url: str, staging: Path, manifest: Manifest, settings: dict[str, Any]) -> None:
        self._url = url
        kind = store.kind_of(url)
        if kind == "file":
            raise DataError(f"{url} is a file; --out must be an empty or new folder")
        self._objects = store.listing(url) if kind else {}
        if self._objects and shard_index.PLAN_FILE not in self._objects:
            raise DataError(f"{url} holds other files; choose an empty or new --out")
        self._refresh(staging)
        super().__init__(staging, manifest, settings)
        for path in filter(lambda path: shard_files.SHARD_NAME.fullmatch(path.name), list(staging.iterdir())):
            shard_files.salvage(shard_files.read_shard(path), self.work)  # its upload was interrupted

    def _refresh(self, staging: Path) -> None:
        """Copy the store's small files. Rows that wait here are kept only if they were made for the same plan."""
        plan = staging / shard_index.PLAN_FILE
        earlier = plan.read_bytes() if plan.exists() else None
        for name in SMALL_FILES:
            if name in self._objects:
                store.download(store.joined(self._url, name), self._objects[name], staging / name)
            else:
                files.remove(staging / name)
        if not plan.exists() or plan.read_bytes() != earlier:
            for path in (staging / WORK, *staging.glob("shard-*.tar")):
                files.remove(path)
        if plan.exists():
            shard_index.read_plan(staging)
        files.remove(staging / DOWNLOADS)
        (staging / DOWNLOADS).mkdir()

    def _shard_paths(self) -> list[Path]:
        return sorted(self.out / name for name in self._objects if shard_files.SHARD_NAME.fullmatch(name))

    def _size_of(self, path: Path) -> int:
        return self._objects[path.name].size

    @contextlib.contextmanager
    def _on_disk(self, path: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.out / DOWNLOADS) as folder:
            store.download(store.joined(self._url, path.name), self._objects[path.name], Path(folder, path.name))
            yield Path(folder, path.name)

    def _publish(self, path: Path) -> None:
        url = store.joined(self._url, path.name)
        try:
            store.upload(path, url)
        except FileNotFoundError as error:
            raise DataError(f"cannot write to {self._url}: its bucket does not exist") from error
        self._objects[path.name] = store.Info(path.stat().st_size, "")
        if path.name not in SMALL_FILES:
            path.unlink()

    def _withdraw(self, path: Path) -> None:
        if path.name in self._objects:
            store.delete(store.joined(self._url, path.name))
            del self._objects[path.name]
        super()._withdraw(path)
