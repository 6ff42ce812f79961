"""What a step is timed on, and how."""

import dataclasses
import gc
import itertools
import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from tvlt_kernels.backend.measure import synchronised_clock

from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..training.process import limit_host_threads
from ..training.step import Trainer
from ..training.synthetic import synthetic_batch

TINY = {"width": 64, "depth": 2, "heads": 2, "decoder_width": 32, "decoder_depth": 1, "decoder_heads": 1}


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int = 32
    frames: int = 8
    mel_frames: int = 1024
    ragged: bool = False
    audio_patch: str = "16x16"  # the peers always use 16 x 16, which makes as many tokens
    encoder_only: bool = False
    tiny: bool = False  # a toy model, to check the harness without a GPU

    @property
    def sizes(self) -> dict[str, int]:
        return TINY if self.tiny else {}

    @property
    def mel_lengths(self) -> list[int]:
        """If ragged, whole patches spread evenly from 176 frames (2 s) up."""
        if not self.ragged:
            return [self.mel_frames] * self.batch
        longest = self.mel_frames // 16
        return (16 * torch.linspace(min(11, longest // 2), longest, self.batch).round().long()).tolist()

    def stepper(self, device: torch.device, recipe_name: str = "pretrain") -> Trainer:
        fields = {"init": "", "audio_patch": self.audio_patch} | self.sizes
        fields["precision"] = "auto" if device.type == "cuda" else "bf16"
        if self.encoder_only:
            recipe = Recipe.load("sentiment", **fields | {"decoder_depth": 0})
        else:
            recipe = Recipe.load(recipe_name, **fields)
        limit_host_threads(device)
        return Trainer(recipe.build_task(), recipe.training, Ranks(device))

    def our_step(self, device: torch.device, recipe_name: str = "pretrain") -> Callable[[], Tensor]:
        """The trainer's own step, from uint8 frames and waveforms: log-Mel, masks, both passes and AdamW."""
        stepper = self.stepper(device, recipe_name)
        numbers = itertools.count()
        batch = synthetic_batch(self.mel_lengths, self.frames, device)

        def step() -> Tensor:
            stepper.train_step(next(numbers), [batch])
            return stepper.sums

        return step


def measure(build: Callable[[], Callable[[], Tensor]], batch: int, repeats: int = 8) -> dict[str, float | None]:
    """The median of whole steps, each waited for. `first_s` runs from building the model to the first result."""
    on_gpu = torch.cuda.is_available()
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
    began = synchronised_clock()
    step = build()

    def once() -> float:
        start = synchronised_clock()
        result = step()
        seconds = synchronised_clock() - start
        if not math.isfinite(result.sum().item()):
            raise RuntimeError("the loss is not finite, so this step did no useful work")
        return seconds

    once()
    first = synchronised_clock() - began
    once(), once()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    median = statistics.median(once() for _ in range(repeats))
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    return {"samples_per_s": batch / median, "step_ms": 1e3 * median, "peak_gib": peak, "first_s": first}
