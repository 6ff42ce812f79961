"""A shard's tar file: packing rows into one, and finding out which of them are still whole."""

import contextlib
import dataclasses
import json
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ... import files
from ...batch import Cells
from ..sources.manifest import CUES
from .shard_segment import block_checksums

Entry = dict[str, Any]  # what the index needs to know of one row

SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")
ENTRIES = pa.schema(
    {
        "member": pa.int64(),  # the number that names the row's two files
        "key": pa.uint64(),  # see fingerprint.py; format version 1 has only `row`
        "row": pa.int64(),
        "caption_error": pa.string(),
        "source_video": pa.string(),
        "source_start": pa.float64(),
        "source_size": pa.int64(),
        "source_crc32": pa.uint32(),  # see source_checksum.py
        "source_has_captions": pa.bool_(),  # whether that covers its caption file
        "video": pa.string(),
        "shard_offset": pa.int64(),
        "shard_size": pa.int64(),
        "shard_seconds": pa.float64(),
        "shard_frame_period": pa.float64(),
        "shard_gain": pa.float64(),
        "shard_has_sound": pa.bool_(),
        "shard_has_picture": pa.bool_(),
        "shard_crc32": pa.list_(pa.uint32()),
        "captions": CUES,
    }
)


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Path
    entries: pa.Table  # of its whole rows
    is_whole: bool


def member_paths(folder: Path, member: int) -> tuple[Path, Path]:
    """Name a row's video and its record, while they wait to be packed."""
    return folder / f"{member:09}.mp4", folder / f"{member:09}.json"


def write_record(folder: Path, member: int, cells: Cells, entry: Entry) -> None:
    """Write a row's record. Call it after the video is written, as it marks the video as whole."""
    video, record = member_paths(folder, member)
    with video.open("rb") as file:
        content = {"cells": cells, "entry": entry | {"shard_crc32": block_checksums(file)}}
    files.write_text(record, json.dumps(content | {"crc32": _checksum(content)}, default=str))


def read_waiting(folder: Path) -> pa.Table:
    """Read the entries of the whole rows that wait in the work folder."""
    entries = []
    for record in sorted(folder.glob("[0-9]*.json")):
        with contextlib.suppress(OSError, ValueError), record.with_suffix(".mp4").open("rb") as video:
            if entry := _verified(record.read_bytes(), video):
                entries.append(entry | {"member": int(record.stem)})
    return pa.Table.from_pylist(entries, ENTRIES)


def pack(folder: Path, members: list[int], path: Path) -> None:
    """Move these rows from the work folder into a new shard."""
    paths = [path for member in sorted(members) for path in member_paths(folder, member)]
    with files.atomically(path) as partial, tarfile.open(partial, "w") as tar:
        for file in paths:
            header = tarfile.TarInfo(file.name)  # with no owner's name in it
            header.size = file.stat().st_size
            with file.open("rb") as content:
                tar.addfile(header, content)
    for file in reversed(paths):  # a row's record goes first
        file.unlink()


def read_shard(path: Path) -> Shard:
    """Read and verify all of a shard."""
    entries = []
    size = 2 * tarfile.BLOCKSIZE  # the archive's end mark
    for tar, video, record in _pairs(path):
        if entry := _verified(_open(tar, record).read(), _open(tar, video)):
            place = {"member": int(video.name.removesuffix(".mp4")), "shard_offset": video.offset_data}
            entries.append(entry | place | {"video": path.name})
            size += sum(
                info.offset_data - info.offset + _padded(info.size, tarfile.BLOCKSIZE) for info in (video, record)
            )
    is_whole = bool(entries) and path.stat().st_size == _padded(size, tarfile.RECORDSIZE)
    return Shard(path, pa.Table.from_pylist(entries, ENTRIES), is_whole)


def salvage(shard: Shard, folder: Path) -> None:
    """Move a damaged shard's whole rows back to the work folder, as their sources may be gone, and remove it."""
    whole = set(shard.entries["shard_offset"].to_pylist())
    for tar, video, record in _pairs(shard.path):
        if video.offset_data in whole:
            for info in (video, record):
                with files.atomically(folder / info.name) as partial, partial.open("wb") as file:
                    shutil.copyfileobj(_open(tar, info), file)
    shard.path.unlink()


def _pairs(path: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo, tarfile.TarInfo]]:
    """Each video with its record. A damaged header costs only its own row."""
    size = path.stat().st_size
    with contextlib.suppress(tarfile.TarError), tarfile.open(path, "r:", ignore_zeros=True) as tar:
        video = None
        for info in tar:
            if not info.isfile() or info.offset_data + info.size > size:
                continue
            if re.fullmatch(r"\d+\.mp4", info.name):
                video = info
            elif video and info.name == video.name.replace(".mp4", ".json"):
                yield tar, video, info


def _open(tar: tarfile.TarFile, info: tarfile.TarInfo) -> IO[bytes]:
    content = tar.extractfile(info)
    assert content is not None
    return content


def _verified(record: bytes, video: IO[bytes]) -> Entry | None:
    """The record's entry, unless either file is damaged. Format version 1 has no checksums."""
    try:
        content = json.loads(record)
        entry = content["entry"]
        if content.keys() == {"cells", "entry"}:
            return entry if "row" in entry else None
        is_whole = content.pop("crc32") == _checksum(content) and entry["shard_crc32"] == block_checksums(video)
    except (ValueError, KeyError, TypeError):
        return None
    return entry if is_whole else None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, default=str).encode())


def _padded(size: int, unit: int) -> int:
    return size + -size % unit
