"""The files that commands write. An existing file is replaced only with --overwrite, and an input never."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from . import files
from .errors import TvltError


def check_output(
    name: str | os.PathLike, suffixes: tuple[str, ...], overwrite: bool, inputs: Iterable[str | os.PathLike] = ()
) -> Path:
    """Check that a file may and can be written. Commands call this before their work, so that none is wasted."""
    path = Path(name).expanduser()
    if suffixes and path.suffix not in suffixes:
        raise TvltError(f"{path} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise TvltError(f"{path} must be a file in a folder that exists")
    if path.exists() and any(os.path.exists(given) and path.samefile(given) for given in inputs):
        raise TvltError(f"{path} is one of the inputs; choose another name")
    if os.path.lexists(path) and not overwrite:
        raise TvltError(f"{path} exists; pass --overwrite to replace it, or choose another name")
    with files.reporting(path):
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


@contextlib.contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a file that takes this name only once it is whole."""
    check_output(path, (), overwrite)  # again, as the work may have taken hours
    with files.reporting(path), files.atomically(path) as partial, partial.open("wb") as file:
        yield file
