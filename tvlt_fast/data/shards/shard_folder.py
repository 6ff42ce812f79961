"""The folder that `prepare` writes: whose it is, what it holds already, and its index."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ... import files
from ...errors import DataError
from ..loading.workers import Workers
from ..sources import version_1
from ..sources.fingerprint import row_keys
from ..sources.manifest import Manifest
from ..sources.tables import ROW
from . import shard_files, shard_index
from .source_checksum import is_replaced

WORK = ".work"
WORK_NAME = re.compile(r"\.?\d{9,}\.(mp4|json)(\.partial)?")

logger = logging.getLogger("tvlt_fast")


def refuse_foreign(out: Path) -> None:
    """Raise unless `out` is empty or has our shards.json, so that nobody else's files are replaced."""
    if shard_index.is_prepared(out):
        shard_index.read_plan(out)
    elif out.exists() and not out.is_dir():
        raise DataError(f"{out} is a file; --out must be an empty or new folder")
    elif any(out.glob("[!.]*")) or any(out.glob(WORK)):
        raise DataError(f"{out} holds other files; choose an empty or new --out")


class ShardFolder:
    """Keeps track of the stored rows by their keys, so the source may gain rows, or fix skipped ones."""

    def __init__(self, out: Path, manifest: Manifest, settings: dict[str, Any]) -> None:
        self.out = out
        self.work = out / WORK
        self.manifest = manifest
        self.keys = row_keys(manifest)
        self._key_order = np.argsort(self.keys)
        self.plan = self._claim(settings)
        self.packed: list[pa.Table] = []  # the entries of each whole shard
        self._has_grown = False
        self.work.mkdir(exist_ok=True)

    def take_stock(self, workers: Workers) -> pa.Table:
        """Verify every shard, and unpack the damaged ones. Returns the entries of the rows that wait to be packed."""
        found = list(workers.map(self._read_shard, self._shard_paths()))
        self.with_rows([shard_files.read_waiting(self.work), *(shard.entries for shard in found)])  # they must be ours
        indexed = self._read_index()
        named = set(pc.unique(indexed["video"]).to_pylist()) if indexed else set()
        missing = named - {shard.path.name for shard in found}
        damaged = [shard for shard in found if not shard.is_whole]
        for shard in damaged:
            if not len(shard.entries) and shard.path.name not in named and self._size_of(shard.path):
                raise DataError(f"{shard.path} has none of these rows; move it away, and the same command resumes")
        checked = list(workers.map(self._without_replaced, found))
        replaced = sum(len(before.entries) - len(after.entries) for before, after in zip(found, checked, strict=True))
        self.packed = [shard.entries for shard in checked if shard.is_whole]
        if missing or damaged or replaced:
            self._retire_index()
        if replaced:
            logger.warning("The sources of %d rows have been replaced, so they are prepared again", replaced)
        for name in sorted(missing):
            logger.warning("%s is missing, so its rows are prepared again", self.out / name)
        for shard in damaged:
            logger.warning(
                "%s is damaged, so all but its %d whole rows are prepared again", shard.path, len(shard.entries)
            )
        for shard in checked:
            if not shard.is_whole:
                with self._on_disk(shard.path) as path:
                    shard_files.salvage(dataclasses.replace(shard, path=path), self.work)
                self._withdraw(shard.path)
        waiting = self.with_rows([shard_files.read_waiting(self.work)])
        waiting = waiting.filter(pc.invert(self._are_replaced(waiting)))
        return waiting.filter(pc.invert(pc.is_in(waiting["row"], self.with_rows(self.packed)["row"])))

    def _read_shard(self, path: Path) -> shard_files.Shard:
        with self._on_disk(path) as local:
            return dataclasses.replace(shard_files.read_shard(local), path=path)

    def _without_replaced(self, shard: shard_files.Shard) -> shard_files.Shard:
        stale = self.with_rows([shard.entries])
        stale = stale.filter(self._are_replaced(stale))
        kept = shard.entries.filter(pc.invert(pc.is_in(shard.entries["member"], stale["member"])))
        return shard_files.Shard(shard.path, kept, shard.is_whole and not len(stale))

    def _are_replaced(self, entries: pa.Table) -> pa.Array:
        cells = entries.select(["row", "source_size", "source_crc32", "source_has_captions"]).to_pylist()
        return pa.array([is_replaced(self.manifest, entry) for entry in cells], pa.bool_())

    def with_rows(self, parts: list[pa.Table]) -> pa.Table:
        """Join these entries, each once and in the source's order, with `row` saying where each is in it now."""
        entries = pa.concat_tables([shard_files.ENTRIES.empty_table(), *parts])
        keys = entries["key"].fill_null(0).to_numpy()
        places = self._key_order[np.searchsorted(self.keys, keys, sorter=self._key_order) % len(self.keys)]
        rows = pa.array(places, mask=(self.keys[places] != keys) | entries["key"].is_null().to_numpy())
        if entries["key"].null_count and self._is_version_1_source:
            rows = pc.if_else(pc.is_null(entries["key"]), entries["row"], rows)
        if rows.null_count:
            example = entries["source_video"].filter(pc.is_null(rows))[0]
            raise DataError(
                f"{self.out} holds other shards: {rows.null_count} of its rows, such as that of {example}, are not in "
                f"{self.manifest.name}, or differ there. Choose another --out"
            )
        entries = entries.set_column(entries.schema.get_field_index("row"), "row", rows)
        return entries.take(np.unique(rows.to_numpy(), return_index=True)[1])

    def pack(self, members: list[int]) -> None:
        taken = set(self._shard_paths())
        names = (self.out / f"shard-{number:06}.tar" for number in range(len(taken) + 1))
        path = next(name for name in names if name not in taken)
        shard_files.pack(self.work, members, path)
        self.packed.append(shard_files.read_shard(path).entries)
        self._publish(path)
        self._has_grown = True

    def finish(self, index: pa.Table, skipped: list[dict[str, Any]]) -> None:
        """Write the index and the list of skipped rows, unless they would come out the same."""
        old = self._read_index()
        if old is None or files.read_json_lines(self.out / shard_index.SKIPPED_FILE) != skipped:
            files.write_text(self.out / shard_index.SKIPPED_FILE, files.json_lines(skipped))
            self._publish(self.out / shard_index.SKIPPED_FILE)
        if self.plan["format_version"] == 1:
            is_current = old is not None and len(old) == len(index) and not self._has_grown
        else:
            is_current = old is not None and old.equals(index)
        if not is_current:
            if self.plan["format_version"] == 1:
                self._retire_index()
            with files.atomically(self.out / shard_index.INDEX_FILE) as partial:
                pyarrow.parquet.write_table(index, partial, write_page_checksum=True)
            self._publish(self.out / shard_index.INDEX_FILE)
        for path in self.work.iterdir():
            if WORK_NAME.fullmatch(path.name):
                path.unlink()
        with contextlib.suppress(OSError):  # someone has put a file of their own there
            self.work.rmdir()

    def _claim(self, settings: dict[str, Any]) -> dict[str, Any]:
        if not (self._shard_paths() or (self.out / shard_index.INDEX_FILE).exists() or any(self.work.glob("*.json"))):
            return self._write_plan(settings)
        plan = shard_index.read_plan(self.out)
        changed = [name for name in settings if plan.get(name) != settings[name]]
        if changed:
            changes = "; ".join(f"{name} was {plan.get(name)} and is now {settings[name]}" for name in changed)
            raise DataError(f"{self.out} holds other shards: {changes}. Choose another --out")
        return plan

    def _write_plan(self, fields: dict[str, Any]) -> dict[str, Any]:
        plan = fields | {"format_version": shard_index.FORMAT_VERSION}
        files.write_text(self.out / shard_index.PLAN_FILE, json.dumps(plan, indent=2) + "\n")
        self._publish(self.out / shard_index.PLAN_FILE)
        return plan

    def _read_index(self) -> pa.Table | None:
        try:
            return shard_index.read_index(self.out / shard_index.INDEX_FILE).table.drop_columns([ROW])
        except DataError:
            return None

    def _retire_index(self) -> None:
        """Until there is a new one, the folder counts as partly prepared."""
        index = self.out / shard_index.INDEX_FILE
        if self.plan["format_version"] == 1:
            if index.exists():
                index.replace(self.out / shard_index.VERSION_1_INDEX_FILE)
                self._publish(self.out / shard_index.VERSION_1_INDEX_FILE)
            self.plan = self._write_plan(self.plan)
        self._withdraw(index)

    @functools.cached_property
    def _is_version_1_source(self) -> bool:
        """That version numbered its rows, so the source must still have the same segments in the same order."""
        then = version_1.recognise(self.manifest, self.plan.get("source", ""))
        places = [name for name in ("video", "audio", "start", "end") if self.manifest.has(name)]
        return then is not None and all(
            then.has(name) and then.table[name] == self.manifest.table[name] for name in places
        )

    # RemoteShardFolder replaces the rest.

    def _shard_paths(self) -> list[Path]:
        return sorted(path for path in self.out.iterdir() if shard_files.SHARD_NAME.fullmatch(path.name))

    def _size_of(self, path: Path) -> int:
        return path.stat().st_size

    def _on_disk(self, path: Path) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(path)

    def _publish(self, path: Path) -> None:
        """Put a file that has just been written where readers find it, which here it already is."""

    def _withdraw(self, path: Path) -> None:
        path.unlink(missing_ok=True)
