"""How a recipe runs on a device, in training and in inference: its precision and its micro-batch."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import torch

from tvlt_kernels import cache_folder

from ..tasks import Task
from .recipe import Recipe


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager:
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16 if precision == "auto" else precision != "fp32")


def micro_batch_for(recipe: Recipe, task: Task, device: torch.device, estimate: int | None = None) -> int:
    default = estimate or recipe.training.untuned_micro_batch
    if recipe.training.micro_batch or device.type != "cuda":
        return recipe.training.micro_batch or default
    try:
        return int(micro_batch_file(recipe, task, device).read_text())
    except (OSError, ValueError):
        return default


def micro_batch_file(recipe: Recipe, task: Task, device: torch.device) -> Path:
    """Where `tvlt-fast tune` keeps what it found for this card and model."""
    training = recipe.training
    precision = "bf16" if training.precision == "auto" else training.precision
    shapes = [dataclasses.asdict(section) for section in (task.model.config, recipe.clips, recipe.task)]
    del shapes[0]["outputs"]  # `tune` does not know the data's labels
    memory = [shapes, precision, training.recompute, training.freeze_encoder]
    digest = hashlib.sha256(json.dumps(memory).encode()).hexdigest()[:12]
    return cache_folder(torch.cuda.get_device_name(device)) / f"micro-batch-{recipe.task_name}-{digest}.txt"
