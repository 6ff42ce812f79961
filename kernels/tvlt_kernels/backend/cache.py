"""Trial outcomes on disk, one small file each, valid for one GPU, tool chain and version of this library."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch
import triton

from .trial import Choice

logger = logging.getLogger("tvlt_kernels")


@functools.cache
def source_digest(*folders: Path, suffixes: tuple[str, ...] = (".py", ".so")) -> str:
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes)
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def cache_folder(card: str) -> Path:
    """Beside torch's own downloads, so TORCH_HOME and XDG_CACHE_HOME move it."""
    versions = f"torch{torch.__version__}-triton{triton.__version__}"
    name = f"{card}-{versions}-{source_digest(Path(__file__).parents[1])}"
    return Path(torch.hub.get_dir()).parent / "tvlt_kernels" / re.sub(r"[^\w.+-]", "_", name)


def outcome_path(card: str, label: str, is_surveyed: bool) -> Path:
    """Where the outcome of `doctor`'s or `tune`'s trial is kept, or that of a first use."""
    return cache_folder(card) / ("surveyed" if is_surveyed else "first-use") / f"{label}.json"


def forget_first_uses(card: str) -> None:
    for path in (cache_folder(card) / "first-use").glob("*.json"):
        with contextlib.suppress(OSError):
            path.unlink()


def stored(path: Path) -> Choice | None:
    """None if the file is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return Choice.from_json(json.loads(path.read_text()))
    return None


def store(path: Path, choice: Choice) -> None:
    try:
        path.write_text(json.dumps(dataclasses.asdict(choice), indent=2))
    except OSError as error:
        logger.warning("The trial will run again next time, as it could not be saved: %s", error)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this while deciding, so that all processes of a job agree on the outcome."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        yield
