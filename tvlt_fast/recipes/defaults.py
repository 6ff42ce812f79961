"""The fields that the user has not given and that follow the data. A run keeps the values that it began with."""

import math
from collections.abc import Iterable
from typing import Any

from ..batch import Cells
from ..errors import SettingError
from ..tasks import TASKS
from .presets import MUST_BE_GIVEN, SIZED_FIELDS
from .recipe import Recipe, fields_of

MIN_BATCH = 8
MIN_STEPS = 300  # a few epochs of a few clips would be too few updates for a new head
VALIDATIONS = 10
MAX_UNASKED_EPOCHS = 10_000  # the papers train for under a thousand


def for_new_run(recipe: Recipe, rows: int, cells: Iterable[Cells], world_size: int) -> Recipe:
    """Fill in the fields that follow the data, which has so many training `rows`."""
    settings = recipe.training
    recipe = _defaulted(recipe, TASKS[recipe.task_name].fields_from(recipe.task, cells))
    if not settings.init:
        recipe = _defaulted(recipe, recipe.tuning.without_init)
    if settings.max_epochs:
        batch = 2 ** int(math.log2(max(rows / settings.epoch_steps, MIN_BATCH, 2 * world_size)))
        recipe = _defaulted(recipe, {"batch": min(batch, settings.batch)})
        steps = max(_steps_of(settings.max_epochs, rows, recipe), MIN_STEPS)
        recipe = _defaulted(recipe, {"steps": min(steps, settings.steps)})
    recipe = with_epochs(recipe, rows)
    if settings.max_epochs:
        every = max(math.ceil(recipe.training.steps / VALIDATIONS), settings.log_every)
        recipe = _defaulted(recipe, {"save_every": min(every, settings.save_every)})
    if settings.init != MUST_BE_GIVEN:  # which is the more useful error
        _refuse_endless(recipe, rows)
    return recipe


def _refuse_endless(recipe: Recipe, rows: int) -> None:
    settings = recipe.training
    epochs = settings.steps * settings.batch / max(rows, 1)
    if epochs > MAX_UNASKED_EPOCHS and recipe.given.isdisjoint(("steps", "epochs", "max_epochs")):
        raise SettingError(
            f"this recipe's {settings.steps:,} steps of {settings.batch:,} clips would be {epochs:,.0f} epochs of your "
            f"{rows:,} rows. Give --steps or --epochs, and a --batch that suits the data"
        )


def for_sound_alone(recipe: Recipe) -> Recipe:
    """Set `modality` for data without pictures, so that the run never reads frames, which it has not learned from."""
    return _defaulted(recipe, {"modality": "audio"})


def for_resumed_run(recipe: Recipe, stored: dict[str, Any], steps_in_force: int) -> Recipe:
    """Restore those fields, so that the same command resumes though the data or our defaults have changed."""
    if stored["task"] != recipe.task_name:
        return recipe
    spec = TASKS[recipe.task_name]
    from_data = spec.fields_from(spec.settings_class(), ())  # only its names count, and a labels_file may be gone
    kept = {"modality", *recipe.tuning.names, *from_data}
    if recipe.training.max_epochs:
        kept.update(SIZED_FIELDS)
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
    """Set those of `fields` that the recipe has and the user has not given."""
    open_fields = fields_of(recipe.task_name, recipe.model_name).keys() - recipe.given
    not_given = {name: value for name, value in fields.items() if name in open_fields}
    return recipe.with_fields(recipe.fields() | not_given)
