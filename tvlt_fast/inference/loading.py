"""From weights, or from a model object, to a task that is ready to answer."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..errors import OutOfMemory, WeightsError
from ..models.base import Model
from ..models.catalogue import MODELS
from ..models.weights import storage
from ..ranks import find_device
from ..recipes.recipe import Recipe, migrated
from ..recipes.runtime import autocast
from ..tasks import TASKS, Task
from .speed import apply_speed_options, in_int8

THIS_MACHINE = {"device": "auto", "workers": -1}  # in place of what suited the one that trained it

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

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the answers: a checksum of the weights, and the settings that are not about hardware."""
        model = self.task.model
        checksum = 0
        for tensor in model.state_dict().values():
            checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
        identity = {"weights": f"{checksum:08x}", "labels": list(model.labels), "task": self.recipe.task_name}
        for section in (model.config, self.recipe.clips, self.recipe.task):
            identity |= dataclasses.asdict(section)
        return identity | {"precision": self.recipe.training.precision}

    def lacks_sound(self, parts: tuple[str, ...]) -> bool:
        """Whether these parts lack their audio tensors, as in ImageNet MAE. Sound would then come out as noise."""
        lacks = any(name.startswith(parts) and "audio" in name for name in self.untrained)
        if lacks:
            logger.warning("%s was not trained on sound, so only the frames are used", self.name)
        return lacks


def load(source: Weights, overrides: dict[str, Any], encoder_only: bool = False) -> Loaded:
    """Load weights with the recipe that they were trained with, or with the one that `overrides` names.

    The other `overrides` replace its fields. With `encoder_only`, weights need have no task, and may lack parts.
    """
    if isinstance(source, nn.Module):
        return _of_object(*apply_speed_options(model_within(source), overrides), encoder_only)
    stored = storage.read(source)
    if stored.model not in MODELS:
        raise WeightsError(f"{source} holds a {stored.model} model; pass its class to register_model first")
    with torch.random.fork_rng([]):  # what the weights lack is drawn from a fixed seed, and the caller's is spared
        torch.default_generator.manual_seed(0)
        model = MODELS[stored.model].from_stored(stored)
    model, overrides = apply_speed_options(model, overrides)
    has_task = "recipe" in overrides or "task" in model.recipe
    is_our_classifier = "format" in stored.document and bool(model.labels)
    if not (has_task or encoder_only or is_our_classifier or "multi_label" in model.recipe):
        raise WeightsError(f"{source} was not written by `tvlt-fast train`; name its task with --recipe")
    recipe = recipe_for(model, overrides, encoder_only)
    if model.classifier is not None and not model.labels:  # as in the released weights
        model.labels = TASKS[recipe.task_name].labels_of(recipe.task, ())
    task = recipe.task_on(model)
    needed = [name for name in model.load_report.missing if not name.startswith(task.idle_parts)]
    if needed and (has_task or not encoder_only):
        raise WeightsError(f"{source} has no trained {needed[0]}, so its results would be random; train it first")
    device = find_device(recipe.training.device)
    model.to(device)
    return Loaded(os.fspath(source), recipe, task, device, model.load_report.missing + model.load_report.derived)


def model_within(wrapper: nn.Module) -> Model:
    model = next((module for module in wrapper.modules() if isinstance(module, Model)), None)
    if model is None:
        raise WeightsError(f"this {type(wrapper).__name__} is not one of tvlt_fast's models, and holds none")
    return model


def _of_object(model: Model, overrides: dict[str, Any], encoder_only: bool) -> Loaded:
    """Use a model where it is. For another `device`, use a copy."""
    storage.check_finite(dict(model.named_parameters()), "this model")
    recipe = recipe_for(model, overrides, encoder_only)
    device = next(model.parameters()).device
    if overrides.get("device", "auto") not in ("auto", device.type):
        device = find_device(overrides["device"])
        model = copy.deepcopy(model).to(device)
    return Loaded("this model", recipe, recipe.task_on(model), device, untrained=[])


def recipe_for(model: Model, overrides: dict[str, Any], encoder_only: bool = False) -> Recipe:
    """Choose the recipe to run a model with. One that has no task classifies if it can, and else matches."""
    overrides = dict(overrides)
    named = overrides.pop("recipe", None)
    if named is not None:
        recipe = Recipe.load(named, **overrides)
        if recipe.model_name != model.name:
            raise WeightsError(f"the recipe is for a {recipe.model_name} model, and this is a {model.name}")
        return recipe
    if "task" in model.recipe:
        return Recipe.of({"model": model.name} | migrated(model.recipe) | THIS_MACHINE | overrides)
    if not model.recipe and model.name != "tvlt":
        raise WeightsError(f"this {model.name} model was not loaded from a run; name its task and clips with recipe=")
    if encoder_only and model.name == "tvlt" and not model.labels:
        return Recipe.load("pretrain", reconstruction_weight=0, **model.clip_fields | overrides)
    task_name = "retrieval" if model.classifier is None else "classify"
    return Recipe.of({"task": task_name, "model": model.name} | model.recipe | overrides)


@contextlib.contextmanager
def inferring(model: nn.Module, recipe: Recipe, device: torch.device) -> Iterator[None]:
    """Put a model in inference mode. Afterwards each module has its mode again, and the process its current GPU."""
    modes = {module: module.training for module in model.modules()}
    gpu = device if device.type == "cuda" else -1
    precision = recipe.training.precision
    quantized = in_int8(model, device) if precision == "int8" else contextlib.nullcontext()
    model.eval()
    try:
        with torch.cuda.device(gpu), torch.no_grad(), quantized, autocast(precision, device):
            yield
    except torch.OutOfMemoryError as error:
        advice = "lower --micro-batch or --window-seconds, free the GPU, or pass --device cpu"
        raise OutOfMemory(f"the GPU's memory ran out; {advice}") from error
    finally:
        for module, was_training in modes.items():
            module.training = was_training
