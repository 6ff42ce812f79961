"""The single files that commands write. One replaces only an earlier output of its own kind, and never an input."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import PIL.Image
import PIL.PngImagePlugin

from . import files
from .errors import TvltError

SOFTWARE = "tvlt-fast"


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], inputs: Iterable[str] = ()) -> None:
    """Commands call it before their work too, so that none is wasted."""
    if not path.parent.is_dir() or path.is_dir():
        raise TvltError(f"{path} must be a file in a folder that exists")
    if not os.path.lexists(path):
        return
    if path.is_file():
        if any(os.path.exists(given) and path.samefile(given) for given in map(os.path.expanduser, inputs)):
            raise TvltError(f"{path} is one of the inputs; choose another name")
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile, PIL.Image.DecompressionBombError):
            if path.stat().st_size == 0 or is_ours(path):  # `mktemp` leaves an empty file
                return
    raise TvltError(f"{path} exists, and is not an earlier output of this command; remove it, or choose another name")


def is_submission(path: Path) -> bool:
    with path.open("rb") as file:
        start = b'[{"question_id": '
        if file.read(len(start)) != start:
            return False
    return all(
        isinstance(row, dict) and list(row) == ["question_id", "answer"] for row in json.loads(path.read_bytes())
    )


def write_submission(path: Path, text: str) -> None:
    with _replacing(path, is_submission) as file:
        file.write(text.encode())


def is_picture(path: Path) -> bool:
    with PIL.Image.open(path) as picture:
        return picture.info.get("Software") == SOFTWARE


def write_picture(path: Path, rgb: np.ndarray) -> None:
    notes = PIL.PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    with _replacing(path, is_picture) as file:
        PIL.Image.fromarray(rgb).save(file, "PNG", pnginfo=notes)


def is_embeddings(path: Path, width: int | None = None) -> bool:
    """A .npy file has no room for a mark, so its type and its `width` must do."""
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["files.npy", "embeddings.npy"]
    array = np.lib.format.open_memmap(path, "r")
    return array.dtype == np.float32 and array.ndim == 2 and width in (None, array.shape[1])


def write_embeddings(path: Path, names: list[str], vectors: np.ndarray) -> None:
    with _replacing(path, lambda path: is_embeddings(path, vectors.shape[1])) as file:
        if path.suffix == ".npz":
            np.savez(file, files=names, embeddings=vectors)
        else:
            np.save(file, vectors)


@contextlib.contextmanager
def _replacing(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[IO[bytes]]:
    check_replaceable(path, is_ours)
    with files.reporting(path), files.atomically(path) as partial, partial.open("wb") as file:
        yield file
