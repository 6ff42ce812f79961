"""How a recipe runs on a device, in training and in inference: its precision and its micro-batch."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import torch

from tvlt_kernels import cache_folder

from ..models.int8 import has_fast_bf16
from ..tasks import Task
from .recipe import Recipe

INT8_BATCH_TOKENS = 8400  # a CPU gains nothing from more, and would spend its time on fresh pages of memory


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of the matrix products; for int8, of those that are not quantised.

    GPUs before Ampere, such as the T4 and V100, have no fast bf16.
    """
    if precision in ("auto", "int8") and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if precision == "int8" and has_fast_bf16():
        return torch.bfloat16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager:
    dtype = compute_dtype(precision, device)
    return torch.autocast(device.type, enabled=False) if dtype == torch.float32 else torch.autocast(device.type, dtype)


def micro_batch_for(recipe: Recipe, task: Task, device: torch.device, estimate: int | None = None) -> int:
    default = estimate or recipe.training.untuned_micro_batch
    if recipe.training.precision == "int8" and device.type == "cpu":
        clips = recipe.clips
        tokens = clips.num_frames * clips.frame_height * clips.frame_width // 256 + clips.window_samples // 1024
        default = min(default, max(INT8_BATCH_TOKENS // tokens, 1))
    if recipe.training.micro_batch or device.type != "cuda":
        return recipe.training.micro_batch or default
    try:
        return int(micro_batch_file(recipe, task, device).read_text())
    except (OSError, ValueError):
        return default


def micro_batch_file(recipe: Recipe, task: Task, device: torch.device) -> Path:
    """Return where `tvlt-fast tune` keeps what it found for this GPU and model."""
    training = recipe.training
    precision = "bf16" if training.precision == "auto" else training.precision
    shapes = [dataclasses.asdict(section) for section in (task.model.config, recipe.clips, recipe.task)]
    del shapes[0]["outputs"]  # `tune` does not know the data's labels
    memory = [shapes, precision, training.recompute, training.freeze_encoder]
    digest = hashlib.sha256(json.dumps(memory).encode()).hexdigest()[:12]
    return cache_folder(torch.cuda.get_device_name(device)) / f"micro-batch-{recipe.task_name}-{digest}.txt"
