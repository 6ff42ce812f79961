"""The checksums that state.json keeps of the files beside it: a checkpoint's, or a finished run's weights."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from .errors import WeightsError

STATE_FILE = "state.json"


def crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def find_damage(folder: Path, names: Iterable[str] | None = None) -> str | None:
    """What is wrong with these of the folder's files, or with any that state.json lists."""
    try:
        expected = json.loads((folder / STATE_FILE).read_bytes())["crc32"]
        for name in expected if names is None else names:
            if name in expected and crc32(folder / name) != expected[name]:
                return f"{name} has changed"
    except OSError as error:
        return f"{Path(error.filename or folder).name}: {error.strerror}"
    except (ValueError, KeyError, TypeError):
        return f"{STATE_FILE} cannot be read"
    return None


def verify_weights(folder: Path, names: Iterable[str]) -> None:
    """Raise if these files of ours differ from their checksums. Weights that were saved without any pass."""
    if not (folder / STATE_FILE).exists():
        return
    if damage := find_damage(folder, names):
        raise WeightsError(
            f"{folder} is damaged: {damage}. Name another checkpoint; or, if you changed it yourself, "
            f"copy its weights elsewhere without {STATE_FILE}"
        )
