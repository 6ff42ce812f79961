"""A run's checkpoints: written whole or not at all, and verified before use."""

import contextlib
import itertools
import json
import logging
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
WEIGHT_FILES = (storage.TENSOR_FILE, storage.TOKENIZER_FILE, storage.CONFIG_FILE)

logger = logging.getLogger("tvlt_fast")


def folder_of(run: Path, step: int) -> Path:
    return run / storage.CHECKPOINTS / f"step-{step:07}"


def save(run: Path, model: Any, recipe: dict[str, Any], optimizer: dict[str, Tensor], state: dict[str, Any]) -> Path:
    """Write a checkpoint. `state` holds at least the step, and is stored with each file's checksum."""
    folder = folder_of(run, state["step"])
    folder.parent.mkdir(exist_ok=True)
    with files.atomically(folder) as partial:
        model.save_pretrained(partial, card=False, recipe=recipe)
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


def load_weights(model: Any, folder: Path) -> None:
    """Load a checkpoint's weights, or a finished run's, into the model that it was saved from."""
    checksums.verify_weights(folder, (storage.TENSOR_FILE, storage.CONFIG_FILE))
    try:
        model.load_state_dict(safetensors.torch.load_file(folder / storage.TENSOR_FILE))
    except RuntimeError as error:
        raise RunError(f"{folder} holds another model than the one given; choose another out") from error


def latest_whole(run: Path) -> Path | None:
    """Return the newest checkpoint that passes its checksums. Damaged ones after it are set aside, not deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(storage.checkpoints_of(run)):
        if problem := _damage(folder):
            damaged[folder] = problem
            continue
        for path, problem in damaged.items():
            logger.warning("%s is damaged (%s); resuming from %s", path, problem, folder.name)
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


def remove(folder: Path) -> None:
    """Delete a checkpoint, unless the user has added a file to it."""
    if set(os.listdir(folder)) <= {STATE_FILE, OPTIMIZER_FILE, *WEIGHT_FILES}:
        # Renamed first, so that a crash leaves no half of a checkpoint under its name.
        files.remove(folder.rename(folder.with_name(f".{folder.name}{files.PARTIAL}")))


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
