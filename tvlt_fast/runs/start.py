"""Whether RUN holds this run, another or none, and so where training starts."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import files
from ..data.loading.decoders import DaliCodecs, choose_decoder
from ..data.sources import fingerprint, splits
from ..data.sources.groups import group_names
from ..data.sources.manifest import Manifest
from ..data.sources.source import is_sound_only
from ..errors import RunError
from ..models.weights import storage
from ..ranks import Ranks
from ..recipes import defaults
from ..recipes.recipe import Recipe
from ..tasks import TASKS
from . import changed_data, checkpoints, run_folder
from .logs import METRICS_FILE, unreadable_files
from .row_record import RowRecord
from .run_folder import Ending
from .run_record import FORMAT_VERSION, RUN_FILE, known_rows, read_record

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run starts, as every rank needs to know it."""

    checkpoint: Path | None
    is_training: np.ndarray  # a flag for each row of the data
    is_validation: np.ndarray
    validation_set: int  # how often the validation rows have changed
    ending: Ending | None  # if the run has finished, and there is nothing to do
    fields: dict[str, Any]  # the recipe's, with those that follow the data


class RunStarter:
    """The main rank uses this while it holds the folder's lock. Only `commit` writes, once nothing else can refuse."""

    def __init__(self, run: Path, recipe: Recipe, manifest: Manifest) -> None:
        self.run = run
        self._recipe = recipe
        self._manifest = manifest
        self._rows_are_stored = False
        self._validation_set = 0
        self._decoder = DaliCodecs()

    def find_start(self, ranks: Ranks, accept_changed_data: bool) -> Start:
        record = read_record(self.run)
        ending = run_folder.read_ending(self.run)
        # A run that failed before its first step leaves nothing worth protecting.
        if record and (ending or storage.checkpoints_of(self.run) or _has_metrics(self.run)):
            return self._resume(record, ending, accept_changed_data)
        run_folder.refuse_foreign_weights(self.run)
        self._rows = self._split_rows()
        if is_sound_only(self._manifest):
            self._recipe = defaults.for_sound_alone(self._recipe)
        cells = fingerprint.distinct_cells(self._manifest)
        self._recipe = defaults.for_new_run(self._recipe, self._count_training_rows(), cells, ranks.world_size)
        return self._start()

    def choose_decoder(self, rows: Manifest, ranks: Ranks) -> DaliCodecs:
        """Keep a resumed run's decoder, as the decoders round differently, unless it is asked for another."""
        settings = self._recipe.training
        record = read_record(self.run) or {}
        if "dali" in record and record["recipe"]["decoder"] == settings.decoder and storage.checkpoints_of(self.run):
            self._decoder = DaliCodecs(tuple(record["dali"]["codecs"]), record["dali"]["bt709"])
        else:
            workers = ranks.loader_workers(settings.workers)
            self._decoder = choose_decoder(settings.decoder, rows, self._recipe.clips, ranks.device, workers)
        return self._decoder

    def commit(self) -> None:
        """Write run.json and the record of the rows."""
        record = {"format_version": FORMAT_VERSION, "recipe": self._recipe.fields(), "data": self._rows.fingerprint()}
        record["dali"] = dataclasses.asdict(self._decoder)
        text = json.dumps(record | {"validation_set": self._validation_set}, indent=2) + "\n"
        if not (self.run / RUN_FILE).exists():  # first, as it claims the other names
            files.write_text(self.run / RUN_FILE, text)
        if not self._rows_are_stored:
            self._rows.write(self.run)
        del self._rows  # hundreds of megabytes, for ten million rows
        pa.default_memory_pool().release_unused()
        files.write_text(self.run / RUN_FILE, text)

    def _resume(self, record: dict[str, Any], ending: Ending | None, accept_changed_data: bool) -> Start:
        stored = record["recipe"]
        # The length is that of the latest weights, so that an extension which has saved nothing can be taken back.
        lengths = [run_folder.recipe_steps(folder) for folder in storage.checkpoints_of(self.run)[-1:]]
        old_steps = max([ending.steps if ending else 0, *lengths]) or stored["steps"]
        self._recipe = defaults.for_resumed_run(self._recipe, stored, old_steps)
        self._refuse_other_recipe(stored | {"steps": old_steps})
        self._rows = self._resumed_rows(record, accept_changed_data)
        if self._recipe.training.epochs != stored.get("epochs", 0):
            self._recipe = defaults.with_epochs(self._recipe, self._count_training_rows())
            self._refuse_other_recipe(stored | {"steps": old_steps})
        steps = self._recipe.training.steps
        if ending and (ending.steps, ending.patience) == (steps, self._recipe.training.patience):
            return self._start(ending=ending)
        run_folder.refuse_foreign_weights(self.run)
        checkpoints.clear_partial(self.run)
        checkpoint = checkpoints.latest_whole(self.run)
        if ending and checkpoint is None:
            raise RunError(
                f"{self.run} has no checkpoint left to be extended from; start a new run with --init set to it"
            )
        if steps > old_steps:
            logger.warning(
                "Extending the run from %d to %d steps; the learning rate follows the longer schedule", old_steps, steps
            )
        return self._start(checkpoint)

    def _count_training_rows(self) -> int:
        return pc.sum(pc.equal(self._rows.present["split"], "train")).as_py()

    def _start(self, checkpoint: Path | None = None, ending: Ending | None = None) -> Start:
        split = self._rows.present["split"]
        is_training = pc.equal(split, "train").to_numpy()
        is_validation = pc.equal(split, "val").to_numpy()
        return Start(checkpoint, is_training, is_validation, self._validation_set, ending, self._recipe.fields())

    def _split_rows(self) -> RowRecord:
        """Split the data as a new run would."""
        settings = self._recipe.training
        videos = splits.real_names(self._manifest)
        classes_of = TASKS[self._recipe.task_name].classes_of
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

    def _resumed_rows(self, record: dict[str, Any], accept_changed_data: bool) -> RowRecord:
        """Return the data's rows with the run's hold-out, unless they have changed in a way that is refused."""
        self._validation_set = record.get("validation_set", 0)
        keys = RowRecord.read(self.run, ["split", "key"])
        if keys and keys.fingerprint() == fingerprint.fingerprint(fingerprint.row_keys(self._manifest)):
            self._rows_are_stored = True
            return keys
        settings = self._recipe.training
        stored = RowRecord.read(self.run)
        old = stored or known_rows(self.run, self._manifest)
        new = self._split_rows()
        problem = None
        if old:
            has_splits = self._manifest.has("split") or settings.fold != splits.NO_FOLD
            new = changed_data.keep_hold_out(old, new, has_splits, group_names(self._manifest, settings.group_by))
        elif new.fingerprint() != record["data"]:
            problem = "the run has no record of each row to say how"
        if stored:  # without one, `old` was made from this very data
            problem = changed_data.find_objection(stored, new, unreadable_files(self.run))
        change = f"the data had {record['data']} and now has {new.fingerprint()}"
        if problem and not accept_changed_data:
            raise RunError(
                f"{self.run} holds another run: {change}, and {problem}. Choose another --out, undo the change, "
                "or pass --accept-changed-data"
            )
        if stored or problem:
            logger.warning("Accepting changed rows: %s", change)
        validation_has_changed = changed_data.validation_differs(old, new) if old else bool(problem)
        self._validation_set += validation_has_changed
        return new

    def _refuse_other_recipe(self, stored: dict[str, Any]) -> None:
        if changes := self._recipe.changes_from(stored):
            raise RunError(
                f"{self.run} holds another run: {'; '.join(changes)}. Choose another --out, or undo the change"
            )


def _has_metrics(run: Path) -> bool:
    return (run / METRICS_FILE).exists() and (run / METRICS_FILE).stat().st_size > 0
