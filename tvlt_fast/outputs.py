"""The single files that commands write. One replaces only an earlier output of its own kind, and never an input.

Each carries a mark that readers ignore, as someone else's file may well have the same shape.
"""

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
# JSON and .npy have no comments, so their mark is white space where other writers leave none.
SUBMISSION_END = b"\t \t]\n"
NPY_HEADER_END = b"  }\n"
NPY_HEADER_BYTES = 128  # as NumPy's own for a matrix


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
        file.seek(-len(SUBMISSION_END), os.SEEK_END)
        return file.read() == SUBMISSION_END


def write_submission(path: Path, answers: list[dict[str, Any]]) -> None:
    """A file with these very answers is replaced too, as nothing is lost."""
    text = json.dumps(answers).encode()
    with _replacing(path, lambda path: is_submission(path) or path.read_bytes() == text) as file:
        file.write(text.removesuffix(b"]") + SUBMISSION_END)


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


def is_embeddings(path: Path) -> bool:
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return archive.comment == SOFTWARE.encode()
    with path.open("rb") as file:
        header = file.read(NPY_HEADER_BYTES)
    return header.startswith(np.lib.format.MAGIC_PREFIX) and header.endswith(NPY_HEADER_END)


def write_embeddings(path: Path, rows: list[dict[str, Any]]) -> None:
    vectors = np.stack([row["embedding"] for row in rows])
    with _replacing(path, is_embeddings) as file:
        if path.suffix == ".npz":
            columns = {name: [row[name] for row in rows] for name in ("file", "start", "end")}
            np.savez(file, files=columns["file"], embeddings=vectors, start=columns["start"], end=columns["end"])
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = SOFTWARE.encode()
        else:
            np.save(file, vectors)
            file.seek(0)
            fields = file.read(NPY_HEADER_BYTES).rstrip(b" }\n")
            file.seek(0)
            file.write(fields + NPY_HEADER_END.rjust(NPY_HEADER_BYTES - len(fields)))


@contextlib.contextmanager
def _replacing(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[IO[bytes]]:
    check_replaceable(path, is_ours)
    with files.reporting(path), files.atomically(path) as partial, partial.open("w+b") as file:
        yield file
