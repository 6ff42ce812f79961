"""Makes a launcher a PyTorch op, and spares plain eager calls the cost of the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def is_untransformed(tensor: torch.Tensor) -> bool:
    """Whether this is eager mode on an ordinary tensor, where an autograd.Function can stand in for an op."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and forward_ad._current_level < 0
    )


class RegisteredOp:
    """Decorates a launcher, which becomes `torch.ops.tvlt_kernels.<its name>`.

    The launcher doubles as the op's shape function: under tracing it allocates its outputs and launches nothing.
    """

    def __init__(self, launcher: Callable[..., Any]) -> None:
        self._launcher = launcher
        self._op = torch.library.custom_op(f"tvlt_kernels::{launcher.__name__}", launcher, mutates_args=())
        self._op.register_fake(launcher)
        self._with_gradient: Callable[..., Any] = self._op  # which raises if a gradient is asked of it

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        self._op.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._launcher(*inputs)
            setup_context(ctx, inputs, output)
            return output

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._launcher.__name__, (torch.autograd.Function,), members)
        self._with_gradient = function.apply

    def __call__(self, *inputs: Any) -> Any:
        if not is_untransformed(inputs[0]) or torch._C._len_torch_dispatch_stack():  # a mode must see the op
            return self._op(*inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return self._with_gradient(*inputs)
        return self._launcher(*inputs)
