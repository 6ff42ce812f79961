"""One optimizer step: the loop, the benchmarks and `tune` all call `Trainer.train_step`.

The host never waits for the device in here.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch
from ..models.flops import FlopCounter
from ..ranks import Ranks
from ..recipes.runtime import autocast, compute_dtype
from ..recipes.training_settings import TrainSettings
from ..tasks import Task
from ..tasks.task import Pass
from .augment import augmented
from .gradient_cache import GradientCache
from .lockstep import Lockstep
from .loss_scale import LossScale
from .optimizer import build_optimizer, freeze_encoder, is_of_head
from .process import seed_generators
from .stopping import StopSignals

ALIGNMENT = 64  # elements, for vector loads
# Redo the step if the estimated loss denominators are off by more than 0.4%, which is bf16's own rounding.
# With no tolerance, nearly every large step would be done twice.
COUNT_TOLERANCE = 2**-8

logger = logging.getLogger("tvlt_fast")


class MicroBatches(Protocol):
    """One rank's share of a step: a list, or anything else that gives the same batches each time it is iterated."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Batch]: ...


class Trainer:
    def __init__(self, task: Task, settings: TrainSettings, ranks: Ranks) -> None:
        self.task = task
        self.settings = settings
        self.ranks = ranks
        self.signals = StopSignals()  # they do nothing until a loop enters them
        self._lockstep = Lockstep(ranks, self.signals)
        model: nn.Module = task.model.to(ranks.device).train()
        ranks.broadcast_([*model.parameters(), *model.buffers()])
        if settings.recompute:
            task.model.set_activation_checkpointing()
        self._flops = FlopCounter(model)
        self._frozen = freeze_encoder(model) if settings.freeze_encoder else []
        self.optimizer: torch.optim.Optimizer = build_optimizer(model, settings)
        is_fp16 = compute_dtype(settings.precision, ranks.device) == torch.float16
        self.loss_scale = LossScale(ranks.device) if is_fp16 else None

        # All gradients and the terms' sums share one buffer: one call zeroes or reduces them all.
        # DistributedDataParallel would not do, as a micro-batch has several backwards, each for some parameters.
        self.parameters = {name: param for name, param in model.named_parameters() if param.requires_grad}
        sizes = [-(-param.numel() // ALIGNMENT) * ALIGNMENT for param in self.parameters.values()]
        self._buffer = torch.zeros(sum(sizes) + len(task.loss_weights), device=ranks.device)
        self._grads, self.sums = self._buffer.split([sum(sizes), len(task.loss_weights)])
        for param, grad in zip(self.parameters.values(), self._grads.split(sizes), strict=True):
            param.grad = grad[: param.numel()].view_as(param)

        self._statistics: list[tuple[Tensor, Tensor]] = []  # each batch norm's, now and as the step found it
        self.grad_norm = torch.zeros((), device=ranks.device)  # of the last step, before clipping
        self.bad_steps = torch.zeros(2, device=ranks.device)  # skipped in all, and non-finite in a row
        self.is_updating = False  # after an error, True means that the weights may be half updated

    def train_step(self, step: int, batches: MicroBatches, estimated_counts: Tensor | None = None) -> Tensor:
        """Compute the gradients of all ranks' `batches`, and update the weights. Steps count from 0.

        Each loss is divided by its count over the whole step. Give `estimated_counts`, for this rank, if reading the
        batches just to count them is too slow. Returns the true counts: `task.means_of(sums, counts)` gives the losses.
        If a GPU runs out of memory, every rank raises OutOfMemory and the model is as it was.
        """
        self._statistics = [(buffer, buffer.clone()) for buffer in self.task.model.buffers()]
        try:
            if self.task.can_cache_gradients:
                counts = self._contrastive_gradients(step, batches)
            elif estimated_counts is None:
                counts = self._lockstep.sum(self.task.count_terms(batches))
                self._accumulate_gradients(step, batches, counts)
            else:
                estimate = self._lockstep.sum(estimated_counts)
                counts = self._lockstep.sum(self._accumulate_gradients(step, batches, estimate))
                if not torch.allclose(estimate, counts, rtol=COUNT_TOLERANCE, atol=0):
                    self._restore_statistics()
                    self._accumulate_gradients(step, batches, counts)
            with self._lockstep.exchange():
                self.ranks.sum_(self._buffer)
        except BaseException:
            self._restore_statistics()
            raise
        self.update_weights(step)
        return counts

    def _accumulate_gradients(self, step: int, batches: MicroBatches, counts: Tensor) -> Tensor:
        """Run the micro-batches one at a time. Returns this rank's counts, as the batches turned out."""
        scales = self._scales(counts)
        own_counts = self.task.count_terms([])
        work = self._lockstep.exchange if self.task.contrasts_clips else self._lockstep.local_work
        with work(), self._fresh_gradients(step):
            for batch in self._on_device(batches):
                own_counts += self.task.count_terms([batch])
                self._run_passes(self.task.passes(batch, self.ranks), scales)
        return own_counts

    def _contrastive_gradients(self, step: int, batches: MicroBatches) -> Tensor:
        """Encode the clips, contrast all their features, and go back through the encoder. Returns the counts."""
        cache = GradientCache(self.task, self.ranks.device, keep_graph=len(batches) == 1)
        with self._fresh_gradients(step):
            with self._lockstep.local_work():
                for batch in self._on_device(batches):
                    with self._autocast():
                        cache.add(batch)
            counts = self._lockstep.sum(cache.counts)
            scales = self._scales(counts)
            with self._lockstep.exchange():
                for number, objective in enumerate(cache.objectives):
                    with self._autocast():
                        sums = objective.contrast(cache.joined(number), self.ranks)
                    self._backward(sums, scales)
            with self._lockstep.local_work():
                for batch in cache.kept_batches or self._on_device(batches):
                    self._replay(cache, batch, scales)
        return counts

    def _replay(self, cache: GradientCache, batch: Batch, scales: dict[str, float]) -> None:
        """Carry one micro-batch's cached gradients back to the weights, and run the task's other objectives."""
        cached = cache.micro_batches.popleft()
        if not cached.is_of(batch):
            logger.warning("Skipping a step, as one of its files changed or failed between its two reads")
            self.sums.fill_(torch.nan)  # so that every rank skips it
            return
        for number in range(len(cache.objectives)):
            with self._autocast():
                sums, cached_grads = cache.replay(cached, number, batch)
            self._backward(sums, scales, cached_grads)
        for objective in self.task.objectives:
            if not objective.contrasts_clips:
                self._run_passes(objective.passes(batch, self.ranks), scales)

    @contextlib.contextmanager
    def _fresh_gradients(self, step: int) -> Iterator[None]:
        """Put around all of a step's passes."""
        self._buffer.zero_()
        if self.settings.freeze_encoder:  # it then gives the features that it will give in inference
            for name, module in self.task.model.named_children():
                module.train(is_of_head(name))
        seeds = np.random.SeedSequence([self.settings.seed, step, self.ranks.rank])  # a resumed run repeats its dropout
        seed_generators(int(seeds.generate_state(1)[0]), self.ranks.device)
        # A backward may wait for a kernel's trial, and only on this thread can a signal end that wait.
        with (
            torch.autograd.set_multithreading_enabled(False),
            ops.fused_gradient_accumulation(),
            self._flops.counting(),
        ):
            yield

    def _on_device(self, batches: MicroBatches) -> Iterator[Batch]:
        for batch in batches:
            self.signals.check()
            yield augmented(batch.to(self.ranks.device), self.settings)

    def _autocast(self) -> contextlib.AbstractContextManager:
        return autocast(self.settings.precision, self.ranks.device)

    def _scales(self, counts: Tensor) -> dict[str, float]:
        """Return each term's weight over its count. A term that the step was not expected to have gets no gradient."""
        terms = zip(self.task.loss_weights.items(), counts.tolist(), strict=True)
        return {term: weight / count if count else 0.0 for (term, weight), count in terms if weight}

    def _run_passes(self, passes: Iterable[Pass], scales: dict[str, float]) -> None:
        for forward in passes:
            with self._autocast():
                sums = forward()
            self._backward(sums, scales)

    def _backward(
        self, sums: dict[str, Tensor], scales: dict[str, float], cached_grads: Iterable[tuple[Tensor, Tensor]] = ()
    ) -> None:
        # A pass may only report, or reach nothing but frozen parameters.
        losses = [total * scales[term] for term, total in sums.items() if term in scales and total.requires_grad]
        if self.loss_scale:
            losses = [loss.float() * self.loss_scale.value for loss in losses]
        roots = [*cached_grads, *((loss, None) for loss in losses)]  # cached gradients have been scaled already
        if roots:
            torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
        terms = list(self.task.loss_weights)
        for term, total in sums.items():
            self.sums[terms.index(term)].add_(total.detach())

    def update_weights(self, step: int) -> None:
        """Clip the gradients and step the optimizer, unless the loss or a gradient is not finite."""
        self.is_updating = True
        # The norm also overflows for a gradient whose square, which AdamW keeps, would.
        self.grad_norm = torch.linalg.vector_norm(self._grads)
        loss = self.sums.sum()
        found_inf = ~(self.grad_norm + loss).isfinite()
        diverged = found_inf
        divisor = None
        if self.loss_scale:
            divisor = self.loss_scale.value.clone()
            self.grad_norm /= divisor
            diverged = found_inf & ~self.loss_scale.update(loss.isfinite(), self.grad_norm.isfinite())
        if self.settings.max_grad_norm:
            excess = (self.grad_norm / self.settings.max_grad_norm).clamp(min=1)
            divisor = excess if divisor is None else excess * divisor
        self.bad_steps.add_(found_inf)
        self.bad_steps[1].mul_(diverged)
        for now, before in self._statistics:
            now.copy_(before.where(found_inf, now))
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.get_lr(step, group["peak_lr"])
        self._step_optimizer(divisor, found_inf)
        self.is_updating = False

    def _step_optimizer(self, divisor: Tensor | None, found_inf: Tensor) -> None:
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # As under a GradScaler, a fused optimizer divides the gradients, or skips the update, on the device.
            self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
            self.optimizer.found_inf = found_inf.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not found_inf:  # for any other optimizer, the host has to wait here
            if divisor is not None:
                self._grads.div_(divisor)
            self.optimizer.step()

    def _restore_statistics(self) -> None:
        for now, before in self._statistics:
            now.copy_(before)

    def close(self) -> None:
        """Give the model back without our gradient buffer, freezing or checkpointing, as it may be the caller's."""
        for param in self.parameters.values():
            param.grad = None
        for param in self._frozen:
            param.requires_grad_(True)
        if self.settings.recompute:
            self.task.model.set_activation_checkpointing(False)

    def take_flops(self) -> int:
        """Return this rank's forward and backward arithmetic since the last call, not counting recomputation."""
        return (1 if self.settings.freeze_encoder else 3) * self._flops.take()

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint needs besides the weights."""
        moments = {
            f"{name}/{key}": value
            for name, param in self.parameters.items()
            for key, value in self.optimizer.state[param].items()
        }
        return moments | self._counters()

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, counter in self._counters().items():
            counter.copy_(state.get(name, counter))  # a run that began on a GPU with bf16 has no loss scale
        for key, value in state.items():
            name, _, moment = key.rpartition("/")
            if name:
                self.optimizer.state[self.parameters[name]][moment] = ops.to_device(value.clone(), self.ranks.device)

    def _counters(self) -> dict[str, Tensor]:
        counters = {"bad_steps": self.bad_steps}
        if self.loss_scale:
            counters |= {"loss_scale": self.loss_scale.value, "loss_scale_steps": self.loss_scale.good_steps}
        return counters
