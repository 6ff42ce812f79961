"""One optimizer step. The host never waits for the device in here."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch
from ..errors import OutOfMemory
from ..models.flops import FlopCounter
from ..ranks import Ranks
from ..recipes.runtime import autocast
from ..recipes.training_settings import TrainSettings
from ..tasks import Task
from ..tasks.task import Pass
from .augment import augmented
from .gradient_cache import GradientCache
from .optimizer import build_optimizer, freeze_encoder, is_of_head

ALIGNMENT = 64  # elements, for vector loads

logger = logging.getLogger("tvlt_fast")


class Trainer:
    def __init__(self, task: Task, settings: TrainSettings, ranks: Ranks) -> None:
        self.task = task
        self.settings = settings
        self.ranks = ranks
        model: nn.Module = task.model.to(ranks.device).train()
        ranks.broadcast_([*model.parameters(), *model.buffers()])
        if settings.recompute:
            task.model.set_activation_checkpointing()
        self._flops = FlopCounter(model)
        self._frozen = freeze_encoder(model) if settings.freeze_encoder else []
        self.optimizer = build_optimizer(model, settings)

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
        self.bad_steps = torch.zeros(2, device=ranks.device)  # in all, and in the present streak
        self.is_updating = False  # after an error, True means that the weights may be half updated

    def train_step(self, step: int, batches: Sequence[Batch]) -> Tensor:
        """A whole step on batches in hand. Returns the counts that `sums` is over."""
        if len(batches) > 1 and self.task.can_cache_gradients:
            cache = self.cache_features(batches)
            counts = self.begin(cache.counts)
            self.contrast(cache, counts)
            self.replay(cache, batches, counts)
        else:
            counts = self.begin(self.task.count_terms(batches))
            self.accumulate(batches, counts)
        self.finish(step)
        return counts

    def begin(self, own_counts: Tensor) -> Tensor:
        """From this rank's counts to the step's, by which each micro-batch's sums are divided."""
        self._buffer.zero_()
        self._statistics = [(buffer, buffer.clone()) for buffer in self.task.model.buffers()]
        self._set_modes()
        return self.ranks.sum_(own_counts)

    def _set_modes(self) -> None:
        if self.settings.freeze_encoder:  # it then gives the features that it will give in inference
            for name, module in self.task.model.named_children():
                module.train(is_of_head(name))

    def accumulate(self, batches: Iterable[Batch], counts: Tensor) -> None:
        """Gradient accumulation over the step's micro-batches, which are taken one at a time."""
        scales = self._scales(counts)
        with ops.fused_gradient_accumulation(), self._flops.counting():
            for batch in batches:
                with self._holding(batch) as on_device:
                    self._run_passes(self.task.passes(on_device, self.ranks), scales)

    def cache_features(self, batches: Iterable[Batch]) -> GradientCache:
        """Gradient caching's first pass, which also counts the terms, and so comes before `begin`."""
        self._set_modes()
        cache = GradientCache(self.task, self.ranks.device)
        for batch in batches:
            with self._holding(batch) as on_device, self._autocast():
                cache.add(on_device)
        return cache

    def contrast(self, cache: GradientCache, counts: Tensor) -> None:
        """Give the cached features their gradients. Of gradient caching, only this exchanges with other ranks."""
        scales = self._scales(counts)
        try:
            for number, objective in enumerate(cache.objectives):
                with self._autocast():
                    sums = objective.contrast(cache.joined(number), self.ranks)
                self._backward(sums, scales)
        except torch.OutOfMemoryError as error:
            raise OutOfMemory("the GPU ran out of memory for the features of a whole step. Lower --batch") from error

    def replay(self, cache: GradientCache, batches: Iterable[Batch], counts: Tensor) -> None:
        """Gradient caching's second pass, over the same micro-batches."""
        scales = self._scales(counts)
        others = [objective for objective in self.task.objectives if not objective.contrasts_clips]
        with ops.fused_gradient_accumulation(), self._flops.counting():
            for batch in batches:
                cached = cache.micro_batches.popleft()
                if not cached.is_of(batch):
                    logger.warning("Skipping a step, as one of its files changed or failed between its two reads")
                    self.sums.fill_(torch.nan)  # so that every rank skips it
                    continue
                with self._holding(batch) as on_device:
                    for number in range(len(cache.objectives)):
                        with self._autocast():
                            sums, cached_grads = cache.replay(cached, number, on_device)
                        self._backward(sums, scales, cached_grads)
                    for objective in others:
                        self._run_passes(objective.passes(on_device, self.ranks), scales)

    @contextlib.contextmanager
    def _holding(self, batch: Batch) -> Iterator[Batch]:
        """The batch on the device, augmented."""
        try:
            yield augmented(batch.to(self.ranks.device), self.settings)
        except torch.OutOfMemoryError as error:
            can_split = self.task.can_cache_gradients or not self.task.contrasts_clips
            flag = "--micro-batch, which leaves the result as it is" if can_split else "--batch"
            raise OutOfMemory(
                f"the GPU ran out of memory with {len(batch.clips)} clips at once. Lower {flag}, or pass --recompute"
            ) from error

    def _autocast(self) -> contextlib.AbstractContextManager:
        return autocast(self.settings.precision, self.ranks.device)

    def _scales(self, counts: Tensor) -> dict[str, float]:
        """A term that the step was not expected to have gets no gradient."""
        terms = zip(self.task.loss_weights.items(), counts.tolist(), strict=True)
        return {term: weight / count if count else 0.0 for (term, weight), count in terms if weight}

    def _run_passes(self, passes: Iterable[Pass], scales: dict[str, float]) -> None:
        for forward in passes:
            with self._autocast():
                sums = forward()
            self._backward(sums, scales)

    def _backward(
        self, sums: dict[str, Tensor], scales: dict[str, float], cached_grads: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> None:
        # A pass may only report, or reach nothing but frozen parameters.
        losses = [total * scales[term] for term, total in sums.items() if term in scales and total.requires_grad]
        # The gradient of this product is the cached one.
        losses += [(features * grad).sum(dtype=torch.float32) for features, grad in cached_grads]
        if losses:
            torch.stack(losses).sum().backward()
        terms = list(self.task.loss_weights)
        for term, total in sums.items():
            self.sums[terms.index(term)].add_(total.detach())

    def finish(self, step: int) -> None:
        """Update the weights, unless any rank's loss or gradient is not finite."""
        self.ranks.sum_(self._buffer)
        # The norm also overflows for a gradient whose square, which AdamW keeps, would.
        self.grad_norm = torch.linalg.vector_norm(self._grads)
        is_bad = ((self.grad_norm + self.sums.sum()) * 0).nan_to_num(1.0)  # isfinite would take six launches
        self.is_updating = True
        self.bad_steps += is_bad
        self.bad_steps[1:] *= is_bad
        for now, before in self._statistics:
            now.copy_(before.where(is_bad > 0, now))
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.get_lr(step, group["peak_lr"])
        # As under a GradScaler, the fused optimizer divides the gradients, or skips the update, on the device.
        limit = self.settings.max_grad_norm
        self.optimizer.grad_scale = (self.grad_norm / limit).clamp(min=1) if limit else None  # type: ignore[attr-defined]
        self.optimizer.found_inf = is_bad  # type: ignore[attr-defined]
        self.optimizer.step()
        self._statistics = []
        self.is_updating = False

    def abandon(self) -> None:
        """Leave the model as the last whole step left it."""
        for now, before in self._statistics:
            now.copy_(before)

    def close(self) -> None:
        """The model may be the caller's, who should not be left with our buffer or our freezing."""
        for param in self.parameters.values():
            param.grad = None
        for param in self._frozen:
            param.requires_grad_(True)
        if self.settings.recompute:
            self.task.model.set_activation_checkpointing(False)

    def take_flops(self) -> int:
        """This rank's forward and backward arithmetic since the last call, not counting recomputation."""
        return (1 if self.settings.freeze_encoder else 3) * self._flops.take()

    def state(self) -> dict[str, Tensor]:
        moments = {
            f"{name}/{key}": value
            for name, param in self.parameters.items()
            for key, value in self.optimizer.state[param].items()
        }
        return moments | {"bad_steps": self.bad_steps}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.bad_steps[0] = state["bad_steps"][0]  # a resumed run starts a new streak
        for key, value in state.items():
            name, _, moment = key.rpartition("/")
            if name:
                self.optimizer.state[self.parameters[name]][moment] = ops.to_device(value.clone(), self.ranks.device)
