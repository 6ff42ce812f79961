"""Second derivatives, which our kernels lack. Only the backward can know that they are wanted.

So a block that had them notes its inputs, and a backward with `create_graph=True` computes it again in PyTorch.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import get_device_states, set_device_states

import tvlt_kernels as ops

from .masks import in_graph

Compute = Callable[[Tensor], Tensor]


def twice_differentiable(block: nn.Module, x: Tensor, fast: Compute, plain: Compute) -> Tensor:
    """Compute `fast(x)`, with the higher derivatives of `plain(x)`. Both read the weights of `block`."""
    weights = {
        f"{path}.{name}": value
        for path, module in block.named_modules(prefix="block")
        for name, value in (module._parameters | vars(module)).items()  # DataParallel's are plain attributes
        if isinstance(value, Tensor)
    }
    replay = _Replay(block, plain, tuple(weights), _autocast_dtype(x), _random_state(x))
    return _Note.apply(fast(x), replay, x, *weights.values())


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def _random_state(x: Tensor) -> tuple | None:
    if in_graph(x):  # a generator cannot be read during capture
        return None
    return torch.get_rng_state(), *get_device_states(x)


class _Computing(nn.Module):
    """For functional_call, which would otherwise run the block's own forward and hooks."""

    def __init__(self, block: nn.Module, compute: Compute) -> None:
        super().__init__()
        self.block = block
        self.forward = compute


@dataclasses.dataclass(frozen=True)
class _Replay:
    block: nn.Module
    compute: Compute
    names: tuple[str, ...]
    autocast_dtype: torch.dtype | None
    random_state: tuple | None

    def __call__(self, x: Tensor, *weights: Tensor) -> Tensor:
        """On the weights of the first time, which the block may no longer hold, as in meta-learning."""
        named = dict(zip(self.names, weights, strict=True))
        with contextlib.ExitStack() as stack:
            stack.enter_context(ops.use_backend("reference"))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.autocast(x.device.type, self.autocast_dtype, self.autocast_dtype is not None))
            if self.random_state:
                host_state, devices, device_states = self.random_state
                stack.enter_context(torch.random.fork_rng(devices))
                torch.set_rng_state(host_state)
                set_device_states(devices, device_states, device_type=x.device.type)
            return torch.func.functional_call(_Computing(self.block, self.compute), named, x, tie_weights=False)


class _Note(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, replay: _Replay, *inputs: Tensor) -> Tensor:
        ctx.replay = replay
        ctx.save_for_backward(*inputs)
        ctx.mark_dirty(out)  # or it would come back as a view
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return d_out, None, *(None for _ in wanted)
        (fast, _), *edges = ctx.next_functions
        _detach_gradients(fast, {node for node, _ in edges})
        # Aliases, so that no gradient is counted twice where the tokens themselves depend on these weights.
        inputs = [tensor.view_as(tensor) if tensor.requires_grad else tensor for tensor in ctx.saved_tensors]
        leaves = [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(ctx.replay(*inputs), leaves, d_out, create_graph=True, allow_unused=True))
        return torch.zeros_like(d_out), None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def _detach_gradients(last: Node, inputs: set[Node]) -> None:
    """The fast graph still runs, on zeros. Its results must be constants, or they would be differentiated in turn."""
    pending = [last]
    seen = {last, None, *inputs}
    while pending:
        node: Any = pending.pop()
        if node.name() != "ToCopyBackward0":  # autocast shares a weight's cast with other calls
            node.register_hook(_detached)
        earlier = {before for before, _ in node.next_functions} - seen
        seen |= earlier
        pending += earlier


def _detached(gradients: tuple, _given: tuple) -> tuple:
    return tuple(None if gradient is None else gradient.detach() for gradient in gradients)
