"""A run's checkpoints: written whole or not at all, verified before use, and pruned."""

import collections
import contextlib
import itertools
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from .. import files
from ..errors import RunError
from ..models.weights import checksums, storage
from ..models.weights.checksums import STATE_FILE

OPTIMIZER_FILE = "optimiser.safetensors"
BEST_LINK = "best"
WEIGHT_FILES = (storage.TENSOR_FILE, storage.TOKENIZER_FILE, storage.CONFIG_FILE)

logger = logging.getLogger("tvlt_fast")


def save(run: Path, model: Any, recipe: dict[str, Any], optimizer: dict[str, Tensor], state: dict[str, Any]) -> Path:
    """`state` holds at least the step; it is stored with each file's checksum."""
    folder = run / storage.CHECKPOINTS / f"step-{state['step']:07}"
    folder.parent.mkdir(exist_ok=True)
    with files.atomically(folder) as partial:
        model.save_pretrained(partial, recipe=recipe)
        storage.save_tensors(optimizer, partial / OPTIMIZER_FILE)
        crc32 = {path.name: checksums.crc32(path) for path in sorted(partial.iterdir())}
        write_state(partial, {"format_version": storage.FORMAT_VERSION, **state, "crc32": crc32})
    return folder


def write_state(folder: Path, state: dict[str, Any]) -> None:
    files.write_text(folder / STATE_FILE, json.dumps(state, indent=2) + "\n")


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / STATE_FILE).read_bytes())


def read_optimizer(folder: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(folder / OPTIMIZER_FILE)


def latest_whole(run: Path) -> Path | None:
    """The newest checkpoint that passes its checksums. Damaged ones after it are set aside, not deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(storage.checkpoints_of(run)):
        if problem := _damage(folder):
            damaged[folder] = problem
            continue
        for path, problem in damaged.items():
            logger.warning("%s is damaged (%s); carrying on from %s", path, problem, folder.name)
            names = (path.with_name(path.name + ".damaged" * times) for times in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        return folder
    if damaged:
        problems = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise RunError(f"every checkpoint in {run} is damaged ({problems}). Restore one, or choose another --out")
    return None


def readable_states(run: Path) -> dict[Path, dict[str, Any]]:
    states = {}
    for folder in storage.checkpoints_of(run):
        with contextlib.suppress(OSError, ValueError):
            states[folder] = read_state(folder)
    return states


def prune(run: Path, keep: int) -> None:
    """Keep the latest few, and the one that validates best, which `best` then links to.

    Scores compare only on the same rows, so each earlier set of validation rows keeps its own best.
    """
    by_set: dict[int, dict[Path, dict[str, Any]]] = collections.defaultdict(dict)
    for folder, state in readable_states(run).items():
        loss = state.get("validation_loss")
        if loss is not None and math.isfinite(loss):
            by_set[state.get("validation_set", 0)][folder] = state
    bests = [_best_of(states) for _, states in sorted(by_set.items())]
    if bests:
        _link_best(run, bests[-1])
    for folder in storage.checkpoints_of(run)[:-keep]:
        has_other_files = bool(set(os.listdir(folder)) - {STATE_FILE, OPTIMIZER_FILE, *WEIGHT_FILES})
        if folder not in bests and not has_other_files:
            # Renamed first, so that a crash leaves no half of a checkpoint under its name.
            files.remove(folder.rename(folder.with_name(f".{folder.name}{files.PARTIAL}")))


def _best_of(states: dict[Path, dict[str, Any]]) -> Path:
    """By the task's metric if all have it, which those from before it was stored do not; then by the loss."""
    all_have_metric = all(state.get("validation_metric") is not None for state in states.values())

    def rank(folder: Path) -> tuple[float, float]:
        state = states[folder]
        return -state["validation_metric"] if all_have_metric else 0.0, state["validation_loss"]

    return min(states, key=rank)


def _link_best(run: Path, best: Path) -> None:
    name = run / BEST_LINK
    is_ours = name.is_symlink() and name.readlink().parent == Path(storage.CHECKPOINTS)
    if is_ours or not os.path.lexists(name):
        link = run / f".{BEST_LINK}{files.PARTIAL}"
        link.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # some network and FAT drives have no links
            link.symlink_to(best.relative_to(run))
            link.replace(name)
            return
    logger.info("The best checkpoint is %s", best)


def clear_partial(run: Path) -> None:
    for path in run.glob(f"{storage.CHECKPOINTS}/.step-*{files.PARTIAL}"):
        files.remove(path)
    for path in run.glob(f"{storage.CHECKPOINTS}/step-*/.{STATE_FILE}{files.PARTIAL}"):
        files.remove(path)


def _damage(folder: Path) -> str | None:
    try:
        state = read_state(folder)
        if state["format_version"] > storage.FORMAT_VERSION:
            raise RunError(f"{folder} has format version {state['format_version']}; upgrade tvlt-fast to resume it")
        if state["step"] != int(folder.name.removeprefix("step-")):
            return f"{STATE_FILE} is of another step"
        return checksums.find_damage(folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
