"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018), whose small gradients would otherwise round to zero."""

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000  # steps without an overflow, after which the scale doubles


class LossScale:
    """It stays on the device. torch's GradScaler would unscale in a pass of its own before gradients can be clipped."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), INITIAL_SCALE, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, loss_is_finite: Tensor, gradient_is_finite: Tensor) -> Tensor:
        """Halve the scale if it made the gradient overflow, and return whether it did."""
        overflowed = loss_is_finite & ~gradient_is_finite & (self.value > 1)
        self.good_steps.copy_(torch.where(gradient_is_finite, self.good_steps + 1, 0))
        grows = self.good_steps == GROWTH_INTERVAL
        self.good_steps.masked_fill_(grows, 0)
        self.value.mul_(torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0)))
        return overflowed
