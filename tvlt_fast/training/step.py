"""One optimiser step. The host never waits for the device in here."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch
from ..errors import OutOfMemory
from ..models.transformer import Transformer
from ..ranks import Ranks
from ..recipes.recipe import TrainSettings
from ..recipes.runtime import autocast
from ..tasks import Task


class Stepper:
    def __init__(self, task: Task, settings: TrainSettings, ranks: Ranks) -> None:
        self.task, self.settings, self.ranks = task, settings, ranks
        if ranks.device.type == "cuda":
            # The host only plans, on small tensors. Waking a pool of threads for each can outlast the GPU's whole step.
            torch.set_num_threads(1)
        model: nn.Module = task.model.to(ranks.device).train()
        self.stacks = [module for module in model.modules() if isinstance(module, Transformer)]
        for stack in self.stacks:
            stack.recompute = settings.recompute

        # All gradients and the terms' sums share one buffer: one call zeroes, reduces or checks them all.
        # DistributedDataParallel would not do, as a micro-batch has several backwards, each for some parameters.
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        sizes = [-(-each.numel() // 64) * 64 for each in self.parameters.values()]  # aligned for vector loads
        self._buffer = torch.zeros(sum(sizes) + len(task.loss_weights), device=ranks.device)
        *gradients, self.sums = self._buffer.split([*sizes, len(task.loss_weights)])
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient[: parameter.numel()].view_as(parameter)

        decays = {name: name.endswith("weight") and each.ndim > 1 for name, each in self.parameters.items()}
        groups: list[dict[str, Any]] = [
            {
                "params": [each for name, each in self.parameters.items() if decays[name] == wanted],
                "weight_decay": decay,
            }
            for wanted, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, settings.beta2), eps=settings.adam_epsilon, fused=True)
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self.bad_steps = torch.zeros(2, device=ranks.device)  # in all, and in the present streak
        self.is_updating = False  # after an error, True means that the weights may be half updated

    def step(self, number: int, batches: Sequence[Batch]) -> Tensor:
        """A whole step on batches in hand. Returns the counts that `sums` is over."""
        counts = self.begin(self.task.count_terms(batches))
        self.accumulate(batches, counts)
        self.finish(number)
        return counts

    def begin(self, own_counts: Tensor) -> Tensor:
        """From this rank's counts to the step's, by which each micro-batch's sums are divided."""
        self._buffer.zero_()
        self._statistics = [(each, each.clone()) for each in self.task.model.buffers()]  # of batch norms
        return self.ranks.sum_(own_counts)

    def accumulate(self, batches: Iterable[Batch], counts: Tensor) -> None:
        """The gradients of all the step's micro-batches, which are taken one at a time."""
        with ops.fused_gradient_accumulation():
            for batch in batches:
                self._forward_backward(batch, counts)

    def _forward_backward(self, batch: Batch, counts: Tensor) -> None:
        places = {term: place for place, term in enumerate(self.task.loss_weights)}
        # A term that the step was not expected to have gets no gradient.
        terms = zip(self.task.loss_weights.items(), counts.tolist(), strict=True)
        scales = {term: weight / count if count else 0.0 for (term, weight), count in terms if weight}
        try:
            for forward in self.task.passes(batch.to(self.ranks.device), self.ranks):
                with autocast(self.settings.precision, self.ranks.device):
                    sums = forward()
                torch.stack([total * scales[term] for term, total in sums.items() if term in scales]).sum().backward()
                for term, total in sums.items():
                    self.sums[places[term]].add_(total.detach())
        except torch.OutOfMemoryError as error:
            lower = "--batch" if self.task.contrasts_clips else "--micro-batch, which leaves the result as it is"
            raise OutOfMemory(
                f"the GPU ran out of memory with {len(batch.clips)} clips at once. Lower {lower}, or pass --recompute"
            ) from error

    def finish(self, number: int) -> None:
        """Update the weights, unless any rank's loss or gradient is not finite."""
        self.ranks.sum_(self._buffer)
        # The norm also overflows for a gradient whose square, which AdamW keeps, would.
        is_bad = (~torch.linalg.vector_norm(self._buffer).isfinite()).float()
        self.is_updating = True
        self.bad_steps += is_bad
        self.bad_steps[1:] *= is_bad
        for now, before in self._statistics:
            now.copy_(before.where(is_bad > 0, now))
        for group in self.optimiser.param_groups:
            group["lr"] = self.settings.get_lr(number)
        # As under a GradScaler, the fused optimiser then skips the update on the device.
        self.optimiser.grad_scale, self.optimiser.found_inf = None, is_bad  # type: ignore[attr-defined]
        self.optimiser.step()
        self._statistics = []
        self.is_updating = False

    def abandon(self) -> None:
        """Leave the model as the last whole step left it."""
        for now, before in self._statistics:
            now.copy_(before)

    def take_flops(self) -> int:
        """This rank's forward and backward arithmetic since the last call, not counting recomputation."""
        flops = 3 * sum(stack.forward_flops for stack in self.stacks)
        for stack in self.stacks:
            stack.forward_flops = 0
        return flops

    def state(self) -> dict[str, Tensor]:
        moments = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimiser.state[parameter].items()
        }
        return moments | {"bad_steps": self.bad_steps}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.bad_steps[0] = state["bad_steps"][0]  # a resumed run starts a new streak
        for key, value in state.items():
            name, _, moment = key.rpartition("/")
            if name:
                self.optimiser.state[self.parameters[name]][moment] = ops.to_device(value.clone(), self.ranks.device)
