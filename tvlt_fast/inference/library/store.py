"""An index on disk. docs/reference/search.md has the format.

A part is a table of windows and their vectors, and never changes. index.json lists the parts and is replaced whole,
so a reader, or a writer that is killed, always finds a consistent index.
"""

import contextlib
import functools
import json
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ... import files
from ...errors import DataError
from ...models.weights.storage import save_tensors

FORMAT = "tvlt-fast index"
FORMAT_VERSION = 1
INDEX_FILE = "index.json"
PARTS = "parts"

Catalogue = dict[str, Any]  # what index.json holds
Entry = dict[str, Any]  # a part, as the catalogue lists it


class Damaged(DataError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} is damaged ({problem}); repeat `tvlt-fast index`, which makes that part again")


def is_index(folder: Path) -> bool:
    """Whether a folder is an index, or was one until its index.json was damaged."""
    if not (folder / INDEX_FILE).is_file():
        return False
    return FORMAT.encode() in (folder / INDEX_FILE).read_bytes() or any(folder.glob(f"{PARTS}/*.safetensors"))


def read_catalogue(folder: Path) -> Catalogue:
    try:
        catalogue = json.loads((folder / INDEX_FILE).read_bytes())
        if catalogue["format_version"] > FORMAT_VERSION:
            raise DataError(f"{folder} has format version {catalogue['format_version']}; upgrade tvlt-fast to use it")
        if catalogue.pop("crc32") != _checksum_of(catalogue):
            raise ValueError("its checksum differs")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{folder / INDEX_FILE} is damaged ({error}); restore it, or index into a new folder"
        ) from error
    return catalogue


def write_catalogue(folder: Path, catalogue: Catalogue) -> None:
    catalogue = {"format": FORMAT, "format_version": FORMAT_VERSION} | catalogue
    with files.reporting(folder):
        files.write_text(folder / INDEX_FILE, json.dumps(catalogue | {"crc32": _checksum_of(catalogue)}, indent=1))


def _checksum_of(catalogue: Catalogue) -> int:
    return zlib.crc32(json.dumps(catalogue, sort_keys=True).encode())


def write_part(folder: Path, table: pa.Table, vectors: dict[str, Tensor]) -> Entry:
    """Write a part that no reader sees until it is committed. A vector of zeros stands for a missing modality."""
    name = uuid.uuid4().hex[:16]
    tensors = {kind: rows.half() for kind, rows in vectors.items()}
    tensors |= {f"has_{kind}": rows.any(1) for kind, rows in vectors.items()}
    table_path, vector_path = _paths(folder, name)
    with files.reporting(folder):
        table_path.parent.mkdir(exist_ok=True)
        with files.atomically(table_path) as partial:
            pq.write_table(table, partial, compression="zstd")
        with files.atomically(vector_path) as partial:
            save_tensors(tensors, partial)
    checksums = {"table": zlib.crc32(table_path.read_bytes())} | {key: _crc32(tensors[key]) for key in tensors}
    return {"name": name, "windows": len(table), "crc32": checksums}


def commit(folder: Path, added: Iterable[Entry] = (), removed: Iterable[Entry] = ()) -> None:
    """Swap some parts for others, all at once. Ranks take turns."""
    gone = {entry["name"] for entry in removed}
    with filelock.FileLock(folder / ".commit.lock"):
        catalogue = read_catalogue(folder)
        kept = [entry for entry in catalogue["parts"] if entry["name"] not in gone]
        write_catalogue(folder, catalogue | {"parts": [*kept, *added]})
    for name in gone:  # a reader that has one mapped keeps its copy
        for path in _paths(folder, name):
            path.unlink(missing_ok=True)


def clear_uncommitted(folder: Path, catalogue: Catalogue) -> None:
    listed = {path for entry in catalogue["parts"] for path in _paths(folder, entry["name"])}
    ours = "[0-9a-f]" * 16
    for pattern in (f"{ours}.parquet", f"{ours}.safetensors", f".{ours}.*{files.PARTIAL}"):
        for path in set((folder / PARTS).glob(pattern)) - listed:
            path.unlink()


class Part:
    """A part whose vectors are mapped into memory. Each piece is checked when it is first used."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.entry = entry
        self._table_path, self._vector_path = _paths(folder, entry["name"])
        with _reading(self._table_path):
            self._table_bytes = self._table_path.read_bytes()
        with _reading(self._vector_path):
            self._tensors = safetensors.torch.load_file(self._vector_path)
        self._checked: set[str] = set()

    def __len__(self) -> int:
        return self.entry["windows"]

    def read_table(self) -> pa.Table:
        if zlib.crc32(self._table_bytes) != self.entry["crc32"]["table"]:
            raise Damaged(self._table_path, "its checksum differs")
        return pq.ParquetFile(pa.BufferReader(self._table_bytes)).read(use_threads=False)

    @functools.cached_property
    def places(self) -> pa.Table:
        """Where each window is, without what only `index` needs."""
        return self.read_table().drop_columns(["key", "is_whole"])

    def tensor(self, name: str) -> Tensor:
        if name not in self._checked:
            tensor = self._tensors.get(name)
            if tensor is None or len(tensor) != len(self) or _crc32(tensor) != self.entry["crc32"][name]:
                raise Damaged(self._vector_path, f"the checksum of {name} differs")
            self._checked.add(name)
        return self._tensors[name]

    def check(self) -> None:
        for name in self.entry["crc32"].keys() - {"table"}:
            self.tensor(name)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(path, "it is missing") from error
    except safetensors.SafetensorError as error:
        raise Damaged(path, str(error)) from error


def _paths(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / PARTS / f"{name}.parquet", folder / PARTS / f"{name}.safetensors"


def _crc32(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data)
