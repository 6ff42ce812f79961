"""Writing shards. Each row is first transcoded into a work folder, so an interruption loses only the rows in hand."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import files
from ...batch import ClipSettings
from ...errors import DataError, MediaError
from ...media.captions import Cue
from ...media.recent import cache_folder
from ...media.segment import OpenSegment
from ...remote import copies, store
from ..loading.dali_frames import ShardDecoder
from ..loading.decoders import canvas_of
from ..loading.text import own_text
from ..loading.workers import Workers, still_alive
from ..sources.manifest import CUES, STORED_COLUMNS, Manifest
from ..sources.splits import name_below
from ..sources.tables import ROW
from . import shard_files, shard_index
from .remote_shard_folder import RemoteShardFolder
from .shard_folder import ShardFolder, refuse_foreign
from .source_checksum import source_checksum
from .speech import Speaker, Transcriber
from .transcode import ShardLayout, transcode

SHARD_BYTES = 2**28
FRAMES_KEPT = 2  # for each one that a clip takes, so that a window can start at twice as many places
TEXT_COLUMNS = ("question", "text")


@dataclasses.dataclass(frozen=True)
class Prepared:
    rows: int
    skipped: list[dict[str, Any]]  # the row, its file, and why
    caption_errors: list[str]  # of the rows that were kept without their captions


def prepare(
    manifest: Manifest,
    out: str | os.PathLike,
    settings: ClipSettings,
    workers: int,
    report: Callable[[int], None] = lambda rows_done: None,
    shard_bytes: int = SHARD_BYTES,
    speaker: Speaker | None = None,
    transcriber: Transcriber | None = None,
    decoder: str = "pyav",
) -> Prepared:
    """What `tvlt-fast prepare` does: write shards for clips of these settings, or finish and repair them.

    A `speaker` replaces each row's sound with its question or text; a `transcriber` its text with what it hears.
    """
    if speaker and not any(map(manifest.has, TEXT_COLUMNS)):
        raise DataError(f"{manifest.name} has no column named {' or '.join(TEXT_COLUMNS)} to speak")
    if manifest.is_prepared:
        raise DataError(f"{manifest.url or manifest.root} is prepared already")
    layout = ShardLayout(canvas_of(settings), settings.window_samples, FRAMES_KEPT * settings.num_frames)
    plan: dict[str, Any] = {"window_samples": layout.window_samples, "frames_a_window": layout.frames}
    plan |= {field: getattr(settings, field) for field in shard_index.FRAME_FIELDS}
    plan |= {"voice": speaker and speaker.name, "recogniser": transcriber and transcriber.name}
    with _opened(out, manifest, plan) as folder:
        pool = Workers(min(workers, len(manifest)))
        frames = ShardDecoder(decoder, manifest, settings, pool.count)
        return _Writer(manifest, folder, layout, frames, pool, shard_bytes, speaker, transcriber).run(report)


@contextlib.contextmanager
def _opened(out: str | os.PathLike, manifest: Manifest, plan: dict[str, Any]) -> Iterator[ShardFolder]:
    if store.is_url(out):
        url = store.checked(str(out))
        staging = copies.folder_for(url, cache_folder().absolute() / "uploads")
        with _writing_to(staging), copies.named_as(url, staging), files.exclusively(staging, "preparing"):
            yield RemoteShardFolder(url, staging, manifest, plan)
    else:
        folder = Path(out).expanduser()
        with _writing_to(folder):
            refuse_foreign(folder)
            with files.exclusively(folder, "preparing"):
                yield ShardFolder(folder, manifest, plan)


def _writing_to(out: Path) -> contextlib.AbstractContextManager[None]:
    causes = OSError, av.FFmpegError  # what goes wrong with a source is a MediaError
    return files.reporting(out, "Once that is fixed, the same command resumes", DataError, causes)


@dataclasses.dataclass(frozen=True)
class _Writer:
    manifest: Manifest
    folder: ShardFolder
    layout: ShardLayout
    decoder: ShardDecoder
    workers: Workers
    shard_bytes: int
    speaker: Speaker | None
    transcriber: Transcriber | None

    def run(self, report: Callable[[int], None]) -> Prepared:
        waiting = self.folder.take_stock(self.workers)
        packed = self.folder.with_rows(self.folder.packed)
        skipped = []
        members: list[int] = []
        size = 0
        report(len(packed))
        for done, (row, outcome) in enumerate(self._unpacked_rows(packed, waiting), len(packed) + 1):
            if isinstance(outcome, MediaError):
                skipped.append({"row": self.manifest.cell(row, ROW), "file": outcome.path, "reason": outcome.reason})
            else:
                members.append(outcome)
                size += shard_files.member_paths(self.folder.work, outcome)[0].stat().st_size
            if members and (size >= self.shard_bytes or done == len(self.manifest)):
                self.folder.pack(members)
                members = []
                size = 0
            report(done)
        skipped.sort(key=lambda row: row["row"])
        if not self.folder.packed:
            example = f"{skipped[0]['file']}: {skipped[0]['reason']}"
            raise DataError(f"no row of {self.manifest.name} is readable, such as {example}")
        entries, caption_errors = self._retry_captions(self.folder.with_rows(self.folder.packed))
        self.folder.finish(self._index(entries), skipped)
        return Prepared(len(entries), skipped, caption_errors)

    def _unpacked_rows(self, packed: pa.Table, waiting: pa.Table) -> Iterator[tuple[int, int | MediaError]]:
        """Each row that is in no shard, with its member's number once it is in the work folder, or else why not."""
        yield from zip(waiting["row"].to_pylist(), waiting["member"].to_pylist(), strict=True)
        stored = pa.concat_tables([packed, waiting])
        rows = np.setdiff1d(np.arange(len(self.manifest)), stored["row"].to_numpy())
        # A member is named after its row, unless the source has changed and another row has that name.
        taken = stored["member"].to_numpy()
        first = int(taken.max()) + 1 if np.isin(rows, taken).any() else 0

        def write(row: int) -> tuple[int, int | MediaError]:
            try:
                self._transcode(row, first + row)
            except MediaError as error:
                return row, error
            return row, first + row

        yield from self.workers.map(write, map(int, rows), in_order=False)

    def _transcode(self, row: int, member: int) -> None:
        video, _ = shard_files.member_paths(self.folder.work, member)
        wanted = self.manifest.segment(row)
        wanted = dataclasses.replace(wanted, audio=None) if self.speaker else wanted
        with (
            self.workers.reading(row, wanted.video),
            OpenSegment(wanted) as segment,
            _writing_to(self.folder.out),
            files.atomically(video) as partial,
        ):
            stored = transcode(segment, partial, self.layout, self.decoder.frames, still_alive, self._speech(row))
            entry = dict(zip(STORED_COLUMNS, dataclasses.astuple(stored), strict=True))
            del entry["shard_offset"]  # known once it is in a shard
            entry["key"] = int(self.folder.keys[row])
            entry["source_video"] = name_below(self.manifest.url or self.manifest.root, wanted.video)
            entry["source_start"] = segment.start
            entry["source_size"] = segment.picture.size
            entry["shard_has_sound"] = bool(self.speaker or segment.sound)
            entry["shard_has_picture"] = segment.has_picture
            if self.transcriber:
                entry["captions"] = _as_cells(self.transcriber.cues(partial, still_alive))
            elif not self.speaker:
                entry |= self._captions(row, segment.start, segment.end)
            # A bad caption file is tried again in any case, with no new decode.
            entry["source_has_captions"] = not (self.speaker or self.transcriber or "caption_error" in entry)
            entry["source_crc32"] = source_checksum(self.manifest, row, entry["source_has_captions"])
        with _writing_to(self.folder.out):
            shard_files.write_record(self.folder.work, member, self.manifest.cells(row), entry)

    def _speech(self, row: int) -> np.ndarray | None:
        if self.speaker is None:
            return None
        speech = self.speaker.speak(own_text(self.manifest.cells(row), TEXT_COLUMNS) or "")
        if not len(speech):
            raise MediaError(self.manifest.segment(row).video, "its row has no text to speak")
        return speech

    def _captions(self, row: int, start: float, end: float) -> shard_files.Entry:
        """Those within the segment, on the shard's clock. Most recipes read none, so a bad file costs only itself."""
        try:
            cues = self.manifest.cues(row)
        except MediaError as error:
            return {"caption_error": str(error)}
        if cues is None:
            return {}
        within = (cue for cue in cues if cue.end >= start and cue.start < end)
        return {"captions": _as_cells([cue.shifted(-start) for cue in within])}

    def _retry_captions(self, entries: pa.Table) -> tuple[pa.Table, list[str]]:
        """Caption files that have been fixed since their rows were stored reach the index, with no new decode."""
        failed = np.flatnonzero(entries["caption_error"].is_valid().to_numpy())
        retried = []
        for entry in entries.take(failed).select(["row", "source_start", "shard_seconds"]).to_pylist():
            start = entry["source_start"]
            retried.append(self._captions(entry["row"], start, start + entry["shard_seconds"]))
        fixed = pa.array([entry.get("captions") for entry in retried], CUES)
        places = np.arange(len(entries))
        places[failed] = len(entries) + np.arange(len(failed))
        captions = pa.chunked_array([*entries["captions"].chunks, fixed]).take(places)
        errors = [entry["caption_error"] for entry in retried if "caption_error" in entry]
        return entries.drop_columns(["captions"]).append_column("captions", captions), list(dict.fromkeys(errors))

    def _index(self, entries: pa.Table) -> pa.Table:
        renamed = {name: f"source_{name}" for name in TEXT_COLUMNS if self.transcriber}  # the captions take over
        columns = {
            renamed.get(name, name): self.manifest.table[name].take(entries["row"])
            for name in self.manifest.own_columns
        }
        places = entries.drop_columns(["member", "key", "row", "caption_error", "source_crc32", "source_has_captions"])
        if pc.all(places["shard_has_picture"].fill_null(True)).as_py():  # so the index of older shards stays as it is
            places = places.drop_columns(["shard_has_picture"])
        return pa.table(columns | {name: places[name] for name in places.column_names})


def _as_cells(cues: list[Cue]) -> list[dict[str, Any]]:
    return [cue._asdict() for cue in cues]
