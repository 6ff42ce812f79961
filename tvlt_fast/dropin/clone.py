"""A clone of a block that is safe to run: the same code and settings, on random float64 weights on the CPU."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .fingerprint import called_sizes, is_called, settings, tensors
from .layouts import Layout


class CalledLinear(nn.Module):
    """In place of a layer that we call. Its `weight` is a decoy, which shows up a block that reads it instead."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = _random((out_features, in_features))
        self.bias = _random((out_features,))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, -self.weight, self.bias)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Suspend the caller's modes, since we may be in the middle of their forward, even a checkpointed one."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng([]),
    ):
        yield


def random_clone(module: nn.Module, layout: Layout, path: str = "") -> nn.Module:
    """Clone a module part by part, with random weights. deepcopy would copy hooks too, and FSDP forbids it."""
    if is_called(path, module, layout):
        return CalledLinear(*called_sizes(module))
    clone: Any = object.__new__(getattr(module, "_tvlt_original", type(module)))
    nn.Module.__init__(clone)
    for name, value in settings(module).items():
        if isinstance(value, Tensor):  # DataParallel and the first FSDP keep weights as plain attributes
            value = _random(value.shape)
        vars(clone)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    if hasattr(module, "gradient_checkpointing"):
        clone.gradient_checkpointing = False
    clone._parameters = dict.fromkeys([*module._parameters, *module._buffers])
    clone._parameters |= {name: _random(tensor.shape) for name, tensor in tensors(module).items()}
    for name, child in module._modules.items():
        clone._modules[name] = None if child is None else random_clone(child, layout, f"{path}.{name}".lstrip("."))
    return clone


def _random(shape: tuple[int, ...]) -> nn.Parameter:
    scale = shape[-1] ** -0.5 if len(shape) > 1 else 1
    return nn.Parameter(torch.randn(shape).double().mul_(scale), requires_grad=False)
