"""What a run remembers of its rows: which it trains on, which it holds out, and enough to know each again."""

import dataclasses
import json
import os
import stat
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from .. import files
from ..data.sources import fingerprint, splits, version_1
from ..data.sources.manifest import Manifest
from ..data.sources.tables import ROW
from ..errors import DataError
from ..ranks import Ranks

ROWS_FILE = "rows.parquet"
HELD_OUT_FILE = "held_out.jsonl"
FORMERLY_TRAINED = "former"  # the split of a row that was trained on, and has since left the data
FORMERLY_HELD_OUT = "former val"
SIZED_VIDEOS = 100_000  # more would be slow on a network drive
METADATA_KEY = b"tvlt-fast"
GROUP_ROWS = 2**18  # that are written at a time
VIDEO_COLUMNS = {"real_path": pa.large_binary(), "real_name": pa.large_string(), "size": pa.int64()}
COLUMNS = {
    "row": pa.int64(),
    "split": pa.string(),
    "video": pa.large_string(),
    "audio": pa.large_string(),
    "start": pa.float64(),
    "end": pa.float64(),
    "content_key": pa.uint64(),
    "key": pa.uint64(),
    **VIDEO_COLUMNS,
}
SCHEMA = pa.schema(COLUMNS)


@dataclasses.dataclass(frozen=True)
class RowRecord:
    """`table` has a row for each of the data's, in order, and then those that have left it.

    Spelled out, ten million rows take gigabytes. So its columns may be dictionaries, and `rows` gives plain ones.
    """

    table: pa.Table
    root: str

    @classmethod
    def of(cls, manifest: Manifest, videos: pa.DictionaryArray, split: pa.Array) -> Self:
        paths = fingerprint.paths_of(manifest)
        content = fingerprint.content_keys(manifest)
        no_times = pa.nulls(len(manifest))
        columns = {"row": manifest.table[ROW], "split": split, "video": paths["video"], "audio": paths["audio"]}
        columns |= {name: manifest.table[name] if manifest.has(name) else no_times for name in ("start", "end")}
        if manifest.is_prepared:
            columns["start"] = manifest.table["source_start"]
            columns["end"] = pc.add(columns["start"], manifest.table["shard_seconds"])
        columns |= {"content_key": content, "key": fingerprint.number_repeats(content + fingerprint.path_keys(paths))}
        columns |= identify_videos(manifest, videos)
        return cls(pa.table(columns), manifest.url or os.path.realpath(manifest.root))

    @classmethod
    def of_version_1(cls, manifest: Manifest, checksum: str, share: float, seed: int) -> Self | None:
        """Return what a run of format version 1 would have recorded, if this is its data."""
        then = version_1.recognise(manifest, checksum)
        if then is None:
            return None
        if then.has("split"):
            split = then.table["split"].combine_chunks()
        else:  # it knew a video by its path as written
            split = splits.assign_splits(then, then.sources.combine_chunks().dictionary_encode(), share, seed)
        return cls.of(then, splits.real_names(then), split)

    @classmethod
    def read(cls, run: Path, columns: list[str] | None = None) -> Self | None:
        try:
            table = pyarrow.parquet.read_table(run / ROWS_FILE, columns=columns, page_checksum_verification=True)
            return cls(table.replace_schema_metadata(), json.loads(table.schema.metadata[METADATA_KEY])["root"])
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, run: Path) -> None:
        held_out = self.rows("val").select(["row", "video", "audio", "start", "end"]).to_pylist()
        filled = ({name: cell for name, cell in row.items() if cell is not None} for row in held_out)
        files.write_text(run / HELD_OUT_FILE, files.json_lines(filled))
        schema = SCHEMA.with_metadata({METADATA_KEY: json.dumps({"root": self.root})})
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        with (
            files.atomically(run / ROWS_FILE) as partial,
            pyarrow.parquet.ParquetWriter(partial, schema, write_page_checksum=True, **options) as writer,
        ):
            for first in range(0, len(self.table), GROUP_ROWS):
                writer.write_table(self.table.slice(first, GROUP_ROWS).cast(schema))

    def rows(self, *of_splits: str) -> pa.Table:
        return self.table.filter(pc.is_in(self.table["split"], pa.array(of_splits))).cast(SCHEMA)

    @property
    def trained(self) -> pa.Table:
        return self.rows("train", FORMERLY_TRAINED)

    @property
    def present(self) -> pa.Table:
        former = pc.sum(pc.is_in(self.table["split"], pa.array([FORMERLY_TRAINED, FORMERLY_HELD_OUT]))).as_py()
        return self.table.slice(0, len(self.table) - former)

    def fingerprint(self) -> str:
        return fingerprint.fingerprint(self.present["key"].to_numpy())


def refuse_unequal_data(manifest: Manifest, ranks: Ranks) -> None:
    """Check that every rank has read the same rows. Their folders may be mounted in different places."""
    if ranks.world_size > 1:
        keys = fingerprint.content_keys(manifest) + fingerprint.path_keys(fingerprint.paths_of(manifest), folders=False)
        if other := ranks.first_to_differ(fingerprint.fingerprint(keys)):
            raise DataError(
                f"{other} reads other files, labels or splits from {manifest.name} than rank 0; "
                "give every node the same data"
            )


def identify_videos(manifest: Manifest, videos: pa.DictionaryArray) -> dict[str, pa.Array]:
    """Return, for each row, the columns that `shares_video_with` compares."""
    root = os.path.realpath(manifest.root)
    paths = splits.with_folders(videos.dictionary, lambda folder: os.path.normpath(os.path.join(root, folder)))
    if manifest.has("source_size"):
        sizes = manifest.table["source_size"]
    else:
        known = [] if manifest.is_prepared else [_size(path) for path in paths[:SIZED_VIDEOS].to_pylist()]
        by_video = pa.concat_arrays([pa.array(known, pa.int64()), pa.nulls(len(paths) - len(known), pa.int64())])
        sizes = pa.DictionaryArray.from_arrays(videos.indices, by_video)
    return {"real_path": pa.DictionaryArray.from_arrays(videos.indices, paths), "real_name": videos, "size": sizes}


def shares_video_with(rows: pa.Table, others: pa.Table) -> np.ndarray:
    """Flag the `rows` whose video is one of the `others`'.

    That is the same file, or one with the same name in its own data's folder and the same size, as it has after
    the data is moved, copied or prepared.
    """
    rows, others = (table.select(list(VIDEO_COLUMNS)).cast(pa.schema(VIDEO_COLUMNS)) for table in (rows, others))
    same_file = pc.is_in(rows["real_path"], others["real_path"])
    sized = pc.is_in(_name_and_size(rows), _name_and_size(others), skip_nulls=True)
    ours_unsized = pc.and_(pc.is_null(rows["size"]), pc.is_in(rows["real_name"], others["real_name"]))
    theirs_unsized = pc.is_in(rows["real_name"], others["real_name"].filter(pc.is_null(others["size"])))
    return np.logical_or.reduce([flags.to_numpy() for flags in (same_file, sized, ours_unsized, theirs_unsized)])


def _name_and_size(rows: pa.Table) -> pa.ChunkedArray:
    size = rows["size"].cast(pa.large_string())
    return pc.binary_join_element_wise(rows["real_name"], size, pa.scalar("/", pa.large_string()))


def _size(path: bytes) -> int | None:
    """Return None for a folder of frames, which is then known by its name alone."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return None if stat.S_ISDIR(status.st_mode) else status.st_size
