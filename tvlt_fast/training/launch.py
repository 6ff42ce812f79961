"""Starting or resuming a run. Whatever can refuse it does so here, before the first step."""

import contextlib
import dataclasses
import json
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import files
from ..data.shards.shard_index import check_serves
from ..data.sources.manifest import Manifest
from ..errors import DataError, OutOfMemory, RunError, SettingError
from ..inference.evaluate import Scores
from ..inference.loading import model_within
from ..inference.rows import check_labels
from ..models.base import Model, Origin
from ..models.catalogue import MODELS
from ..models.merging import merge_threshold_of
from ..models.weights import storage
from ..ranks import Ranks, init_distributed
from ..recipes.recipe import Recipe
from ..recipes.registry import register_model
from ..runs import checkpoints, run_folder
from ..runs.logs import METRICS_FILE
from ..runs.row_record import refuse_unequal_data
from ..runs.run_record import open_data_of
from ..runs.start import RunStarter, Start
from ..runs.tracking import services, tracker
from ..runs.writer import RunWriter
from ..tasks import TASKS, Task
from . import process
from .feed import Feed
from .loop import Loop, Report, Stopped
from .step import Trainer
from .validation import Validator

MODEL_OBJECT = "(a model object)"  # as `init`

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Outcome:
    run: Path
    step: int  # the last one taken
    metrics: dict[str, Any]  # the last row of metrics.jsonl
    scores: Scores | None = None  # of the final weights, if this call finished the run


def train(
    recipe: str | os.PathLike,
    data: str | os.PathLike,
    out: str | os.PathLike,
    *,
    model: str | nn.Module | None = None,
    report: Report = lambda row: None,
    accept_changed_data: bool = False,
    **fields: Any,
) -> Outcome:
    """Start a run in `out`, or resume it, as `tvlt-fast train` does. Keywords override the recipe's fields.

    A `model` object is trained in place. The main rank calls `report` after each step. After Ctrl-C or SIGTERM the run
    is saved, and then the signal has its usual effect.
    """
    fields = {name: _plain(value) for name, value in fields.items()}
    model_object = None
    if isinstance(model, str):
        fields["model"] = model
    elif model is not None:
        model_object = model_within(model)
        fields |= _fields_for(model_object, fields)
    chosen = Recipe.load(os.fspath(recipe), **fields)
    run = Path(out).expanduser()
    try:
        return run_recipe(chosen, data, run, report, accept_changed_data, model_object)
    except Stopped as stop:
        stopped = stop
    signal.raise_signal(stopped.signal)
    return Outcome(run, stopped.step, _last_row(run))


def run_recipe(
    recipe: Recipe,
    data: str | os.PathLike,
    run: Path,
    report: Report,
    accept_changed_data: bool = False,
    model: Model | None = None,
) -> Outcome:
    """Train to the end of the run. Raises Stopped after a signal."""
    if recipe.training.precision == "int8":
        raise SettingError("int8 is for inference: train in the default precision, and give it to predict or eval")
    tracker.check_installed(recipe.training.tracker)
    with contextlib.ExitStack() as held:
        ranks = held.enter_context(init_distributed(recipe.training.device))
        held.enter_context(process.borrowed_for(ranks.device))
        held.enter_context(_explaining_lack_of_memory())
        manifest = open_data_of(run, data)
        check_serves(manifest, recipe.clips)
        refuse_unequal_data(manifest, ranks)
        starter = RunStarter(run, recipe, manifest)

        def lock_and_find_start() -> Start:
            with run_folder.writing_to(run):
                run_folder.refuse_foreign(run, data)
                held.enter_context(files.exclusively(run, "training"))
                return starter.find_start(ranks, accept_changed_data)

        start = ranks.on_main(lock_and_find_start)
        run_folder.refuse_unshared(run, ranks)
        recipe = recipe.with_fields(start.fields)
        if start.ending:
            _say_finished(run, start.ending)
            if model is not None:
                _task_for(recipe, model, run, manifest)
            with _tracked(run, recipe, ranks, start.ending.step):  # it sends what an outage held back
                outcome = Outcome(run, start.ending.step, _last_row(run))
        else:
            loop = _build_loop(recipe, manifest, starter, start, ranks, model, held)
            with _tracked(run, recipe, ranks, loop.step):
                loop.run(report)
                if ranks.is_main and recipe.training.tracker != "none":
                    _leave_confusion(run, loop)
            outcome = Outcome(run, loop.step, _last_row(run), loop.scores)
        if model is not None:  # so that `predict` and `evaluate` find its clips and its held-out rows
            model.origin = Origin(os.path.abspath(run), _document(run))
            model.recipe = dict(model.origin.document["recipe"])
        return outcome


@contextlib.contextmanager
def _tracked(run: Path, recipe: Recipe, ranks: Ranks, step: int) -> Iterator[None]:
    if recipe.training.tracker == "none" or not ranks.is_main:
        yield
        return
    sending = tracker.Tracker(run, recipe, step)
    ending = services.FAILED
    try:
        yield
        ending = services.FINISHED
    except Stopped:
        ending = services.STOPPED
        raise
    finally:
        sending.close(ending)


def _leave_confusion(run: Path, loop: Loop) -> None:
    if loop.scores and loop.scores.confusion is not None:
        from ..inference.pictures import draw_confusion, save_figure  # matplotlib is slow to import

        save_figure(draw_confusion(loop.scores), tracker.picture_path(run, "confusion", loop.step), overwrite=True)


def _build_loop(
    recipe: Recipe,
    manifest: Manifest,
    starter: RunStarter,
    start: Start,
    ranks: Ranks,
    model: Model | None,
    held: contextlib.ExitStack,
) -> Loop:
    settings = recipe.training
    if settings.batch < ranks.world_size:  # a resumed run keeps its batch, so this is known only now
        raise RunError(f"batch is {settings.batch}, which leaves some of the {ranks.world_size} ranks without a clip")
    training = manifest.select(start.is_training)
    validation = manifest.select(start.is_validation)
    logger.info("%d rows to train on and %d held out, on %s", len(training), len(validation), ranks.device)
    epochs = settings.steps * settings.batch / len(training)
    logger.info("%d steps of %d clips, which is %.1f epochs", settings.steps, settings.batch, epochs)

    process.seed_generators(settings.seed, ranks.device)
    labelled = training if manifest.has("split") else manifest  # a random hold-out could take a whole class
    task = _task_for(recipe, model, start.checkpoint, labelled)
    labels = list(task.model.labels)
    if other := ranks.first_to_differ(labels):
        raise DataError(f"{other} has other labels than rank 0; give every node the same files")
    if labels:  # so that folders which were taken for the wrong thing show at once
        logger.info("%d labels: %s", len(labels), ", ".join(labels[:8]) + ", ..." * (len(labels) > 8))
    for rows in (training, validation):
        check_labels(task, rows, training=True)
    task = task.for_rows(training.all_cells)
    validator = Validator(task, recipe, ranks, validation, training)

    held.callback(task.model.train, task.model.training)
    trainer = held.enter_context(contextlib.closing(Trainer(task, settings, ranks)))
    step = 0
    if start.checkpoint:
        step = checkpoints.read_state(start.checkpoint)["step"]
        trainer.load_state(checkpoints.read_optimizer(start.checkpoint))
        logger.info("Resuming from step %d", step)
    # Patches are merged by a plan on the host, where DALI's frames never are.
    decoder = (
        "pyav" if merge_threshold_of(task.model) else ranks.on_main(lambda: starter.choose_decoder(training, ranks))
    )
    feed = Feed(task, recipe, training, ranks, step, decoder)
    writer = RunWriter(starter, start, recipe, ranks, step)
    feed.unreadable.files |= writer.unreadable_files
    return Loop(trainer, feed, validator, writer)


def _task_for(recipe: Recipe, model: Model | None, checkpoint: Path | None, labelled: Manifest) -> Task:
    if model is None:
        return recipe.load_task(checkpoint) if checkpoint else recipe.build_task(labelled.all_cells())
    if checkpoint:
        checkpoints.load_weights(model, checkpoint)
        model.labels = _document(checkpoint)["labels"]
    labels = list(model.labels) or TASKS[recipe.task_name].labels_of(recipe.task, labelled.all_cells())
    if labels and len(labels) != model.config.outputs:
        raise SettingError(f"the task has {len(labels)} outputs, so build the model with labels={labels[:20]}")
    model.labels = labels
    return recipe.task_on(model)


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Name the remedies where the loop cannot help itself with a smaller micro-batch."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(
            "the GPU ran out of memory for the model, its optimizer or a whole step's features. "
            "Free it of other programs, lower --batch, or pass --freeze-encoder"
        ) from error


def _say_finished(run: Path, ending: run_folder.Ending) -> None:
    if ending.step < ending.steps:
        logger.warning("%s has already stopped early, at step %d; raise --patience to go on", run, ending.step)
    else:
        logger.warning(
            "%s has already finished its %d steps; raise --steps or --epochs to extend it", run, ending.steps
        )


def _last_row(run: Path) -> dict[str, Any]:
    rows = files.read_json_lines(run / METRICS_FILE)
    return rows[-1] if rows else {}


def _plain(value: Any) -> Any:
    """Convert a path, or a number from a sweep in NumPy, to what a recipe holds."""
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _document(folder: Path) -> dict[str, Any]:
    return json.loads((folder / storage.CONFIG_FILE).read_bytes())


def _fields_for(model: Model, fields: dict[str, Any]) -> dict[str, Any]:
    for name, param in model.named_parameters():
        if param.requires_grad and param.dtype != torch.float32:
            raise SettingError(f"{name} is {param.dtype}; trained weights stay in float32, so call model.float() first")
    if model.name not in MODELS:
        register_model(type(model))
    for name in ("init", *(field.name for field in dataclasses.fields(model.config_class))):
        if name in fields:
            raise SettingError(f"{name} cannot be given with a model object, which is trained as it is")
    return {"model": model.name, "init": MODEL_OBJECT}
