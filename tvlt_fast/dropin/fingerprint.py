"""Everything that decides what a block computes, bar its weights' values. Blocks that are alike share one probe by it.

torch.compile traces this code, and so guards on all that it reads. Eager calls use snapshot.py, which is quicker.
"""

import functools
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .block import is_plain_linear
from .layouts import LAYOUTS, Layout

STATUS = "_tvlt_status"  # the one attribute that `accelerate` adds to a block

_BOOKKEEPING = frozenset(vars(nn.Module())) | {
    STATUS,
    "forward",
    "_compiled_call_impl",
    "gradient_checkpointing",
    "_gradient_checkpointing_func",
    "_former_parameters",  # of DataParallel's replicas
}
_SCALARS = frozenset([bool, int, float, str, type(None), torch.dtype])
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, type


def fingerprint(block: nn.Module, layout_name: str) -> tuple:
    layout = LAYOUTS[layout_name]
    entries: list = [layout_name]
    kinds: dict[type, None] = {}
    for path, module, is_ours_to_call in parts(block, layout):
        if is_ours_to_call:
            entries.append((path, type(module), called_sizes(module)))
            continue
        values = [(name, _frozen(value)) for name, value in settings(module).items()]
        if path in layout.dropouts:  # we call these, so their rates may differ from block to block and step to step
            values = [(name, value > 0 if type(value) is float else value) for name, value in values]
        shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors(module).items()]
        kind = kind_of(module)
        kinds[kind] = None
        if "config" in vars(module):
            function = attention_table().get(getattr(module.config, "_attn_implementation", None))
            values.append(("attention", _frozen(function)))
        entries.append((path, kind, tuple(values), tuple(shapes), bool(path) and is_watched(module)))
    for owner, names in code_names(tuple(kinds)):
        code = [getattr(owner, name, None) for name in names]
        entries.append(_frozen(code) if isinstance(owner, type) else tuple(code))
    return tuple(entries)


def kind_of(module: nn.Module) -> type:
    """The module's class, as it was before `accelerate`."""
    return getattr(type(module), "_tvlt_original", type(module))


def parts(module: nn.Module, layout: Layout, path: str = "") -> list[tuple[str, nn.Module, bool]]:
    """List a block and its modules, each with its path and whether it is a layer that we call as it is."""
    if is_called(path, module, layout):
        return [(path, module, True)]
    found = [(path, module, False)]
    for name, child in module._modules.items():
        if child is not None:
            found += parts(child, layout, f"{path}.{name}" if path else name)
    return found


def is_called(path: str, module: nn.Module, layout: Layout) -> bool:
    return path in layout.linears and not is_plain_linear(module)


def called_sizes(layer: nn.Module) -> tuple[Any, Any]:
    return getattr(layer, "in_features", None), getattr(layer, "out_features", None)


def settings(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in sorted(vars(module).keys() - _BOOKKEEPING)}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    if not (module._parameters or module._buffers):
        return {}
    held = *module._parameters.items(), *module._buffers.items()
    return {name: tensor for name, tensor in held if tensor is not None}


def is_watched(module: nn.Module) -> bool:
    """Whether someone would miss its being called: it has a hook, or a `forward` of its own."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if module._forward_hooks and not _records_nothing(module):
        return True
    return "forward" in vars(module) and not is_own_forward(module, vars(module)["forward"])


def is_own_forward(module: nn.Module, forward: object) -> bool:
    """Whether this is just the module's bound method, which transformers 4 leaves behind as an attribute."""
    return getattr(forward, "__func__", None) is type(module).forward and getattr(forward, "__self__", None) is module


def _records_nothing(module: nn.Module) -> bool:
    """Whether the only hooks are transformers 5's for attention maps, of which SDPA gives none."""
    recorder = "transformers.utils.output_capturing"
    return (
        hasattr(module, "is_causal")
        and getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
        and all(getattr(hook, "__module__", None) == recorder for hook in module._forward_hooks.values())
    )


def _frozen(value: Any) -> Any:
    if type(value) in _SCALARS:
        # torch.compile may have made a number symbolic.
        return guard_scalar(value) if type(value) in (int, float) and torch.compiler.is_compiling() else value
    if isinstance(value, Tensor):
        return tuple(value.shape)
    if isinstance(value, (tuple, list)):
        return tuple([_frozen(item) for item in value])
    if isinstance(value, dict):
        return tuple([_frozen(item) for item in value.values()])
    if isinstance(value, _FUNCTIONS):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__
    if isinstance(value, functools.partial):
        return _frozen((value.func, value.args, value.keywords))
    if isinstance(value, set) or not hasattr(value, "__dict__"):
        return type(value)
    # Such as a configuration. What it holds in turn, like a thousand class names, is not looked into.
    return tuple([(name, _frozen(item)) for name, item in vars(value).items() if type(item) in _SCALARS])


def attention_table() -> Any:
    """Return the table in which transformers looks up its attention function at every call."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})


def code_names(kinds: tuple[type, ...]) -> list[tuple[Any, tuple[str, ...]]]:
    """List the methods and constants of each of these classes, and the functions of each of their files."""
    files = {file: names for kind in kinds for file, names in _constant_names(kind)[1]}
    found = [(kind, _constant_names(kind)[0]) for kind in kinds] + [(sys.modules[file], files[file]) for file in files]
    return [(owner, names) for owner, names in found if names]


@torch.compiler.assume_constant_result
def _constant_names(kind: type) -> tuple:
    return _names(kind)


@functools.cache
def _names(kind: type) -> tuple:
    bases = kind.__mro__[: kind.__mro__.index(nn.Module)]
    members = {name: value for base in bases for name, value in vars(base).items() if not name.startswith("__")}
    own = tuple(name for name, value in members.items() if type(value) in _SCALARS or _is_function(value))
    files = [base.__module__ for base in bases if base.__module__ in sys.modules]
    return own, tuple(
        (file, tuple(name for name, value in vars(sys.modules[file]).items() if _is_function(value)))
        for file in files
        if not file.startswith("torch.")
    )


def _is_function(value: object) -> bool:
    return type(value) in (types.FunctionType, staticmethod, classmethod)
