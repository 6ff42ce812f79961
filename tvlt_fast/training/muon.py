"""Muon (Jordan et al., 2024) for the blocks' matrices, beside AdamW for all else, as one optimizer.

torch.optim.Muon cannot skip a step without the host reading `found_inf`, and orthogonalises one matrix at a time.
"""

import collections
import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients of x, x^3 and x^5
ITERATIONS = 5
ADAMW_RMS = 0.2  # updates are scaled to this, so that AdamW's learning rate and decay suit both (Liu et al., 2025)


class MuonWithAdamW(torch.optim.Optimizer):
    """Takes over from `adamw` the groups that have `muon` set."""

    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, adamw: torch.optim.AdamW) -> None:
        super().__init__(adamw.param_groups, {})
        adamw.param_groups = [group for group in self.param_groups if not group["muon"]]
        adamw.state = self.state
        self._adamw: Any = adamw

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._adamw.grad_scale = self.grad_scale
        self._adamw.found_inf = self.found_inf
        self._adamw.step()
        for group in self.param_groups:
            by_shape = collections.defaultdict(list)
            for param in group["params"] if group["muon"] else ():
                by_shape[param.shape].append(param)
            for params in by_shape.values():
                self._update(params, group["lr"], group["weight_decay"])

    def _update(self, params: list[Tensor], lr: float, weight_decay: float) -> None:
        """Step matrices of one shape together."""
        for param in params:
            if "momentum" not in self.state[param]:
                self.state[param]["momentum"] = torch.zeros_like(param)
        momenta = [self.state[param]["momentum"] for param in params]
        grads = torch.stack([param.grad for param in params if param.grad is not None])
        if self.grad_scale is not None:
            grads /= self.grad_scale
        before = torch.stack(momenta)
        after = before.lerp(grads, 1 - MOMENTUM)
        direction = orthogonalise(grads.lerp(after, MOMENTUM))  # Nesterov's look ahead
        steps = torch.stack(params).mul_(-lr * weight_decay)
        steps.add_(direction, alpha=-lr * ADAMW_RMS * math.sqrt(max(params[0].shape)))
        if self.found_inf is not None:
            after = after.where(self.found_inf == 0, before)
            steps = steps.where(self.found_inf == 0, 0)
        torch._foreach_copy_(momenta, after.unbind())
        torch._foreach_add_(params, steps.unbind())


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near 1, by Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0):
        x = x.bfloat16()
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if is_tall else x
