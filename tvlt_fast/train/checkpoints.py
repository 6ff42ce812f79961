"""A run's checkpoints: written whole or not at all, verified before use, and pruned."""

import json
import logging
import math
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from .. import files
from ..errors import RunError
from ..models import weights

STATE_FILE, OPTIMISER_FILE = "state.json", "optimiser.safetensors"

logger = logging.getLogger("tvlt_fast")


def save(run: Path, model: Any, recipe: dict[str, Any], optimiser: dict[str, Tensor], state: dict[str, Any]) -> Path:
    """`state` holds at least the step; it is stored with each file's checksum."""
    folder = run / weights.CHECKPOINTS / f"step-{state['step']:07}"
    folder.parent.mkdir(exist_ok=True)
    with files.atomically(folder) as partial:
        model.save_pretrained(partial, recipe=recipe)
        weights.save_tensors(optimiser, partial / OPTIMISER_FILE)
        checksums = {path.name: _checksum(path) for path in sorted(partial.iterdir())}
        document = {"format_version": weights.FORMAT_VERSION, **state, "crc32": checksums}
        (partial / STATE_FILE).write_text(json.dumps(document, indent=2) + "\n")
    return folder


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / STATE_FILE).read_bytes())


def read_optimiser(folder: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(folder / OPTIMISER_FILE)


def latest_whole(run: Path) -> Path | None:
    """The newest checkpoint that passes its checksums. Damaged ones after it are set aside, not deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(weights.checkpoints_of(run)):
        if problem := _damage(folder):
            damaged[folder] = problem
            continue
        for path, problem in damaged.items():
            logger.warning("%s is damaged (%s); carrying on from %s", path, problem, folder.name)
            files.remove(aside := path.with_name(f"{path.name}.damaged"))
            path.rename(aside)
        return folder
    if damaged:
        problems = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise RunError(f"every checkpoint in {run} is damaged ({problems}). Restore one, or choose another --out")
    return None


def prune(run: Path, keep: int) -> None:
    """Keep the latest few, and the one with the lowest validation loss, which `best` then links to."""
    folders, losses = weights.checkpoints_of(run), {}
    for folder in folders:
        try:
            losses[folder] = read_state(folder)["validation_loss"]
        except (OSError, ValueError, KeyError):
            continue
    scored = {folder: loss for folder, loss in losses.items() if loss is not None and math.isfinite(loss)}
    best = min(scored, key=scored.__getitem__, default=None)
    if best is not None:
        link = run / f".best{files.PARTIAL}"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(best.relative_to(run))
            link.replace(run / "best")
        except OSError:  # some network and FAT drives have no links
            logger.info("The best checkpoint is %s", best)
    for folder in folders[:-keep]:
        if folder != best:  # renamed first, so that a crash leaves no half of a checkpoint under its name
            files.remove(folder.rename(folder.with_name(f".{folder.name}{files.PARTIAL}")))


def clear_partial(run: Path) -> None:
    for path in run.glob(f"{weights.CHECKPOINTS}/.step-*{files.PARTIAL}"):
        files.remove(path)


def _damage(folder: Path) -> str | None:
    try:
        state = read_state(folder)
        if state["format_version"] > weights.FORMAT_VERSION:
            raise RunError(f"{folder} has format version {state['format_version']}; upgrade tvlt-fast to resume it")
        if state["step"] != int(folder.name.removeprefix("step-")):
            return f"{STATE_FILE} is of another step"
        return next(
            (f"{name} has changed" for name, crc in state["crc32"].items() if _checksum(folder / name) != crc), None
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
