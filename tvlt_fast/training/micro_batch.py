"""How many clips a GPU takes at once: what `tvlt-fast tune` found or a default, halved until a step fits."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator

import torch

from .. import files
from ..batch import Cells
from ..errors import OutOfMemory, SettingError
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..recipes.runtime import micro_batch_file, micro_batch_for
from ..recipes.training_settings import TrainSettings
from ..tasks import Task
from ..tasks.task import ContrastiveObjective
from .process import limit_host_threads
from .step import Trainer
from .synthetic import full_batch

SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
USABLE_MEMORY = 0.85  # the rest is for fragmentation, decoding and communication
ESTIMATED_MEMORY = 0.7  # the share that an estimate may fill
CPU_MEMORY = 16 * 2**30  # what training on a CPU is taken to have
PARAMETER_BYTES = 24  # a weight, its gradient, two moments, and the step's working copies

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Timing:
    micro_batch: int
    clips_per_s: float
    peak_gib: float


def starting_micro_batch(recipe: Recipe, task: Task, ranks: Ranks) -> int:
    if not task.contrasts_clips:
        return micro_batch_for(recipe, task, ranks.device)
    asked = recipe.training.micro_batch
    share = -(-recipe.training.batch // ranks.world_size)
    if recipe.training.batch < 2:
        raise SettingError(f"{recipe.task_name} contrasts clips, so batch must be 2 or more")
    if task.can_cache_gradients:
        is_gpu = ranks.device.type == "cuda"
        memory = torch.cuda.get_device_properties(ranks.device).total_memory if is_gpu else CPU_MEMORY
        return micro_batch_for(recipe, task, ranks.device, estimate_micro_batch(recipe, task, memory))
    if 0 < asked < share:
        raise SettingError(
            f"{recipe.task_name} contrasts all the clips of a step, so it cannot accumulate: each GPU must hold "
            f"{share} at once, not micro_batch {asked}. Lower --batch, pass --recompute, or use more GPUs"
        )
    return share


def halved_micro_batch(micro_batch: int, task: Task, settings: TrainSettings, ranks: Ranks) -> int:
    """Return the size to try after `micro_batch` has run out of memory. Raises if a step cannot be split further."""
    held = min(micro_batch, -(-settings.batch // ranks.world_size))
    can_split = task.can_cache_gradients or not task.contrasts_clips
    if held == 1 or not can_split:
        remedies = ["pass --recompute"] * (not settings.recompute) + ["lower --batch"] * task.contrasts_clips
        remedies += ["use fewer --num-frames or --window-samples", "or free the GPU of other programs"]
        clips = "one clip" if held == 1 else f"{held} clips"
        raise OutOfMemory(f"the GPU ran out of memory with {clips} at a time: {', '.join(remedies)}")
    half = -(-held // 2)
    logger.warning("%d clips at a time do not fit on the GPU; doing the step again with --micro-batch %d", held, half)
    return half


def estimate_micro_batch(recipe: Recipe, task: Task, memory: int) -> int:
    """Estimate what fits in `memory` bytes for a contrastive task, whose clips can take gigabytes each."""
    clips = recipe.clips
    config = task.model.config
    factor = sum(part.activation_factor for part in task.objectives if isinstance(part, ContrastiveObjective))
    clip_bytes = factor * clips.num_frames * clips.frame_height * clips.frame_width * config.width * config.depth
    if recipe.training.precision == "fp32":
        clip_bytes *= 2
    free = memory - PARAMETER_BYTES * sum(param.numel() for param in task.model.parameters())
    return min(max(int(ESTIMATED_MEMORY * free / clip_bytes), 1), recipe.training.untuned_micro_batch)


def time_sizes(recipe: Recipe, task: Task, device: torch.device, example: Cells) -> Iterator[Timing]:
    """Time full clips labelled as `example`, in ever larger micro-batches while they fit. This changes the weights."""
    limit_host_threads(device)
    trainer = Trainer(task, recipe.training, Ranks(device))
    numbers = itertools.count()
    limit = USABLE_MEMORY * torch.cuda.get_device_properties(device).total_memory
    warm_up = 2 if task.can_cache_gradients else 1  # micro-batches; a lone clip has nothing to contrast with
    for size in (size for size in SIZES if size <= recipe.training.batch):
        batch = full_batch(recipe.clips, size, device, example)
        try:
            trainer.train_step(next(numbers), [batch] * warm_up)
            torch.cuda.reset_peak_memory_stats(device)
            torch.cuda.synchronize(device)
            began = time.perf_counter()
            trainer.train_step(next(numbers), [batch] * 4)
            torch.cuda.synchronize(device)
        except (OutOfMemory, torch.OutOfMemoryError):
            return
        peak = torch.cuda.max_memory_allocated(device)
        if peak > limit:
            return
        yield Timing(size, 4 * size / (time.perf_counter() - began), peak / 2**30)


def remember_best(timings: list[Timing], recipe: Recipe, task: Task, device: torch.device) -> int:
    """Store the smallest size within 2% of the fastest: beyond it, more clips cost memory and gain nothing."""
    fastest = max(timing.clips_per_s for timing in timings)
    best = min(timing.micro_batch for timing in timings if timing.clips_per_s >= 0.98 * fastest)
    path = micro_batch_file(recipe, task, device)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, f"{best}\n")
    return best
