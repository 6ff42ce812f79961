"""Who may write to RUN, and whether it holds this run or another."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import files
from ..data.loading.decoders import Packing, choose_decoder
from ..data.sources import fingerprint, splits
from ..data.sources.manifest import Manifest
from ..data.sources.source import is_sound_only
from ..errors import RunError
from ..models.weights import checksums, storage
from ..models.weights.checksums import STATE_FILE
from ..ranks import Ranks
from ..recipes import defaults
from ..recipes.recipe import Recipe
from ..tasks import TASKS
from . import checkpoints, mending
from .checkpoints import BEST_LINK, WEIGHT_FILES
from .logs import BOARD_FOLDER, METRICS_FILE, SKIPPED_FILE
from .row_record import HELD_OUT_FILE, ROWS_FILE, RowRecord
from .run_record import FORMAT_VERSION, RUN_FILE, known_rows, read_record

OWN_NAMES = (
    *(RUN_FILE, ROWS_FILE, HELD_OUT_FILE, METRICS_FILE, SKIPPED_FILE, BOARD_FOLDER),
    *(storage.CHECKPOINTS, BEST_LINK, STATE_FILE, *WEIGHT_FILES),
)

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run starts, as every rank needs to know it."""

    checkpoint: Path | None
    is_training: np.ndarray  # a flag for each row of the data
    is_validation: np.ndarray
    validation_set: int  # how often the validation rows have changed
    is_finished: bool
    fields: dict[str, Any]  # the recipe's, with those that follow the data


def refuse_foreign(run: Path, data: str | os.PathLike) -> None:
    """Before anything is written. The names that a run uses are its own only beside its own run.json."""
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
        is_room = path.name in (storage.CHECKPOINTS, BOARD_FOLDER) and path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not is_room:
            raise RunError(f"{run} holds {path.name}, and no {RUN_FILE} of ours that claims it; choose another --out")


class RunFolder:
    """The main rank's, while it holds the lock. `claim` only checks; `commit` writes, once nothing else objects."""

    def __init__(self, run: Path, recipe: Recipe, manifest: Manifest) -> None:
        self.run = run
        self.recipe = recipe
        self._manifest = manifest
        self._rows_are_stored = False
        self._decoder = Packing()

    def claim(self, ranks: Ranks, accept_changed_data: bool) -> Start:
        """Also settles `recipe`."""
        record = read_record(self.run)
        finished = _recipe_steps(self.run)
        # A run that failed before its first step leaves nothing worth protecting.
        if record is None or not (finished or storage.checkpoints_of(self.run) or _has_metrics(self.run)):
            self._refuse_foreign_weights()
            self._rows = self._new_rows()
            self._validation_set = 0
            if is_sound_only(self._manifest):
                self.recipe = defaults.for_sound_alone(self.recipe)
            cells = fingerprint.distinct_cells(self._manifest)
            self.recipe = defaults.for_new_run(self.recipe, self._count_training_rows(), cells, ranks.world_size)
            return self._start(None)
        in_force = _steps_in_force(self.run, record)
        stored = record["recipe"]
        self.recipe = defaults.for_resumed_run(self.recipe, stored, in_force)
        self._refuse_other_recipe(stored | {"steps": in_force})
        workers = ranks.loader_workers(self.recipe.training.workers)
        self._rows = self._carried_rows(record, workers, accept_changed_data)
        if self.recipe.training.epochs != stored.get("epochs", 0):
            self.recipe = defaults.with_epochs(self.recipe, self._count_training_rows())
            self._refuse_other_recipe(stored | {"steps": in_force})
        steps = self.recipe.training.steps
        if finished == steps:
            return self._start(None, is_finished=True)
        self._refuse_foreign_weights()
        checkpoints.clear_partial(self.run)
        checkpoint = checkpoints.latest_whole(self.run)
        if finished and checkpoint is None:
            raise RunError(
                f"{self.run} has no checkpoint left to be extended from; start a new run with --init set to it"
            )
        if steps > in_force:
            logger.warning(
                "Extending the run from %d to %d steps; the rate follows the longer schedule", in_force, steps
            )
        return self._start(checkpoint)

    def settle_decoder(self, rows: Manifest, ranks: Ranks) -> Packing:
        """The decoders round differently, so a resumed run keeps what it chose, unless it is asked for another."""
        settings = self.recipe.training
        record = read_record(self.run) or {}
        if "dali" in record and record["recipe"]["decoder"] == settings.decoder and storage.checkpoints_of(self.run):
            self._decoder = Packing(tuple(record["dali"]["codecs"]), record["dali"]["bt709"])
        else:
            workers = ranks.loader_workers(settings.workers)
            self._decoder = choose_decoder(settings.decoder, rows, self.recipe.clips, ranks.device, workers)
        return self._decoder

    def commit(self) -> None:
        record = {"format_version": FORMAT_VERSION, "recipe": self.recipe.fields(), "data": self._rows.fingerprint()}
        record["dali"] = dataclasses.asdict(self._decoder)
        text = json.dumps(record | {"validation_set": self._validation_set}, indent=2) + "\n"
        if not (self.run / RUN_FILE).exists():  # first, as it claims the other names
            files.write_text(self.run / RUN_FILE, text)
        if not self._rows_are_stored:
            self._rows.write(self.run)
        del self._rows  # hundreds of megabytes, for ten million rows
        pa.default_memory_pool().release_unused()
        files.write_text(self.run / RUN_FILE, text)

    def publish(self, checkpoint: Path) -> None:
        """Put the final weights at the top. The configuration comes last, as it marks the run as finished."""
        self._refuse_foreign_weights()
        state = checkpoints.read_state(checkpoint)
        crc32 = {name: state["crc32"][name] for name in WEIGHT_FILES if name in state["crc32"]}
        checkpoints.write_state(self.run, state | {"crc32": crc32})
        for name in crc32:
            with files.atomically(self.run / name) as partial:
                shutil.copyfile(checkpoint / name, partial)

    def unpublish(self, step: int) -> None:
        """Once an extended run has saved a later step, the weights at its top are no longer its latest."""
        if 0 < _recipe_steps(self.run) < step:
            self._refuse_foreign_weights()
            for name in (*reversed(WEIGHT_FILES), STATE_FILE):
                (self.run / name).unlink(missing_ok=True)

    def _count_training_rows(self) -> int:
        return pc.sum(pc.equal(self._rows.present["split"], "train")).as_py()

    def _start(self, checkpoint: Path | None, is_finished: bool = False) -> Start:
        split = self._rows.present["split"]
        is_training = pc.equal(split, "train").to_numpy()
        is_validation = pc.equal(split, "val").to_numpy()
        return Start(checkpoint, is_training, is_validation, self._validation_set, is_finished, self.recipe.fields())

    def _new_rows(self) -> RowRecord:
        settings = self.recipe.training
        videos = splits.real_names(self._manifest)
        classes_of = TASKS[self.recipe.task_name].classes_of
        classes = None
        if settings.stratify and classes_of and not self._manifest.has("split"):
            distinct, likes = fingerprint.distinct_rows(self._manifest)
            found = list(map(classes_of, distinct.all_cells()))
            classes = (found[like] for like in likes)
        split = splits.assign_splits(
            self._manifest,
            videos,
            settings.validation_share,
            settings.seed,
            classes,
            fold=settings.fold,
            group_by=settings.group_by,
        )
        return RowRecord.of(self._manifest, videos, split)

    def _carried_rows(self, record: dict[str, Any], workers: int, accept_changed_data: bool) -> RowRecord:
        self._validation_set = record.get("validation_set", 0)
        brief = RowRecord.read(self.run, ["split", "key"])
        if brief and brief.fingerprint() == fingerprint.fingerprint(fingerprint.row_keys(self._manifest)):
            self._rows_are_stored = True
            return brief
        stored = RowRecord.read(self.run)
        new = self._new_rows()
        old = stored or known_rows(self.run, self._manifest)
        if old is None:
            problem = None if new.fingerprint() == record["data"] else "the run has no record of each row to say how"
        else:
            has_splits = self._manifest.has("split") or self.recipe.training.fold != splits.NO_FOLD
            new = mending.carry_over(old, new, has_splits)
            problem = None
            if stored and not accept_changed_data:  # without one, the checksum has just matched
                unreadable = {str(row.get("file")) for row in files.read_json_lines(self.run / SKIPPED_FILE)}
                problem = mending.objection(old, new, self._manifest, unreadable, workers)
        change = f"the data had {record['data']} and now has {new.fingerprint()}"
        if problem and not accept_changed_data:
            raise RunError(
                f"{self.run} holds another run: {change}, and {problem}. Choose another --out, undo the change, "
                "or pass --accept-changed-data"
            )
        if stored or problem:
            logger.warning("Accepting changed rows: %s", change)
        if problem or (old and old.rows("val")["key"] != new.rows("val")["key"]):
            self._validation_set += 1
        return new

    def _refuse_other_recipe(self, stored: dict[str, Any]) -> None:
        if changes := self.recipe.changes_from(stored):
            raise RunError(
                f"{self.run} holds another run: {'; '.join(changes)}. Choose another --out, or undo the change"
            )

    def _refuse_foreign_weights(self) -> None:
        """Those at the top are the run's own only if it has their checksums."""
        states = list(checkpoints.readable_states(self.run).values())
        if (self.run / STATE_FILE).exists():
            states.append(self._own_state())
        for path in (self.run / name for name in WEIGHT_FILES):
            known = {state.get("crc32", {}).get(path.name) for state in states}
            if os.path.lexists(path) and checksums.crc32(path) not in known:
                raise RunError(f"{path} is not as this run wrote it; move it away, and the same command carries on")

    def _own_state(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError):
            state = checkpoints.read_state(self.run)
            if "crc32" in state:
                return state
        raise RunError(f"{self.run / STATE_FILE} is not this run's; move it away, and the same command carries on")


def _has_metrics(run: Path) -> bool:
    return (run / METRICS_FILE).exists() and (run / METRICS_FILE).stat().st_size > 0


def _recipe_steps(folder: Path) -> int:
    """The length of the run that the weights in this folder are of; 0 if there are none."""
    try:
        return json.loads((folder / storage.CONFIG_FILE).read_bytes())["recipe"]["steps"]
    except (OSError, ValueError, KeyError, TypeError):
        return 0


def _steps_in_force(run: Path, record: dict[str, Any]) -> int:
    """Those of the latest weights, so that an extension which has saved nothing can be taken back."""
    folders = [run, *storage.checkpoints_of(run)[-1:]]
    return max(map(_recipe_steps, folders)) or record["recipe"]["steps"]


def writing_to(run: Path) -> contextlib.AbstractContextManager[None]:
    advice = "Earlier checkpoints are intact; once that is mended, the same command carries on from the last one"
    return files.reporting(run, advice, RunError)
