"""`index`: the vectors of every window of a collection, computed once."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ... import files
from ...batch import Batch, ClipInfo, Needs
from ...data.sources.manifest import Manifest
from ...data.sources.source import open_source
from ...errors import DataError
from ...ranks import Ranks, init_distributed
from ...tasks.projection import Projector, projector_for
from ..loading import Loaded, Source, Weights, load
from ..results import Finished, Job, Record, window_reading
from ..rows import Progress, Reading, Rows, Skip
from ..windows import window_table
from . import changes, identity, store

COMMIT_SECONDS = 10  # about the most work that a kill loses, besides the files that are being read
POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Indexed:
    """What `index` did. The counts are of the source's rows, which for a folder are its files."""

    added: int  # new or changed
    unchanged: int
    dropped: int  # deleted or changed
    away: int  # kept, though missing with their whole folder
    windows: int  # in the index now
    skipped: list[Skip]


def index(
    run: Weights,
    data: Source,
    out: Source,
    *,
    stride: float | None = None,
    drop_missing: bool = False,
    progress: Progress | None = None,
    **overrides: Any,
) -> Indexed:
    """Index every window of `data` in the folder `out`, or bring that index up to date, as `tvlt-fast index` does.

    Files that are missing together with their folder, as on a disk that is not mounted, stay unless `drop_missing`.
    Under torchrun every rank must call this.
    """
    folder = Path(out).expanduser()
    if store.is_index(folder):
        overrides = identity.remembered(store.read_catalogue(folder), "precision", "merge_threshold") | overrides
        stride = stride or store.read_catalogue(folder)["settings"]["stride"]
    reading = window_reading(True, stride, progress)
    loaded = load(run, overrides, encoder_only=True)
    projector = projector_for(loaded.task.model, loaded.name, loaded.recipe.clips.num_frames)
    hears = "sound" in projector.widths
    reading = dataclasses.replace(reading, needs=Needs(sound=hears, frames_required=not hears))
    manifest = open_source(data)
    if manifest.url:
        raise DataError(f"{manifest.name} is in object storage; an index needs its videos on a disk")
    source = os.path.abspath(os.path.expanduser(data)) if data != "demo" else "demo"

    with init_distributed(loaded.device.type) as ranks, contextlib.ExitStack() as held:

        def prepare() -> changes.Changes:
            _check_is_ours(folder)
            with files.reporting(folder):
                held.enter_context(files.exclusively(folder, "indexing"))
            catalogue = _catalogue(folder, loaded, stride, source, manifest)
            return changes.drop_outdated(folder, catalogue, manifest, source, drop_missing)

        found = ranks.on_main(prepare)
        if not all(ranks.gather(store.is_index(folder))):
            raise DataError(f"{folder} must be on a disk that all the ranks share")
        own = found.to_add[ranks.rank :: ranks.world_size]
        with _waiting_for_all(folder, ranks):
            added, skipped = _add(folder, loaded, projector, reading, manifest, own) if own else (0, [])
        outcomes = ranks.gather((added, skipped))
        windows = ranks.on_main(lambda: _finish(folder))
    added = sum(count for count, _skips in outcomes)
    skipped = [skip for _count, skips in outcomes for skip in skips]
    return Indexed(added, found.unchanged, found.dropped, found.away, windows, skipped)


def _check_is_ours(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file, and an index is a folder")
    if not store.is_index(folder) and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise DataError(f"{folder} holds other files; give --out an index, or a new or empty folder")


def _catalogue(folder: Path, loaded: Loaded, stride: float | None, source: str, manifest: Manifest) -> store.Catalogue:
    """Read and check the index's catalogue, or start one."""
    settings = identity.settings_of(loaded, stride)
    if not store.is_index(folder):
        origin = loaded.task.model.origin
        weights = origin.path if origin else loaded.name
        return {"weights": weights, "settings": settings, "source": source, "root": str(manifest.root), "parts": []}
    catalogue = store.read_catalogue(folder)
    identity.check_same(catalogue, settings, loaded.name, folder)
    store.clear_uncommitted(folder, catalogue)
    _clear_marks(folder)
    return catalogue


def _add(
    folder: Path, loaded: Loaded, projector: Projector, reading: Reading, source: Manifest, rows: list[tuple[int, str]]
) -> tuple[int, list[Skip]]:
    """Embed these rows, and commit them every few seconds. Returns how many got any window, and what was skipped."""
    manifest = dataclasses.replace(source, table=source.table.take([row for row, _key in rows]))
    pending: list[Finished] = []
    added = 0
    windows = 0  # that are pending
    last_commit = time.monotonic()

    def joined_vectors(batch: Batch) -> Tensor:
        return torch.cat(list(projector.vectors(batch).values()), 1)

    def answers(batches: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        for clip, vectors in batches.averaged(joined_vectors):
            yield clip, {"window": clip.window, "vectors": vectors}

    def commit() -> None:
        nonlocal added, windows, last_commit
        inputs = pending.copy()
        pending.clear()  # first, so that Ctrl-C in the middle cannot commit them twice
        if inputs:
            store.commit(folder, [_write(folder, manifest, [rows[one.place][1] for one in inputs], inputs, projector)])
        added += len(inputs)
        windows = 0
        last_commit = time.monotonic()

    def take(finished: list[Finished]) -> None:
        nonlocal windows
        pending.extend(one for one in finished if one.rows)
        windows += sum(len(one.rows) for one in finished)
        if time.monotonic() - last_commit >= COMMIT_SECONDS or windows >= changes.PART_WINDOWS:
            commit()

    try:
        skipped = Job(loaded, [manifest], answers, reading, with_times=False).run(take)
    finally:  # after Ctrl-C too
        commit()
    return added, skipped


def _write(
    folder: Path, manifest: Manifest, keys: list[str], inputs: list[Finished], projector: Projector
) -> store.Entry:
    counts = [len(one.rows) for one in inputs]
    records = [record for one in inputs for record in one.rows]
    table = window_table(manifest, np.repeat([one.place for one in inputs], counts), [row["window"] for row in records])
    table = table.append_column("key", pa.array(np.repeat(keys, counts)))
    table = table.append_column("is_whole", pa.array(np.repeat([one.is_whole for one in inputs], counts)))
    vectors = torch.stack([record["vectors"] for record in records]).split(list(projector.widths.values()), 1)
    return store.write_part(folder, table, dict(zip(projector.widths, vectors, strict=True)))


@contextlib.contextmanager
def _waiting_for_all(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Wait for the other ranks by files: a collective would time out when one has an hour more of video."""
    try:
        yield
    finally:  # after an error too, which the others then meet in their next collective
        (folder / f".done-{ranks.rank}").touch()
    while len(list(folder.glob(".done-*"))) < ranks.world_size:
        time.sleep(POLL_SECONDS)


def _clear_marks(folder: Path) -> None:
    for path in folder.glob(".done-*"):
        path.unlink()


def _finish(folder: Path) -> int:
    _clear_marks(folder)
    changes.merge_small_parts(folder)
    return sum(entry["windows"] for entry in store.read_catalogue(folder)["parts"])
