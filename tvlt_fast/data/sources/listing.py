"""Finds the media in a folder, and names them in text that a table can hold."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...errors import DataError

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
ANIMATION_SUFFIXES = (".apng", ".gif")
AUDIO_SUFFIXES = (
    *(".aac", ".ac3", ".aif", ".aiff", ".au", ".flac", ".m4a"),
    *(".mka", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".wma"),
)
IMAGE_SUFFIXES = (".avif", ".bmp", ".heic", ".heif", ".hif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
MEDIA_SUFFIXES = VIDEO_SUFFIXES + ANIMATION_SUFFIXES + AUDIO_SUFFIXES + IMAGE_SUFFIXES


def files_below(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Yield relative paths, `as_text`. Links are followed, each folder once. Hidden files are left out."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "lost+found")
        prefix = os.path.relpath(parent, folder)
        for name in names:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield as_text(name if prefix == "." else f"{prefix}/{name}")


def as_text(path: str) -> str:
    r"""Write the bytes of a file's name that are not UTF-8 as escapes, such as caf\xe9.mp4."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def path_below(root: Path, text: str) -> str:
    """Undo `as_text`, unless a file has that very name."""
    if "\\x" in text and not os.path.lexists(root / text):
        text = re.sub(r"\\x([89a-f][0-9a-f])", lambda escape: os.fsdecode(bytes.fromhex(escape[1])), text)
    return str(root / text)
