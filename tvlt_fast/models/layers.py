"""How parameters start, and when a fused op may stand in for a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.overrides import TorchFunctionMode

LEARNED_STD = 0.02


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(LEARNED_STD * torch.randn(shape))


class SkipUniformInit(TorchFunctionMode):
    """Leaves the matrices of new layers unfilled. Drawing them takes longer than loading the ones that replace them."""

    def __torch_function__(self, func: Callable, _types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.uniform_, nn.init.kaiming_uniform_):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):  # a buffer may not be among the stored tensors
                return tensor
        return func(*args, **kwargs)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether nobody would miss its being called, so that a fused op may read its parameters instead.

    It is not so for a subclass or a wrapper (LoRA, FSDP), or with a hook, a patched `forward` or a quantised weight.
    """
    if type(module) is not kind or "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    has_own_types = all(param is None or type(param) is nn.Parameter for param in module._parameters.values())
    return has_own_types and not has_global_hooks()


def has_global_hooks() -> bool:
    forward = global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks
    return bool(forward or global_hooks._global_backward_hooks or global_hooks._global_backward_pre_hooks)
