"""Starting or resuming a run. Whatever can refuse it does so here, before the first step."""

import contextlib
import dataclasses
import logging
import os
import signal
from pathlib import Path

import torch

from .. import files
from ..data.shards import check_serves
from ..data.source import open_source
from ..errors import RunError
from ..inference.rows import check_labels
from ..ranks import Ranks, init_distributed
from ..recipes.recipe import Recipe
from . import run_folder
from .loop import Loop, Report, Stopped
from .run_folder import RunFolder, Start
from .unreadable import usable_for_validation

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: int  # the last one that is saved
    stopped_by: signal.Signals | None = None


def train(
    recipe: Recipe,
    data: str | os.PathLike,
    run: str | os.PathLike,
    report: Report = lambda row: None,
    accept_changed_data: bool = False,
) -> Outcome:
    """What `tvlt-fast train` does: start a run, or carry on with it. The leader calls `report` after each step."""
    try:
        with init_distributed(recipe.training.device) as ranks, contextlib.ExitStack() as held:
            if loop := _prepare(recipe, data, Path(run), ranks, held, accept_changed_data):
                loop.run(report)
    except Stopped as stop:
        return Outcome(stop.step, stop.signal)
    return Outcome(recipe.training.steps)


def _prepare(
    recipe: Recipe,
    data: str | os.PathLike,
    run: Path,
    ranks: Ranks,
    held: contextlib.ExitStack,
    accept_changed_data: bool,
) -> Loop | None:
    """None if the run has finished."""
    settings = recipe.training
    if settings.batch < ranks.world_size:
        raise RunError(f"batch is {settings.batch}, which leaves some of the {ranks.world_size} ranks without a clip")
    manifest = open_source(data)
    check_serves(manifest, recipe.clips)
    folder = RunFolder(run, recipe, manifest)

    def claim() -> Start | None:
        with run_folder.writing_to(run):
            run_folder.refuse_foreign(run, data)
            held.enter_context(files.exclusively(run, "training"))
            return folder.claim(ranks.loader_workers(settings.workers), accept_changed_data)

    start = ranks.on_main(claim)
    if start is None:
        logger.warning("%s has already finished its %d steps; raise --steps to extend it", run, settings.steps)
        return None
    training = manifest.select(start.is_training)
    validation = manifest.select(start.is_validation)
    logger.info("%d rows to train on and %d held out, on %s", len(training), len(validation), ranks.device)
    torch.manual_seed(settings.seed)  # every rank builds the same weights
    if start.checkpoint:
        task = recipe.load_task(start.checkpoint)
    else:
        labelled = training if manifest.has("split") else manifest  # a random hold-out could take a whole class
        task = recipe.build_task(labelled.all_cells())
    for rows in (training, validation):
        check_labels(task, rows, training=True)
    sample = validation.sample(settings.validation_rows)
    can_validate = usable_for_validation(sample, task, recipe, ranks)
    return Loop(recipe, task, ranks, folder, start, training, sample if can_validate else None)
