"""Who may write to RUN, and whether it holds this run or another."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from .. import files
from ..errors import RunError
from ..models import weights
from . import checkpoints
from .logs import METRICS_FILE
from .recipes import Recipe

RUN_FILE = "run.json"


def is_finished(run: Path) -> bool:
    return (run / weights.CONFIG_FILE).exists()


def claim(run: Path, recipe: Recipe, data: str) -> Path | None:
    """Record the recipe and the data's fingerprint, or check them against the record. Returns where to resume."""
    metrics = run / METRICS_FILE
    has_metrics = metrics.exists() and metrics.stat().st_size > 0
    has_results = has_metrics or weights.checkpoints_of(run) or is_finished(run) or (run / weights.TENSOR_FILE).exists()
    if has_results:  # a run that failed before its first step leaves nothing worth protecting
        try:
            record = json.loads((run / RUN_FILE).read_bytes())
            changes = recipe.changes_from(record["recipe"])
        except (OSError, ValueError, KeyError) as error:
            raise RunError(f"{run} holds results but no readable {RUN_FILE}; choose another --out") from error
        if record["data"] != data:
            changes.append(f"the data had {record['data']} and now has {data}")
        if changes:
            raise RunError(f"{run} holds another run: {'; '.join(changes)}. Choose another --out, or undo the change")
    if is_finished(run):
        return None
    record = {"format_version": weights.FORMAT_VERSION, "recipe": recipe.fields(), "data": data}
    files.write_text(run / RUN_FILE, json.dumps(record, indent=2) + "\n")
    checkpoints.clear_partial(run)
    return checkpoints.latest_whole(run)


def finish(run: Path, last_checkpoint: Path) -> None:
    """Put the final weights at the top. The configuration comes last, as it marks the run as finished."""
    for name in (weights.TENSOR_FILE, weights.TOKENIZER_FILE, weights.CONFIG_FILE):
        if name != weights.TOKENIZER_FILE or (last_checkpoint / name).exists():
            with files.atomically(run / name) as partial:
                shutil.copyfile(last_checkpoint / name, partial)


@contextlib.contextmanager
def writing_to(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write to {run}: {error.strerror or error}. Earlier checkpoints are intact; "
            "once that is mended, the same command carries on from the last one"
        ) from error
