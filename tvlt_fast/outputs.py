"""The single files that commands write. One replaces only an earlier output of its own kind, and never an input."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import PIL.PngImagePlugin

from . import files
from .errors import TvltError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SOFTWARE = "tvlt-fast"
NPZ_MEMBERS = ["files.npy", "embeddings.npy", "start.npy", "end.npy"]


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


def write_figure(path: Path, figure: "Figure") -> None:
    with _replacing(path, is_picture) as file:
        figure.savefig(file, format="png", dpi=100, metadata={"Software": SOFTWARE})


def is_embeddings(path: Path, width: int | None = None) -> bool:
    """A .npy file has no room for a mark, so its type and its `width` must do."""
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        return names in (NPZ_MEMBERS, NPZ_MEMBERS[:2])  # older ones have no times
    array = np.lib.format.open_memmap(path, "r")
    return array.dtype == np.float32 and array.ndim == 2 and width in (None, array.shape[1])


def write_embeddings(path: Path, rows: list[dict[str, Any]]) -> None:
    vectors = np.stack([row["embedding"] for row in rows])
    with _replacing(path, lambda path: is_embeddings(path, vectors.shape[1])) as file:
        if path.suffix == ".npz":
            columns = {name: [row[name] for row in rows] for name in ("file", "start", "end")}
            np.savez(file, files=columns["file"], embeddings=vectors, start=columns["start"], end=columns["end"])
        else:
            np.save(file, vectors)


@contextlib.contextmanager
def _replacing(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[IO[bytes]]:
    check_replaceable(path, is_ours)
    with files.reporting(path), files.atomically(path) as partial, partial.open("wb") as file:
        yield file
