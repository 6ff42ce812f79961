"""`accelerate`: each block that the probe recognises becomes a subclass of itself, whose forward runs on our ops."""

import functools
import logging
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..models.transformer import Block
from . import masks
from .layouts import layout_of, run_block
from .probe import Behaviour, Unknown, probe

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("tvlt_fast")
_warn_once = functools.cache(logger.warning)


def accelerate(model: Model) -> Model:
    """Run `model`'s transformer blocks on our ops, in place. See docs/dropin.md."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    outcomes: dict[tuple, Behaviour | str] = {}
    for name, block in model.named_modules():
        if hasattr(block, "_tvlt_behaviour") or (layout := layout_of(block)) is None:
            continue
        if (settings := _settings_of(block)) not in outcomes:  # a stack's blocks are alike, and are probed once
            try:
                if _is_patched(block):
                    raise Unknown("its forward has been replaced")
                outcomes[settings] = probe(block, layout)
            except Unknown as error:
                outcomes[settings] = str(error)
                logger.warning("%s (%s) and its like keep their own code: %s", name, type(block).__name__, error)
        if isinstance(behaviour := outcomes[settings], Behaviour):
            vars(block).pop("forward", None)
            vars(block).update(_tvlt_behaviour=behaviour, _tvlt_parts=_parts_of(block))
            block.__class__ = _accelerated(type(block))  # type: ignore[arg-type]
    if not accelerated_modules(model):
        logger.warning(
            "%s has no transformer block that can be accelerated, and is left as it is", type(model).__name__
        )
    return model


def accelerated_modules(model: nn.Module) -> list[str]:
    """The names of the modules that run on our ops."""
    return [name for name, each in model.named_modules() if isinstance(each, Block) or hasattr(each, "_tvlt_behaviour")]


def _settings_of(block: nn.Module) -> tuple:
    def plain(module: nn.Module) -> tuple:
        return tuple(item for item in vars(module).items() if isinstance(item[1], int | float | str | None))

    return tuple((type(each), each.extra_repr(), _is_patched(each), plain(each)) for each in block.modules())


def _parts_of(block: nn.Module) -> list[tuple[type, bool]]:
    """What a user may change later: a layer swapped for LoRA's, or a dropout switched on."""
    return [(type(each), bool(getattr(each, "p", 0))) for each in list(block.modules())[1:]]


def _is_patched(module: nn.Module) -> bool:
    # transformers leaves the bound original behind, once it has recorded a module's outputs.
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _is_watched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(each) for each in hooks) or _is_patched(module)


def _obstacle(block: Any, x: Any, given: dict[str, Any]) -> str | None:
    behaviour, inner = block._tvlt_behaviour, list(block.modules())[1:]
    if not isinstance(x, Tensor) or x.ndim != 3 or x.is_nested or x.numel() == 0:
        return "its input is not [batch, length, width]"
    for name, value in given.items():
        if value is not behaviour.defaults.get(name) and (name in behaviour.defaults or value is not False):
            return f"{name} is given"
    if _parts_of(block) != block._tvlt_parts:
        return "its layers have changed since it was accelerated"
    if any(_is_watched(each) for each in inner):
        return "one of its layers has a hook"
    if not behaviour.trains and any(each.training for each in (block, *inner)):
        return "it has dropout inside its attention or its MLP"
    return None


@functools.cache
def _accelerated(original: type) -> type:
    @functools.wraps(original.forward)  # type: ignore[attr-defined]
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        behaviour: Behaviour = self._tvlt_behaviour
        names, keys = list(behaviour.defaults), None
        given = dict(zip([*names, *map(str, range(len(arguments)))], arguments, strict=False)) | keywords
        x, mask = given.pop(names[0], None), given.pop(behaviour.mask_name or "", None)
        if (obstacle := _obstacle(self, x, given)) is None and mask is not None:
            kind = masks.kind_of(mask, x)
            if kind is None or kind not in behaviour.mask_kinds:
                obstacle = "its mask is not a key mask"
            elif (keys := masks.read_mask(mask, kind)) is None:
                obstacle = masks.INEXACT
        if obstacle is None:
            out = run_block(self, behaviour.layout, x, keys)
            return (out,) if behaviour.returns_tuple else out
        if not torch.compiler.is_compiling():
            _warn_once("%s runs its own code where %s", original.__name__, obstacle)
        return original.forward(self, *arguments, **keywords)  # type: ignore[attr-defined]

    def reduce(self: Any, _protocol: int) -> tuple:
        return _blank, (original,), self.__getstate__()  # pickle could not find this class by its name

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original,), members)


def _blank(original: type) -> Any:
    return object.__new__(_accelerated(original))
