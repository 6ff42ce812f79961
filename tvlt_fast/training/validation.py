"""Scoring the model on its held-out rows while it trains."""

import dataclasses
import hashlib
import logging
import os

import torch

from ..data.loading.loader import load_batches
from ..data.loading.sampling import share_out
from ..data.sources.manifest import Manifest
from ..errors import DataError, SettingError
from ..inference.evaluate import Scores, score
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..recipes.runtime import micro_batch_for
from ..runs.best import Score
from ..tasks import Task
from .unreadable import TOLERATED_FILES

FINAL_TRAINING_ROWS = 64  # on which a run with no hold-out checks its final weights
CLIPS_PER_TRAINED_CLIP = 4  # that fit in validation, which keeps no activations for a backward

logger = logging.getLogger("tvlt_fast")


class Validator:
    def __init__(self, task: Task, recipe: Recipe, ranks: Ranks, held_out: Manifest, training: Manifest) -> None:
        self._task = task
        self._recipe = recipe
        self._ranks = ranks
        self._rows = held_out.sample(recipe.training.validation_rows)
        self._training = training
        self.has_rows = self._open_every_row()
        if recipe.training.patience and not self.has_rows:
            raise SettingError("--patience needs validation rows: give a split column, or raise --validation-share")

    def fit_beside(self, training_micro_batch: int) -> None:
        """Lower validation's micro-batch, if need be, so that it fits wherever training's does."""
        usual = micro_batch_for(self._recipe, self._task, self._ranks.device)
        micro_batch = min(usual, CLIPS_PER_TRAINED_CLIP * training_micro_batch)
        settings = dataclasses.replace(self._recipe.training, micro_batch=micro_batch)
        self._recipe = dataclasses.replace(self._recipe, training=settings)

    def score(self) -> Scores:
        return score(self._task, self._recipe, self._rows, self._ranks, self._task.validate)

    def score_final(self) -> Scores | None:
        """Score the validation rows, or else some training rows. Returns None if none of those can be read."""
        if self.has_rows:
            return self.score()
        trained = self._recipe.training.steps * self._recipe.training.batch
        rows = self._training.sample(min(FINAL_TRAINING_ROWS, trained))  # so that a short trial run stays short
        try:
            scores = score(self._task, self._recipe, rows, self._ranks, self._task.validate)
        except DataError:
            return None
        return dataclasses.replace(scores, split="train", training_rows=scores.scored)

    def comparable(self, scores: Scores, validation_set: int) -> Score:
        """Return what `best` is chosen by, with a key that tells which other scores it can be compared with."""
        names = b"/".join(sorted(os.fsencode(os.path.basename(path)) for path, _reason in scores.skipped))
        key = f"without {hashlib.blake2b(names, digest_size=8).hexdigest()}" if names else ""
        if self._task.contrasts_clips:  # a clip's negatives are the others of its micro-batch
            share = -(-len(self._rows) // self._ranks.world_size)
            key += f" in micro-batches of {min(scores.micro_batch, share)}"
        name = self._task.evaluator.metric
        metric = None if name == "loss" else scores.metrics.get(name)
        return Score(scores.metrics.get("loss", float("nan")), metric, validation_set, key.strip(), scores.scored)

    def _open_every_row(self) -> bool:
        """Make a wrong path show before the first step, not at the first checkpoint. Returns whether any row opens."""
        rows = self._rows
        settings = self._recipe.training
        spans = share_out(range(len(rows)), self._ranks.rank, self._ranks.world_size, 32)
        batches = load_batches(
            rows,
            spans,
            self._recipe.clips,
            self._task.needs,
            seed=0,
            training=False,
            workers=min(self._ranks.loader_workers(settings.workers), len(spans)),
            device=torch.device("cpu"),
            headers_only=True,
        )
        own = [failure for batch in batches for failure in batch.skipped]
        failures = [failure for part in self._ranks.gather(own) for failure in part]
        if not failures:
            return len(rows) > 0
        problem = f"{len(failures)} of the {len(rows)} validation rows cannot be read, such as {': '.join(failures[0])}"
        are_all = len(failures) == len(rows)
        are_many = len(failures) > max(TOLERATED_FILES, settings.max_unreadable * len(rows))
        if are_all and rows.has("split"):
            raise DataError(f"{rows.name}: {problem}. Fix them")
        if are_many:
            raise DataError(f"{rows.name}: {problem}. Fix them, or raise --max-unreadable")
        logger.warning("%s", problem)
        return not are_all  # a small random hold-out can be unlucky
