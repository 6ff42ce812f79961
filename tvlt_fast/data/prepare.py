"""Writing shards. Each row is first transcoded into a work folder, so an interruption loses only the rows in hand."""

import contextlib
import dataclasses
import itertools
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from .. import files
from ..batch import ClipSettings
from ..errors import DataError, MediaError
from ..media.bridges import Speaker, Transcriber
from ..media.captions import Cue
from ..media.segment import OpenSegment
from ..media.transcode import Layout, transcode
from . import shards
from .manifest import CUES, STORED_COLUMNS, Manifest
from .reader import canvas_of
from .tables import ROW
from .workers import Workers, still_alive

SHARD_BYTES = 2**28
FRAMES_KEPT = 2  # for each one that a clip takes, so that a window can start at twice as many places
WORK, SKIPPED_FILE = ".work", "skipped.jsonl"
TEXT_COLUMNS = ("question", "text")


@dataclasses.dataclass(frozen=True)
class Prepared:
    rows: int
    skipped: list[dict[str, Any]]  # the row, its file, and why


def prepare(
    manifest: Manifest,
    out: str | os.PathLike,
    settings: ClipSettings,
    workers: int,
    report: Callable[[int], None] = lambda rows_done: None,
    shard_bytes: int = SHARD_BYTES,
    speaker: Speaker | None = None,
    transcriber: Transcriber | None = None,
) -> Prepared:
    """What `tvlt-fast prepare` does: write shards for clips of these settings, or carry on writing them.

    A `speaker` replaces each row's sound with its question or text; a `transcriber` its text with what it hears.
    """
    if speaker and not any(map(manifest.has, TEXT_COLUMNS)):
        raise DataError(f"{manifest.name} has no column named {' or '.join(TEXT_COLUMNS)} to speak")
    if manifest.is_prepared:
        raise DataError(f"{manifest.root} is prepared already")
    out, layout = Path(out), Layout(canvas_of(settings), settings.window_samples, FRAMES_KEPT * settings.num_frames)
    plan = {"format_version": shards.FORMAT_VERSION, "source": manifest.fingerprint()}
    plan |= {"window_samples": layout.window_samples, "frames_a_window": layout.frames}
    plan |= {field: getattr(settings, field) for field in shards.FRAME_FIELDS}
    plan |= {"voice": speaker and speaker.name, "recogniser": transcriber and transcriber.name}
    if out.is_dir() and not shards.is_prepared(out) and any(out.glob("[!.]*")):
        raise DataError(f"{out} holds other files; choose an empty or new --out")
    with _writing_to(out), files.exclusively(out, "preparing"):
        _claim(out, plan)
        if not (out / shards.INDEX_FILE).exists():
            pool = Workers(min(workers, len(manifest)))
            _Writer(manifest, out, layout, pool, shard_bytes, speaker, transcriber).run(report)
        files.remove(out / WORK)
        skipped = [json.loads(line) for line in (out / SKIPPED_FILE).read_bytes().splitlines()]
    return Prepared(len(manifest) - len(skipped), skipped)


@contextlib.contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:  # what goes wrong with a source is a MediaError
        raise DataError(
            f"cannot write to {out}: {error.strerror or error}. Once that is mended, the same command carries on"
        ) from error


def _claim(out: Path, plan: dict[str, Any]) -> None:
    if shards.is_prepared(out) and (any(out.glob("*.tar")) or any(out.glob(f"{WORK}/*.json"))):
        stored = shards.read_plan(out)
        if changes := [
            f"{key} was {stored.get(key)} and is now {plan[key]}" for key in plan if stored.get(key) != plan[key]
        ]:
            raise DataError(f"{out} holds other shards: {'; '.join(changes)}. Choose another --out")
    else:
        files.write_text(out / shards.PLAN_FILE, json.dumps(plan, indent=2) + "\n")


@dataclasses.dataclass(frozen=True)
class _Writer:
    manifest: Manifest
    out: Path
    layout: Layout
    workers: Workers
    shard_bytes: int
    speaker: Speaker | None
    transcriber: Transcriber | None

    def run(self, report: Callable[[int], None]) -> None:
        (self.out / WORK).mkdir(exist_ok=True)
        listed = [_entries_in(tar) for tar in self.out.glob("shard-*.tar")]
        packed = {row for table in listed for row in table["row"].to_pylist()}
        names = (path for number in itertools.count() if not (path := self.out / f"shard-{number:06}.tar").exists())
        waiting, waiting_bytes, skipped = [], 0, []
        rows = (row for row in range(len(self.manifest)) if row not in packed)
        report(len(packed))
        for done, (row, error) in enumerate(self.workers.map(self._transcode, rows, in_order=False), len(packed) + 1):
            if error:
                skipped.append({"row": self.manifest.cell(row, ROW), "file": error.path, "reason": error.reason})
            else:
                waiting.append(row)
                waiting_bytes += self._members(row)[0].stat().st_size
            if waiting and (waiting_bytes >= self.shard_bytes or done == len(self.manifest)):
                self._pack(waiting, tar := next(names))
                listed.append(_entries_in(tar))
                waiting, waiting_bytes = [], 0
            report(done)
        skipped.sort(key=lambda each: each["row"])
        if not listed:
            example = f"{skipped[0]['file']}: {skipped[0]['reason']}"
            raise DataError(f"no row of {self.manifest.name} is readable, such as {example}")
        files.write_text(self.out / SKIPPED_FILE, "".join(json.dumps(each) + "\n" for each in skipped))
        self._write_index(pa.concat_tables(listed, promote_options="permissive").sort_by("row"))

    def _members(self, row: int) -> tuple[Path, Path]:
        return self.out / WORK / f"{row:09}.mp4", self.out / WORK / f"{row:09}.json"

    def _transcode(self, row: int) -> tuple[int, MediaError | None]:
        video, record = self._members(row)
        if record.exists():
            return row, None
        wanted = self.manifest.segment(row)
        wanted = dataclasses.replace(wanted, audio=None) if self.speaker else wanted
        try:
            with (
                self.workers.reading(row, wanted.video),
                OpenSegment(wanted) as segment,
                _writing_to(self.out),
                files.atomically(video) as partial,
            ):
                stored = transcode(segment, partial, self.layout, still_alive, self._speech(row))
                cues = self.transcriber.cues(partial, still_alive) if self.transcriber else self._cues(row, segment)
        except MediaError as error:
            return row, error
        source = os.path.relpath(self.manifest.source(row), os.path.realpath(self.manifest.root))
        entry = {"row": row, "source_video": source, "source_start": segment.start}
        entry |= dict(zip(STORED_COLUMNS, dataclasses.astuple(stored), strict=True))
        del entry["shard_offset"]  # known once it is in a shard
        entry["captions"] = None if cues is None else [cue._asdict() for cue in cues]
        with _writing_to(self.out):
            files.write_text(record, json.dumps({"cells": self.manifest.cells(row), "entry": entry}, default=str))
        return row, None

    def _speech(self, row: int) -> np.ndarray | None:
        if self.speaker is None:
            return None
        text = next(filter(None, (self.manifest.cell(row, name) for name in TEXT_COLUMNS)), "")
        if not len(speech := self.speaker.speak(str(text[0] if isinstance(text, list) else text))):
            raise MediaError(self.manifest.segment(row).video, "its row has no text to speak")
        return speech

    def _cues(self, row: int, segment: OpenSegment) -> list[Cue] | None:
        """Those within the segment, on the shard's clock."""
        if self.speaker or (cues := self.manifest.cues(row)) is None:
            return None
        within = (cue for cue in cues if cue.end >= segment.start and cue.start < segment.end)
        return [Cue(cue.start - segment.start, cue.end - segment.start, cue.text) for cue in within]

    def _pack(self, rows: list[int], path: Path) -> None:
        members = [member for row in sorted(rows) for member in self._members(row)]
        with files.atomically(path) as partial, tarfile.open(partial, "w") as tar:
            for member in members:
                header = tarfile.TarInfo(member.name)  # with no owner's name in it
                header.size = member.stat().st_size
                with member.open("rb") as content:
                    tar.addfile(header, content)
        for member in reversed(members):  # a row's record goes first, as it says that the video is there
            member.unlink()

    def _write_index(self, entries: pa.Table) -> None:
        renamed = {name: f"source_{name}" for name in TEXT_COLUMNS if self.transcriber}  # the captions take over
        columns = {
            renamed.get(name, name): self.manifest.table[name].take(entries["row"])
            for name in self.manifest.own_columns
        }
        columns |= {name: entries[name] for name in entries.column_names if name != "row"}
        with files.atomically(self.out / shards.INDEX_FILE) as partial:
            pyarrow.parquet.write_table(pa.table(columns), partial)


def _entries_in(path: Path) -> pa.Table:
    """The shard's rows of the index."""
    try:
        with tarfile.open(path, "r:") as tar:
            members = tar.getmembers()
            entries = [
                json.load(tar.extractfile(record))["entry"] | {"video": path.name, "shard_offset": video.offset_data}  # type: ignore[arg-type]
                for video, record in zip(members[::2], members[1::2], strict=True)
            ]
    except (tarfile.TarError, ValueError, KeyError) as error:
        raise DataError(f"{path} is damaged; delete it, and the same command prepares its rows again") from error
    captions = pa.array([entry.pop("captions") for entry in entries], CUES)
    return pa.Table.from_pylist(entries).append_column("captions", captions)
