"""Finding the media in a folder."""

import os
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
    """Relative paths. Links are followed, each folder once; hidden files, such as macOS's ._ twins, are not."""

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
                yield name if prefix == "." else f"{prefix}/{name}"
