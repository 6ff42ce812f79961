"""Telling rows apart by what they say. Nothing here changes when the whole folder is moved.

A row's key is the sum of a 64-bit hash of each filled cell. Runs and shards store keys: do not change it.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...batch import Cells
from .manifest import MEMBER_COLUMNS, Manifest
from .tables import ROW

PATH_COLUMNS = ("video", "audio")
# Where a row lies in its shards, and how it was encoded. Repairing them changes these.
STORAGE_COLUMNS = (
    *("shard_offset", "shard_size", "shard_gain", "shard_crc32", "shard_has_sound", "shard_has_picture"),
    *("source_size", *MEMBER_COLUMNS),
)
BATCH_ROWS = 2**18


def content_keys(manifest: Manifest) -> np.ndarray:
    """Hash everything in each row but its paths: its times, labels, text and captions."""
    keys = np.zeros(len(manifest), np.uint64)
    for name in set(manifest.table.column_names) - {ROW, "source_video", *PATH_COLUMNS, *STORAGE_COLUMNS}:
        column = manifest.table[name]
        names_files = name == "captions" and not pa.types.is_nested(column.type)
        keys += _hash_cells(name, _file_names(column) if names_files else column)
    return keys


def paths_of(manifest: Manifest) -> pa.Table:
    audio = manifest.table["audio"] if manifest.has("audio") else pa.nulls(len(manifest))
    return pa.table({"video": manifest.sources, "audio": audio})


def path_keys(paths: pa.Table, folders: bool = True) -> np.ndarray:
    """Hash each row's paths. Without `folders`, only the files' own names count."""
    keys = np.zeros(len(paths), np.uint64)
    for name in PATH_COLUMNS:
        keys += _hash_cells(name, paths[name] if folders else _file_names(paths[name]))
    return keys


def row_keys(manifest: Manifest) -> np.ndarray:
    return number_repeats(content_keys(manifest) + path_keys(paths_of(manifest)))


def distinct_rows(manifest: Manifest) -> tuple[Manifest, np.ndarray]:
    """Keep the first of the rows with equal labels and other cells, and say which of those each row equals.

    Python then reads a few hundred rows of a large set of classes, not millions.
    """
    keys = np.zeros(len(manifest), np.uint64)
    for name in manifest.own_columns:
        keys += _hash_cells(name, manifest.table[name])
    likes = pa.array(keys).dictionary_encode().indices.to_numpy()  # numbered in the order in which they first appear
    is_first = np.diff(np.maximum.accumulate(likes), prepend=-1) > 0
    return manifest.select(is_first), likes


def distinct_cells(manifest: Manifest) -> Iterator[Cells]:
    """Yield the cells of the distinct rows, lazily, so that a task which reads none pays nothing."""
    yield from distinct_rows(manifest)[0].all_cells()


def number_repeats(keys: np.ndarray) -> np.ndarray:
    """Make equal keys distinct, by adding to each how many came before it."""
    in_order = np.sort(keys)  # many times faster than argsort, which only the repeats then need
    repeated = in_order[1:][in_order[1:] == in_order[:-1]]
    places = np.flatnonzero(pc.is_in(keys, pa.array(repeated)))
    order = places[keys[places].argsort(kind="stable")]
    repeats = keys[order]
    numbered = keys.copy()
    numbered[order] += (np.arange(len(order)) - repeats.searchsorted(repeats)).astype(np.uint64)
    return numbered


def fingerprint(keys: np.ndarray) -> str:
    """Sum the keys up in a line that changes with the rows or their order."""
    checksum = hashlib.blake2b(np.ascontiguousarray(keys, "<u8").data, digest_size=8)
    return f"{len(keys)} rows, checksum {checksum.hexdigest()}"


def _file_names(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths.cast(pa.string()), "(?s)^.*/", "")


def _hash_cells(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """0 for an empty cell."""
    prefix = name.encode() + b"\0"
    keys = np.zeros(len(column), np.uint64)
    if column.null_count == len(column):
        return keys
    first = 0
    for batch in pa.table([column], [name]).to_batches(BATCH_ROWS):
        cells = _as_bytes(batch[0]).dictionary_encode()
        digests = [hashlib.blake2b(prefix + value, digest_size=8).digest() for value in cells.dictionary.to_pylist()]
        hashes = np.frombuffer(b"".join(digests) + bytes(8), "<u8")
        keys[first : first + len(batch)] = hashes[cells.indices.fill_null(len(digests)).to_numpy()]
        first += len(batch)
    return keys


def _as_bytes(cells: pa.Array, depth: int = 0) -> pa.Array:
    """Lists and objects are joined by a byte that UTF-8 never has, another for each depth."""
    kind = cells.type
    separator = pa.scalar(bytes([0xFF - depth]), pa.large_binary())
    if pa.types.is_map(kind):
        return _as_bytes(cells.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), depth)
    if pa.types.is_struct(kind):
        names = sorted(field.name for field in kind)
        joined = pa.repeat(separator, len(cells))
        for name in names:
            label = pa.scalar(name.encode(), pa.large_binary())
            value = _as_bytes(pc.struct_field(cells, [name]), depth + 1)
            joined = pc.coalesce(pc.binary_join_element_wise(joined, label, value, separator), joined)
    elif pa.types.is_nested(kind):
        ends = pc.list_value_length(cells).fill_null(0).to_numpy().cumsum()
        items = _as_bytes(cells.flatten(), depth + 1).fill_null(b"")
        joined = pc.binary_join(pa.LargeListArray.from_arrays(np.append(0, ends), items), separator)
    elif "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        return _as_bytes(cells.storage, depth) if hasattr(cells, "storage") else cells.cast(pa.large_binary())
    else:
        return cells.cast(pa.large_string()).cast(pa.large_binary())
    return pc.if_else(cells.is_valid(), joined, None)
