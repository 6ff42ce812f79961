"""A SOURCE in object storage. Its tables are copied and read like local ones; its media stay where they are."""

import dataclasses
import fnmatch
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ...media.recent import cache_folder
from ...remote import blocks, copies, store
from .. import datasets
from ..shards import shard_index
from . import archives, contents, tables
from .folder_tables import METADATA_FILES
from .listing import MEDIA_SUFFIXES
from .manifest import MEMBER_COLUMNS, Manifest

PATH_COLUMNS = ("video", "audio", "captions", "boxes_file")


def open_remote(source: str) -> Manifest:
    url = store.checked(source)
    blocks.forget()
    kind = store.kind_of(url)
    if kind is None:
        raise DataError(f"{url} does not exist")
    local = copies.folder_for(url, cache_folder().absolute() / "remote")
    folder = url if kind == "directory" else posixpath.dirname(url)
    manifest = _open_folder(url, local) if kind == "directory" else _open_file(url, local)
    name = manifest.name.replace(str(local), folder)
    return _within_bucket(dataclasses.replace(manifest, name=name, url=folder))


def _open_file(url: str, local: Path) -> Manifest:
    folder, name = posixpath.split(url)
    if name.lower().endswith(MEDIA_SUFFIXES):
        return contents.of_files(url, local, {"video": [name]})
    found = {name: store.info(url)}
    if archives.is_archive(url):
        return archives.read_remote_archives(url, local, folder, found)
    if not name.lower().endswith(tables.SUFFIXES):
        raise DataError(f"{url} is not a folder, a video, a sound, a tar or a manifest ({', '.join(tables.SUFFIXES)})")
    with copies.copied(folder, found, local):
        return _without_members(Manifest.read(local / name, {"video": ("file_name",)}))


def _open_folder(url: str, local: Path) -> Manifest:
    objects = store.listing(url)
    if shard_index.PLAN_FILE in objects:
        own = (shard_index.PLAN_FILE, shard_index.INDEX_FILE, shard_index.VERSION_1_INDEX_FILE)
        with copies.copied(url, {name: objects[name] for name in own if name in objects}, local):
            return shard_index.open_shards(local)
    found = [name for name in objects if name.lower().endswith(contents.SUFFIXES)]
    with copies.named_as(url, local):
        packed = contents.archives_among(local, found, lambda name: store.joined(url, name))
    if packed:
        return archives.read_remote_archives(url, local, url, {name: objects[name] for name in packed})
    with copies.copied(url, {name: objects[name] for name in _tables_among(objects)}, local):
        if published := datasets.recognise(local, lambda mark: _has(mark, objects)):
            raise DataError(
                f"{url} looks like {published[0]}, whose layout is read only from a disk. Run `tvlt-fast prepare` on "
                "a local copy with a URL as --out, or list the files in a manifest"
            )
        return _without_members(contents.read_media(local, found))


def _tables_among(names: Iterable[str]) -> list[str]:
    """Pick the tables that may describe the folder: those near its top, unless they belong to one media file."""
    stems = {posixpath.splitext(name)[0] for name in names if name.lower().endswith(MEDIA_SUFFIXES)}
    return [
        name
        for name in names
        if posixpath.basename(name).lower() in METADATA_FILES
        or (name.lower().endswith((*tables.SUFFIXES, ".json")) and "/" not in name and Path(name).stem not in stems)
        or re.fullmatch(r"(annotations|vcr1annots)/[^/]+\.(csv|jsonl)", name)
    ]


def _has(mark: str, names: Iterable[str]) -> bool:
    pattern = re.compile(f"{fnmatch.translate(mark)}|{fnmatch.translate(mark + '/*')}")
    return any(map(pattern.match, names))


def _without_members(manifest: Manifest) -> Manifest:
    """Drop the columns that only our own index of an archive may have, as they can name a local file."""
    return dataclasses.replace(manifest, table=manifest.table.drop_columns(list(filter(manifest.has, MEMBER_COLUMNS))))


def _within_bucket(manifest: Manifest) -> Manifest:
    """Refuse cells that lead out of the source's bucket, and write its URLs as paths from the source's folder."""
    protocol, _, folder = manifest.url.partition("://")
    bucket = "/".join(folder.split("/")[: 3 if protocol == "hf" else 1])  # datasets/OWNER/NAME

    def from_folder(cell: str) -> str | None:
        is_url = cell.startswith(f"{protocol}://")
        path = cell.removeprefix(f"{protocol}://") if is_url else posixpath.join(folder, cell)
        is_inside = posixpath.normpath(path).startswith(f"{bucket}/") and "://" not in path
        return posixpath.relpath(f"/{path}", f"/{folder}") if is_inside else None

    if manifest.has("folder_frame_rate") and not manifest.is_prepared:
        raise DataError(f"{manifest.name}: folders of frames are read only from a disk; prepare them there first")
    table = manifest.table
    for column in ("video", "captions") if manifest.is_prepared else PATH_COLUMNS:
        if not manifest.has(column) or pa.types.is_nested(table[column].type):
            continue
        cells = manifest.text(column).combine_chunks()
        is_unusual = pc.match_substring_regex(cells, r"^/|^[\w+:]+://|(^|/)\.\./").fill_null(False)
        if column == "captions":  # which may be listed in their cell
            is_unusual = pc.and_not(is_unusual, pc.ends_with(cells, "]").fill_null(False))
        paths = pa.array([from_folder(cell) for cell in cells.filter(is_unusual).to_pylist()], pa.string())
        if len(paths):
            cells = pc.replace_with_mask(cells, is_unusual, paths)
            table = table.set_column(table.schema.get_field_index(column), column, cells)
            # The refused cells are empty by now, so the message cannot quote a signed URL.
            outside = pc.and_(is_unusual, cells.is_null())
            problem = f"is not in {protocol}://{bucket}; give a path from the manifest's folder"
            dataclasses.replace(manifest, table=table).refuse_rows(outside, column, problem)
    return dataclasses.replace(manifest, table=table)
