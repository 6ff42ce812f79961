"""From weights, or from a model object, to a task that is ready to answer."""

import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..batch import ClipSettings
from ..errors import WeightsError
from ..models.base import Model
from ..models.catalogue import MODELS
from ..models.weights import storage
from ..ranks import find_device
from ..recipes.recipe import Recipe, migrated
from ..recipes.runtime import autocast
from ..tasks import TASKS, Task

logger = logging.getLogger("tvlt_fast")
Source = str | os.PathLike
Weights = Source | nn.Module  # what `from_pretrained` takes, or a model, which may be inside a wrapper such as PEFT's


@dataclasses.dataclass(frozen=True)
class Loaded:
    name: str  # for messages
    recipe: Recipe
    task: Task
    device: torch.device
    untrained: list[str]  # the tensors that the weights lack; none for an object, which may have been trained since

    def lacks_sound(self, parts: tuple[str, ...]) -> bool:
        """Whether these parts lack their audio tensors, as in ImageNet MAE. Sound would then come out as noise."""
        lacks = any(name.startswith(parts) and "audio" in name for name in self.untrained)
        if lacks:
            logger.warning("%s was not trained on sound, so only the frames are used", self.name)
        return lacks


def load(source: Weights, overrides: dict[str, Any], encoder_only: bool = False) -> Loaded:
    """With the recipe that the weights were trained with, or the one that `overrides` names, and its other fields.

    With `encoder_only`, other people's weights need name no recipe, and may lack parts.
    """
    overrides = dict(overrides)
    recipe_name = overrides.pop("recipe", None)
    if isinstance(source, nn.Module):
        return _of_object(source, recipe_name, overrides, encoder_only)
    stored = storage.read(source)
    is_bare = recipe_name is None and "recipe" not in stored.document
    if is_bare and not encoder_only:
        raise WeightsError(f"{source} was not written by `tvlt-fast train`; name its task with --recipe")
    if is_bare:
        recipe = _encoder_recipe(overrides)
    elif recipe_name is None:
        recipe = _run_recipe(stored.document["recipe"], overrides)
    else:
        recipe = Recipe.load(recipe_name, **overrides)
    with torch.random.fork_rng([]):  # what the weights lack is drawn from a fixed seed, and the caller's is spared
        torch.default_generator.manual_seed(0)
        model = MODELS[recipe.model_name].from_stored(stored)
    if model.classifier is not None and not model.labels:  # as in the released weights
        model.labels = TASKS[recipe.task_name].labels_of(recipe.task, ())
    task = recipe.task_on(model)
    needed = [name for name in model.load_report.missing if not name.startswith(task.idle_parts)]
    if needed and not is_bare:
        raise WeightsError(f"{source} has no trained {needed[0]}, so its results would be random; train it first")
    device = find_device(recipe.training.device)
    model.to(device)
    return Loaded(os.fspath(source), recipe, task, device, model.load_report.missing)


def _encoder_recipe(overrides: dict[str, Any]) -> Recipe:
    return Recipe.load("pretrain", reconstruction_weight=0, **overrides)


def _run_recipe(fields: dict[str, Any], overrides: dict[str, Any]) -> Recipe:
    return Recipe.of(migrated(fields) | {"device": "auto", "workers": -1} | overrides)


def model_within(wrapper: nn.Module) -> Model:
    model = next((module for module in wrapper.modules() if isinstance(module, Model)), None)
    if model is None:
        raise WeightsError(f"this {type(wrapper).__name__} is not one of tvlt_fast's models, and holds none")
    return model


def _of_object(wrapper: nn.Module, recipe_name: str | None, overrides: dict[str, Any], encoder_only: bool) -> Loaded:
    """It runs where it is. For another `device`, a copy does."""
    model = model_within(wrapper)
    if recipe_name is None:
        recipe = _object_recipe(model, overrides, encoder_only)
    else:
        recipe = Recipe.load(recipe_name, **overrides)
    if recipe.model_name != model.name:
        raise WeightsError(f"the recipe is for a {recipe.model_name} model, and this is a {model.name}; name another")
    device = next(model.parameters()).device
    if overrides.get("device", "auto") not in ("auto", device.type):
        device = find_device(overrides["device"])
        model = copy.deepcopy(model).to(device)
    return Loaded("this model", recipe, recipe.task_on(model), device, untrained=[])


def _object_recipe(model: Model, overrides: dict[str, Any], encoder_only: bool) -> Recipe:
    """Its run's. One that has no run, or has been given other labels, classifies if it can, and else matches."""
    document = model.origin.document if model.origin else {}
    fields = document.get("recipe", {})
    if fields and list(model.labels) == document["labels"]:
        return _run_recipe(fields, overrides)
    clips = {field.name: fields[field.name] for field in dataclasses.fields(ClipSettings) if field.name in fields}
    if not clips and model.name != "tvlt":
        raise WeightsError(f"this {model.name} model was not loaded from a run; name its task and clips with recipe=")
    if encoder_only and model.name == "tvlt":
        return _encoder_recipe(clips | overrides)
    task_name = "retrieval" if model.classifier is None else "classify"
    return Recipe.of({"task": task_name, "model": model.name} | clips | overrides)


@contextlib.contextmanager
def inferring(model: nn.Module, recipe: Recipe, device: torch.device) -> Iterator[None]:
    """Afterwards each module has its mode again, and the process its current GPU."""
    modes = {module: module.training for module in model.modules()}
    gpu = device if device.type == "cuda" else -1
    model.eval()
    try:
        with torch.cuda.device(gpu), torch.no_grad(), autocast(recipe.training.precision, device):
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
