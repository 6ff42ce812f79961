"""One optimizer step. The host never waits for the device in here."""

from collections.abc import Iterable, Sequence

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
from .augment import augmented
from .optimizer import build_optimizer, freeze_encoder, is_of_head

ALIGNMENT = 64  # elements, for vector loads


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
        counts = self.begin(self.task.count_terms(batches))
        self.accumulate(batches, counts)
        self.finish(step)
        return counts

    def begin(self, own_counts: Tensor) -> Tensor:
        """From this rank's counts to the step's, by which each micro-batch's sums are divided."""
        self._buffer.zero_()
        self._statistics = [(buffer, buffer.clone()) for buffer in self.task.model.buffers()]
        if self.settings.freeze_encoder:  # it then gives the features that it will give in inference
            for name, module in self.task.model.named_children():
                module.train(is_of_head(name))
        return self.ranks.sum_(own_counts)

    def accumulate(self, batches: Iterable[Batch], counts: Tensor) -> None:
        """Gradient accumulation over the step's micro-batches, which are taken one at a time."""
        with ops.fused_gradient_accumulation(), self._flops.counting():
            for batch in batches:
                try:
                    self._forward_backward(batch, counts)
                except torch.OutOfMemoryError as error:
                    flag = "--batch" if self.task.contrasts_clips else "--micro-batch, which leaves the result as it is"
                    raise OutOfMemory(
                        f"the GPU ran out of memory with {len(batch.clips)} clips at once. Lower {flag}, "
                        "or pass --recompute"
                    ) from error

    def _forward_backward(self, batch: Batch, counts: Tensor) -> None:
        places = {term: place for place, term in enumerate(self.task.loss_weights)}
        # A term that the step was not expected to have gets no gradient.
        terms = zip(self.task.loss_weights.items(), counts.tolist(), strict=True)
        scales = {term: weight / count if count else 0.0 for (term, weight), count in terms if weight}
        batch = augmented(batch.to(self.ranks.device), self.settings)
        for forward in self.task.passes(batch, self.ranks):
            with autocast(self.settings.precision, self.ranks.device):
                sums = forward()
            # A pass may only report, or reach nothing but frozen parameters.
            losses = [total * scales[term] for term, total in sums.items() if term in scales and total.requires_grad]
            if losses:
                torch.stack(losses).sum().backward()
            for term, total in sums.items():
                self.sums[places[term]].add_(total.detach())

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
