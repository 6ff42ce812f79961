"""Which files in RUN are the run's own, and the final weights at its top."""

import contextlib
import dataclasses
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from .. import files
from ..errors import RunError
from ..models.weights import checksums, storage
from ..models.weights.checksums import STATE_FILE
from ..ranks import Ranks
from ..remote import store
from . import checkpoints
from .best import BEST_LINK
from .checkpoints import WEIGHT_FILES
from .logs import BOARD_FOLDER, METRICS_FILE, SKIPPED_FILE
from .row_record import HELD_OUT_FILE, ROWS_FILE, RowRecord
from .run_record import RUN_FILE, read_record

OWN_NAMES = (
    *(RUN_FILE, ROWS_FILE, HELD_OUT_FILE, METRICS_FILE, SKIPPED_FILE, BOARD_FOLDER),
    *(storage.CHECKPOINTS, BEST_LINK, STATE_FILE, *WEIGHT_FILES),
)


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a finished run ended."""

    steps: int  # that its recipe asked for
    step: int  # the last that it took, which is lower if its patience ran out
    patience: int = 0


def writing_to(run: Path) -> contextlib.AbstractContextManager[None]:
    advice = "Earlier checkpoints are intact; once that is fixed, the same command resumes from the last one"
    return files.reporting(run, advice, RunError)


def refuse_foreign(run: Path, data: str | os.PathLike) -> None:
    """Refuse a folder that holds the data, or files with our names and no run.json of ours."""
    if run.parts and run.parts[0] in [f"{protocol}:" for protocol in store.LIBRARIES]:
        raise RunError("a run cannot be written to object storage; give --out a folder, and copy it there afterwards")
    inputs = Path(data).expanduser().resolve()
    if inputs == run.resolve() or any(inputs.is_relative_to((run / name).resolve()) for name in OWN_NAMES):
        raise RunError(f"--out {run} would write over or among the data, {data}; choose another --out")
    if run.is_file():
        raise RunError(f"{run} is a file; --out must be a folder")
    record = read_record(run)
    names: tuple[str, ...] = OWN_NAMES if record is None else ()
    if record and record["format_version"] == 1 and RowRecord.read(run) is None:
        names = ROWS_FILE, HELD_OUT_FILE  # which that version did not write
    for path in (run / name for name in names):
        is_empty = path.name in (storage.CHECKPOINTS, BOARD_FOLDER) and path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not is_empty:
            raise RunError(f"{run} holds {path.name}, and no {RUN_FILE} of ours that claims it; choose another --out")


def refuse_foreign_weights(run: Path) -> None:
    """Refuse weights at the top of the folder unless the run has their checksums."""
    states = list(checkpoints.readable_states(run).values())
    if (run / STATE_FILE).exists():
        states.append(_own_state(run))
    for path in (run / name for name in WEIGHT_FILES):
        known = {state.get("crc32", {}).get(path.name) for state in states}
        if os.path.lexists(path) and checksums.crc32(path) not in known:
            raise RunError(f"{path} is not as this run wrote it; move it away, and the same command resumes")


def refuse_unshared(run: Path, ranks: Ranks) -> None:
    """Check that every rank sees a file that the main one has just written, as all must read its checkpoints."""

    def write_marker() -> str:
        name = f".{uuid.uuid4().hex}{files.PARTIAL}"
        with writing_to(run):
            (run / name).touch()
        return name

    if ranks.world_size > 1:
        marker = run / ranks.on_main(write_marker)
        blind = ranks.first_to_differ(marker.exists())
        if ranks.is_main:
            marker.unlink()
        if blind:
            raise RunError(f"{blind} does not see rank 0's {run}; put --out on a file system that all nodes share")


def publish(run: Path, checkpoint: Path, ending: Ending) -> None:
    """Copy a checkpoint's weights to the top. The configuration comes last, as it marks the run as finished."""
    unpublish(run)
    state = checkpoints.read_state(checkpoint)
    crc32 = {name: state["crc32"][name] for name in WEIGHT_FILES if name in state["crc32"]}
    checkpoints.write_state(run, state | {"crc32": crc32, "ending": dataclasses.asdict(ending)})
    for name in crc32:
        with files.atomically(run / name) as partial:
            shutil.copyfile(checkpoint / name, partial)


def unpublish(run: Path) -> None:
    refuse_foreign_weights(run)
    for name in (*reversed(WEIGHT_FILES), STATE_FILE):
        (run / name).unlink(missing_ok=True)


def read_ending(run: Path) -> Ending | None:
    """Return None unless the run has finished."""
    steps = recipe_steps(run)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # before 0.3.0, none was stored
        return Ending(**checkpoints.read_state(run)["ending"]) if steps else None
    return Ending(steps, steps) if steps else None


def recipe_steps(folder: Path) -> int:
    """Return the length of the run that wrote the weights in this folder; 0 if there are none."""
    try:
        return json.loads((folder / storage.CONFIG_FILE).read_bytes())["recipe"]["steps"]
    except (OSError, ValueError, KeyError, TypeError):
        return 0


def _own_state(run: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        state = checkpoints.read_state(run)
        if "crc32" in state:
            return state
    raise RunError(f"{run / STATE_FILE} is not this run's; move it away, and the same command resumes")
