"""Media inside other files: WebDataset's tars, and Parquet with the media's bytes in a column.

A row's file is named ARCHIVE/MEMBER, and the columns in manifest.MEMBER_COLUMNS say where its bytes lie.
"""

import collections
import contextlib
import hashlib
import json
import logging
import os
import re
import tarfile
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, Any

import filelock
import pyarrow as pa
import pyarrow.parquet

from ... import files
from ...errors import DataError
from ...media.recent import cache_folder
from ...remote import blocks, store
from . import tables
from .folders import split_named
from .listing import AUDIO_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, as_text, path_below
from .manifest import ARCHIVE, FILE_COLUMNS, Manifest

TAR_SUFFIX = ".tar"
PARQUET_SUFFIXES = (".parquet", ".pq")
CACHE_VERSION = 1  # raise it when an index changes
TEXT_MEMBERS = {".txt": "text", ".cls": "label"}
# Our column for each field of KEY.json that is read. video2dataset gives all the clips of a video its url.
JSON_FIELDS = {"caption": "text", "url": "group"} | {name: name for name in ("text", "label", "split", "fold", "group")}
UNREADABLE = "#unreadable"
MAX_TEXT_BYTES = 2**24
HEADER_BLOCK_BYTES = 2**17  # of a tar in object storage, so that indexing skips most of each video
USUAL_SUFFIXES = {"video": ".mp4", "image": ".png", "audio": ".wav"}  # for a nameless file; only its content is read
ROWS_AT_ONCE = 16  # of Parquet, each of which may hold a long video

Row = dict[str, Any]

logger = logging.getLogger("tvlt_fast")


def is_archive(path: str | Path) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in PARQUET_SUFFIXES:
        return suffix == TAR_SUFFIX
    try:
        return bool(_media_columns(pyarrow.parquet.read_schema(_for_arrow(path))))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def _for_arrow(path: str | Path) -> Any:
    return blocks.RemoteFile(str(path)) if store.is_url(path) else Path(path)


def read_archives(source: Path, root: Path, names: list[str]) -> Manifest:
    """Join the rows of the archives with these `names` below `root`. A name such as train-0001.tar gives a split."""
    return _joined(str(source), root, {name: _local_index(Path(path_below(root, name)).absolute()) for name in names})


def read_remote_archives(source: str, root: Path, folder: str, found: dict[str, store.Info]) -> Manifest:
    """Do the same for the objects `found` below the URL `folder`, several at a time."""

    def index(name: str) -> tuple[pa.Table, str]:
        url = store.joined(folder, name)
        table, holder = _cached(url, url, repr(tuple(found[name])))
        return table, name if holder == url else holder

    with ThreadPool(blocks.THREADS) as threads:  # which, unlike an executor's, do not hold up Ctrl-C
        return _joined(source, root, dict(zip(found, threads.map(index, found, chunksize=1), strict=True)))


def _joined(source: str, root: Path, indexes: dict[str, tuple[pa.Table, str]]) -> Manifest:
    parts = []
    for name, (index, holder) in indexes.items():
        columns = dict(zip(index.column_names, index.columns, strict=True))
        for column in {"video", "audio"} & columns.keys():
            columns[column] = pa.array(
                [member and f"{name}/{member}" for member in index[column].to_pylist()], pa.string()
            )
        columns[ARCHIVE] = pa.repeat(as_text(holder), len(index))
        if "split" not in columns and (split := _split_of(name)):
            columns["split"] = pa.repeat(split, len(index))
        parts.append(pa.table(columns))
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{source}: its archives give one column different types: {error}") from error
    return Manifest.of(source, root, table)


def _split_of(name: str) -> str | None:
    *folders, file = name.split("/")
    return next(filter(None, map(split_named, [*folders, *re.split(r"[-_.]", file)])), None)


def _local_index(path: Path) -> tuple[pa.Table, str]:
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    return _cached(str(path), os.path.realpath(path), f"{status.st_size} {status.st_ctime_ns}")


def _cached(path: str, real_path: str, version: str) -> tuple[pa.Table, str]:
    """Give an archive's index, which is made once for each `version`, and the file that holds its members."""
    stem = cache_folder() / "archives" / hashlib.sha256(os.fsencode(real_path)).hexdigest()[:32]
    index_file = stem.with_suffix(".parquet")
    is_tar = path.lower().endswith(TAR_SUFFIX)
    unpacked = stem.with_suffix(".bin")
    stamp = f"{CACHE_VERSION} {version}".encode()
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(stem.with_suffix(".lock")):  # every rank opens the data
            index = _stored_index(index_file, stamp) if is_tar or unpacked.exists() else None
            if index is None:
                index = _index_tar(path) if is_tar else _unpack_parquet(path, unpacked)
                index = index.replace_schema_metadata((index.schema.metadata or {}) | {b"stamp": stamp})
                with files.atomically(index_file) as partial:
                    pyarrow.parquet.write_table(index, partial, write_page_checksum=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read, or indexed in {stem.parent}: {error}") from error
    if problem := index.schema.metadata.get(b"problem"):
        logger.warning("%s %s", path, problem.decode())
    return index.replace_schema_metadata(), path if is_tar else str(unpacked)


def _stored_index(path: Path, stamp: bytes) -> pa.Table | None:
    try:
        index = pyarrow.parquet.read_table(path, page_checksum_verification=True)
    except (pa.ArrowException, OSError):
        return None
    return index if (index.schema.metadata or {}).get(b"stamp") == stamp else None


def _index_tar(path: str) -> pa.Table:
    """Make a row of the files that share a key, which is their path up to the first dot of their name."""
    samples: dict[str, Row] = collections.defaultdict(dict)
    size = blocks.size_of(path)
    with blocks.open_binary(path, HEADER_BLOCK_BYTES) as file:
        try:
            tar = tarfile.TarFile(fileobj=file)
        except tarfile.TarError as error:
            raise DataError(f"{path} is not an uncompressed tar file: {error}") from error
        with contextlib.suppress(tarfile.TarError):
            for member in tar:
                key = re.match(r"(?:.*/)?[^./]+", member.name)
                if member.isfile() and key and member.offset_data + member.size <= size:
                    _add_member(samples[key[0]], member, tar)
        file.seek(tar.offset)  # tarfile takes a damaged header for the end, which is really marked by zeros
        is_whole = file.read(2 * tarfile.BLOCKSIZE) == bytes(2 * tarfile.BLOCKSIZE)
    rows = [_with_main_file(row) for row in samples.values() if row.keys() & {"video", "audio"}]
    problems = [] if is_whole else [f"is damaged or cut short, so only its first {len(rows)} samples are read"]
    if bad := [row[UNREADABLE] for row in rows if UNREADABLE in row]:
        problems.append(
            f"has {len(bad)} samples whose text is not UTF-8 or not JSON, such as {bad[0]}; they are left out"
        )
    rows = [row for row in rows if UNREADABLE not in row]
    return pa.table(_columns_of(rows), metadata={"problem": ", and ".join(problems)})


def _columns_of(rows: list[Row]) -> dict[str, Any]:
    names = dict.fromkeys(["video", *(name for row in rows for name in row)])
    return {name: tables.as_column([row.get(name) for row in rows]) for name in names}


def _add_member(row: Row, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
    name = os.path.basename(member.name).lower()
    suffix = os.path.splitext(name)[1]
    if name.startswith("."):
        return
    if suffix in MEDIA_SUFFIXES:
        column = "audio" if suffix in AUDIO_SUFFIXES else "video"
        if column not in row or suffix in VIDEO_SUFFIXES:  # a video comes before its thumbnail
            row |= _member_cells(column, as_text(os.path.normpath(member.name)), member.offset_data, member.size)
    elif (suffix in TEXT_MEMBERS or suffix == ".json") and member.size <= MAX_TEXT_BYTES:
        content = tar.extractfile(member)
        assert content is not None
        try:
            text = content.read().decode("utf-8-sig").strip()
            fields = json.loads(text) if suffix == ".json" else None
        except ValueError:
            row[UNREADABLE] = as_text(member.name)
            return
        if isinstance(fields, dict):
            cells = {ours: fields[name] for name, ours in JSON_FIELDS.items() if fields.get(name) not in (None, "")}
            row |= cells | row  # KEY.txt and KEY.cls come first
        elif suffix in TEXT_MEMBERS and text:
            row[TEXT_MEMBERS[suffix]] = text


def _member_cells(column: str, name: str, offset: int, size: int) -> Row:
    return {column: name, f"#{column}_offset": offset, f"#{column}_size": size}


def _with_main_file(row: Row) -> Row:
    """A sound with no picture takes the place of the video."""
    return row if "video" in row else {name.replace("audio", "video"): cell for name, cell in row.items()}


def _media_columns(schema: pa.Schema) -> dict[str, str]:
    """Map video, image and audio to the columns that hold bytes, bare or as Hugging Face's {bytes, path}."""
    found = {}
    for field in schema:
        kind = field.type
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        if tables.tidy_name(field.name) in FILE_COLUMNS and "binary" in str(kind):
            found[tables.tidy_name(field.name)] = field.name
    return found


def _unpack_parquet(path: str, holder: Path) -> pa.Table:
    """Copy the media out, once: Parquet can give one row's bytes only by decoding its whole group of rows."""
    logger.info("%s: copying its media to %s, once", path, holder.parent)
    parquet = pyarrow.parquet.ParquetFile(_for_arrow(path), buffer_size=2**20)
    media = _media_columns(parquet.schema_arrow)
    rows: list[Row] = []
    with files.atomically(holder) as partial, partial.open("wb") as file:
        for batch in parquet.iter_batches(ROWS_AT_ONCE, columns=list(media.values())):
            for cells in batch.to_pylist():
                rows.append(_copy_row({kind: cells[name] for kind, name in media.items()}, len(rows) + 1, file))
    columns = _columns_of(rows)
    others = parquet.read([name for name in parquet.schema_arrow.names if name not in media.values()])
    for name in others.column_names:
        if tables.tidy_name(name) not in FILE_COLUMNS:
            columns[tables.tidy_name(name)] = _with_class_names(others, name)
    times = {"start", "end"} & columns.keys()  # as a rule, of the recording that a clip was cut from
    problem = "has its media read whole; its start and end are not used" if times else ""
    return pa.table(columns, metadata={"problem": problem}).drop_columns(list(times))


def _copy_row(cells: Row, number: int, file: IO[bytes]) -> Row:
    row: Row = {}
    for kind, cell in cells.items():
        content, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if content is not None:
            name = f"{number}-{os.path.basename(name or kind)}"
            name += "" if name.lower().endswith(MEDIA_SUFFIXES) else USUAL_SUFFIXES[kind]
            row |= _member_cells("audio" if kind == "audio" else "video", name, file.tell(), file.write(content))
    if not row:
        raise ValueError(f"row {number} holds no media; list files by their paths in a manifest instead")
    return _with_main_file(row)


def _with_class_names(table: pa.Table, column: str) -> pa.ChunkedArray | list:
    """Hugging Face stores a ClassLabel as a number, or -1 for none, and the names in the schema."""
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    if feature.get("_type") != "ClassLabel":
        return table[column]
    names = dict(enumerate(feature["names"]))
    cells = table[column].to_pylist()
    return [[names.get(item) for item in cell] if isinstance(cell, list) else names.get(cell) for cell in cells]
