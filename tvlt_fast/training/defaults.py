"""The fields that the user has not given and that follow the data. A run keeps the values that it began with."""

import math
from collections.abc import Iterable
from typing import Any

from ..batch import Cells
from ..recipes.presets import CLASSIFY_DEFAULTS, SIZED_FIELDS
from ..recipes.recipe import Recipe
from ..tasks import TASKS

MIN_BATCH = 8
STEPS_AN_EPOCH = 8  # at least, where MIN_BATCH allows
MIN_STEPS = 300  # a few epochs of a few clips would be too few updates for a new head
VALIDATIONS = 10


def for_new_run(recipe: Recipe, rows: int, cells: Iterable[Cells], world_size: int) -> Recipe:
    """`rows` counts the training rows."""
    settings = recipe.training
    recipe = _defaulted(recipe, TASKS[recipe.task_name].fields_from(recipe.task, cells))
    if not settings.init:  # there are no trained layers to protect
        recipe = _defaulted(recipe, {"layer_decay": 1.0, "head_learning_rate": 0.0})
    if settings.max_epochs:
        batch = 2 ** int(math.log2(max(rows / STEPS_AN_EPOCH, MIN_BATCH, 2 * world_size)))
        recipe = _defaulted(recipe, {"batch": min(batch, settings.batch)})
        steps = max(_steps_of(settings.max_epochs, rows, recipe), MIN_STEPS)
        recipe = _defaulted(recipe, {"steps": min(steps, settings.steps)})
    recipe = with_epochs(recipe, rows)
    if settings.max_epochs:
        every = max(math.ceil(recipe.training.steps / VALIDATIONS), settings.log_every)
        recipe = _defaulted(recipe, {"save_every": min(every, settings.save_every)})
    return recipe


def for_sound_alone(recipe: Recipe) -> Recipe:
    """Set `modality` for data without pictures, so that the run never reads frames, which it has not learned from."""
    return _defaulted(recipe, {"modality": "audio"}) if "modality" in recipe.fields() else recipe


def for_resumed_run(recipe: Recipe, stored: dict[str, Any], steps_in_force: int) -> Recipe:
    """So the same command carries on, though the data has been mended or the recipe's defaults have changed."""
    if stored["task"] != recipe.task_name:
        return recipe
    spec = TASKS[recipe.task_name]
    from_data = spec.fields_from(spec.settings_class(), ())  # only its names count, and a labels_file may be gone
    kept = {"layer_decay", "head_learning_rate", "modality", *from_data}
    if recipe.training.max_epochs:
        kept.update(SIZED_FIELDS)
    if recipe.task_name == "classify":
        kept.update(CLASSIFY_DEFAULTS)
    kept -= recipe.given
    fields = {name: value for name, value in recipe.fields().items() if name not in kept}
    fields |= {name: value for name, value in (stored | {"steps": steps_in_force}).items() if name in kept}
    if recipe.training.epochs:  # other epochs are counted once the rows are known
        fields["steps"] = stored["steps"]
    return recipe.with_fields(fields)


def with_epochs(recipe: Recipe, rows: int) -> Recipe:
    epochs = recipe.training.epochs
    return recipe.with_fields(recipe.fields() | {"steps": _steps_of(epochs, rows, recipe)}) if epochs else recipe


def _steps_of(epochs: float, rows: int, recipe: Recipe) -> int:
    return max(math.ceil(round(epochs * rows / recipe.training.batch, 6)), 1)


def _defaulted(recipe: Recipe, fields: dict[str, Any]) -> Recipe:
    not_given = {name: value for name, value in fields.items() if name not in recipe.given}
    return recipe.with_fields(recipe.fields() | not_given)
