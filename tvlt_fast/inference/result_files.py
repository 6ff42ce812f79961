"""The `--out` of `predict` and `embed`, which resumes.

Rows go to OUT.partial.jsonl as they come, each with a note of the job and the input that it is of. Once all are
there, they are put in the order of the inputs, in OUT's own format.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from .. import files, outputs
from ..data.sources.manifest import Manifest
from ..data.sources.source import open_inputs
from ..errors import TvltError
from ..runs.run_folder import OWN_NAMES
from .loading import Source, Weights
from .results import Finished, Job, Record, Results

PARTIAL_SUFFIX = ".partial.jsonl"
NOTE = "resume"  # the key under which a partial row has [job, input, how many rows that input has]

logger = logging.getLogger("tvlt_fast")


def input_files(weights: Weights, sources: Source | Sequence[Source]) -> Iterator[Source]:
    """List every file that a command reads, which its output must not replace."""
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser()
        yield from (path, *(path / name for name in OWN_NAMES), *path.glob("checkpoints/*/*"))
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source).expanduser()
        yield from (path, *path.glob("metadata.*"))
    for manifest in open_inputs(sources):
        yield from (path for row in range(len(manifest)) for path in manifest.segment(row).files())


def to_json(row: Record) -> str:
    return json.dumps(files.json_safe(row), default=np.ndarray.tolist)


def write_results(job: Job, options: Any, out: Path, overwrite: bool) -> Results:
    """Run a job into `out`, or resume it. `options` are whatever else decides its rows."""
    partial = out.with_name(out.name + PARTIAL_SUFFIX)
    reading = job.reading
    job_key = digest([job.loaded.identity, reading.each_window, reading.stride, reading.needs, options])
    keys = [_input_key(job, manifest, row) for manifest in job.manifests for row in range(len(manifest))]
    with _opened(partial) as file:
        rows = _PartialFile(partial, file, job_key)
        spans = rows.resume(keys, overwrite)

        def take(finished: list[Finished]) -> None:
            for one in finished:
                spans[one.place] = rows.append(one, keys[one.place])

        try:
            skipped = job.run(take, done=set(spans))
        except BaseException:
            if spans:
                logger.warning("The rows so far are in %s; repeat the command to resume", partial)
            raise
        if skipped and out.suffix == ".npy":  # its rows would no longer line up with the files
            out = out.with_suffix(".readable.npz")
            logger.warning("As some files were skipped, the rest go to %s, with their names.", out)
        in_order = [spans[place] for place in sorted(spans)]
        count = sum(lines for _offset, lines in in_order)
        if count:
            with outputs.writing(out, overwrite) as whole:
                _convert(rows.read(in_order), count, whole, out.suffix)
        partial.unlink()
    return Results([], skipped, out if count else None)


@contextlib.contextmanager
def _opened(partial: Path) -> Iterator[IO[bytes]]:
    """Open a partial file for this process alone. One that stays empty is removed."""
    with files.reporting(partial):
        file = partial.open("a+b")
    with contextlib.ExitStack() as stack:
        stack.callback(_close_quietly, file)
        files.lock(file, f"writing {partial}")
        try:
            yield file
        finally:
            if partial.exists() and not partial.stat().st_size:
                partial.unlink()


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # a full disk has been reported already
        file.close()


class _PartialFile:
    """An input's rows stand together, so a span, which is an offset and a number of lines, finds them."""

    def __init__(self, path: Path, file: IO[bytes], job_key: str) -> None:
        self._path = path
        self._file = file
        self._job_key = job_key

    def resume(self, keys: list[str], overwrite: bool) -> dict[int, tuple[int, int]]:
        """Find the inputs that are done, by their places, and drop whatever a crash left after the last of them."""
        self._file.seek(0)
        first = self._file.readline()
        if first.endswith(b"\n") and self._note_in(first) is None and not overwrite:
            raise TvltError(
                f"{self._path} was started with other weights or settings; repeat that command to resume it, "
                "or pass --overwrite to start again"
            )
        found = dict(self._whole_inputs())
        spans = {place: found[key] for place, key in enumerate(keys) if key in found}
        if spans:
            logger.info("Resuming: %d of %d inputs are done", len(spans), len(keys))
        return spans

    def _whole_inputs(self) -> Iterator[tuple[str, tuple[int, int]]]:
        self._file.seek(0)
        offset = start = end = lines = 0
        for line in self._file:
            note = self._note_in(line)
            if note is None:
                break
            key, expected = note
            offset += len(line)
            lines += 1
            if lines >= expected:
                if expected:
                    yield key, (start, lines)
                start = end = offset
                lines = 0
        self._file.truncate(end)

    def _note_in(self, line: bytes) -> tuple[str, int] | None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            job_key, key, expected = json.loads(line)[NOTE]
            if job_key == self._job_key and line.endswith(b"\n"):
                return key, expected
        return None

    def append(self, finished: Finished, key: str) -> tuple[int, int]:
        """Write an input's rows. One with a skipped window is noted with 0 rows, so that resuming tries it again."""
        note = {NOTE: [self._job_key, key, len(finished.rows) if finished.is_whole else 0]}
        with files.reporting(self._path):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write("".join(to_json(row | note) + "\n" for row in finished.rows).encode())
            self._file.flush()
        return offset, len(finished.rows)

    def read(self, spans: list[tuple[int, int]]) -> Iterator[Record]:
        for offset, lines in spans:
            self._file.seek(offset)
            for _ in range(lines):
                row = json.loads(self._file.readline())
                del row[NOTE]
                yield row


def _convert(rows: Iterator[Record], count: int, file: IO[bytes], suffix: str) -> None:
    if suffix == ".jsonl":
        file.writelines(f"{to_json(row)}\n".encode() for row in rows)
        return
    vectors = np.empty((count, 0), np.float32)
    described = []
    for number, row in enumerate(rows):
        if number == 0:
            vectors = np.empty((count, len(row["embedding"])), np.float32)
        vectors[number] = row["embedding"]
        described.append((row["file"], row["start"], row["end"]))
    if suffix == ".npy":
        np.save(file, vectors)
    else:
        names, starts, ends = zip(*described, strict=True)
        np.savez(file, files=names, embeddings=vectors, start=starts, end=ends)


def _input_key(job: Job, manifest: Manifest, row: int) -> str:
    """Name an input by its row's cells, and by the sizes and the times of change of its files."""
    segment = manifest.segment(row)
    stamps = [file_stamp(path) for path in segment.files()]
    return digest([job.describe(manifest, row), segment, manifest.cells(row), stamps])


def file_stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def digest(value: Any) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
