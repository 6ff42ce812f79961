"""The checksums that state.json keeps of the files beside it: a checkpoint's, or a finished run's weights."""

import contextlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from ...errors import WeightsError

STATE_FILE = "state.json"


def crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def find_damage(folder: Path, names: Iterable[str] | None = None, state: Path | None = None) -> str | None:
    """What is wrong with these of the folder's files, or with any that its `state` lists, by default state.json."""
    try:
        expected = json.loads((state or folder / STATE_FILE).read_bytes())["crc32"]
        for name in expected if names is None else names:
            if name in expected and crc32(folder / name) != expected[name]:
                return f"{name} has changed"
    except OSError as error:
        return f"{Path(error.filename or folder).name}: {error.strerror}"
    except (ValueError, KeyError, TypeError):
        return f"{STATE_FILE} cannot be read"
    return None


def _state_of(folder: Path) -> Path:
    """A run that finished in format version 1 has none at its top, but its weights are its last checkpoint's."""
    if not (folder / STATE_FILE).exists():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((folder / "run.json").read_bytes())
            if record["format_version"] == 1:
                return folder / f"checkpoints/step-{record['recipe']['steps']:07}" / STATE_FILE
    return folder / STATE_FILE


def verify_weights(folder: Path, names: Iterable[str]) -> None:
    """Raise if these files of ours differ from their checksums. Weights that were saved without any pass."""
    state = _state_of(folder)
    if state.exists() and (damage := find_damage(folder, names, state)):
        raise WeightsError(
            f"{folder} is damaged: {damage}. Name another checkpoint; or, if you changed it yourself, "
            f"copy its weights elsewhere without {STATE_FILE}"
        )
