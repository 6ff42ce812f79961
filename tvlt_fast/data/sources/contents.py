"""What a folder holds, told from the list of its files: archives, or media with or without tables."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...errors import DataError
from . import archives, tables
from .folder_tables import read_folder_tables
from .folders import media_among, named_by_folders, warn_left_out
from .listing import IMAGE_SUFFIXES, MEDIA_SUFFIXES
from .manifest import Manifest

SUFFIXES = (*MEDIA_SUFFIXES, *tables.SUFFIXES, archives.TAR_SUFFIX)
MAX_STRAY_IMAGES = 16

logger = logging.getLogger("tvlt_fast")


def archives_among(folder: Path, found: list[str], path_of: Callable[[str], str | Path]) -> list[str]:
    """List the archives, unless the folder has media of its own. A few images, such as a README's, do not count."""
    media = _ending_in(MEDIA_SUFFIXES, found)
    if len(media) > MAX_STRAY_IMAGES or media != _ending_in(IMAGE_SUFFIXES, media):
        return []
    packed = [name for name in found if archives.is_archive(path_of(name))]
    if packed:
        warn_left_out(folder, media, "an image beside archives")
    return packed


def read_media(folder: Path, found: list[str]) -> Manifest:
    """Give the media their labels and splits, from the folder's tables or else from its subfolders' names."""
    media = _ending_in(MEDIA_SUFFIXES, found)
    if not media:
        raise DataError(f"{folder} holds no videos, sounds or images ({', '.join(MEDIA_SUFFIXES)})")
    found_tables = _ending_in(tables.SUFFIXES, found)
    if by_tables := read_folder_tables(folder, media, found_tables):
        return by_tables
    columns = named_by_folders(folder, media_among(media, folder))
    unread = [path for path in found_tables if "/" not in path and not path.lower().endswith(".txt")]
    if unread and "label" in columns:
        logger.warning("%s: its folders name the classes; to use %s instead, give that as the data", folder, unread[0])
    return of_files(str(folder), folder, columns)


def of_files(name: str, root: Path, columns: dict[str, list]) -> Manifest:
    numbers = np.arange(1, len(columns["video"]) + 1)
    return Manifest(name, root.absolute(), pa.table(columns | {tables.ROW: numbers}))


def _ending_in(suffixes: tuple[str, ...], paths: list[str]) -> list[str]:
    return [path for path in paths if path.lower().endswith(suffixes)]
