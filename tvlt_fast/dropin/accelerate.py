"""`accelerate`: each block that the probe recognises becomes a subclass of itself, whose forward runs on our ops."""

import collections
import functools
import inspect
import types
from typing import Any, TypeVar

from torch import nn

from ..models.transformer import Block
from . import plans
from .call import call
from .fingerprint import STATUS, is_own_forward
from .layouts import LAYOUTS, missing_parts
from .plans import Status, logger, plan_for, status_of
from .probe import Plan

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, always: bool = False, precision: str = "auto") -> Model:
    """Run `model`'s transformer blocks on our ops, in place. See docs/dropin.md.

    A block keeps to its own code wherever ours would be no faster, unless `always`. With `precision` "int8", inference
    on a CPU runs in that; "auto" keeps the model's own.
    """
    _check_is_module("accelerate", model)
    if precision not in ("auto", "int8"):
        raise ValueError(f"precision must be auto or int8, not {precision!r}; for bf16, use torch.autocast")
    declined = collections.defaultdict(list)
    for name, block in _candidates(model).items():
        layout_name, verdict = _examine(block)
        if isinstance(verdict, Plan):
            _install(block, Status(layout_name, always, verdict, wants_int8=precision == "int8"))
        else:
            declined[type(block).__name__, verdict].append(name or "the model")
    for (kind, reason), names in declined.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.warning("%s%s (%s) cannot be accelerated: %s", names[0], others, kind, reason)
    if not declined and not acceleration_report(model):
        logger.warning(
            "%s has no transformer block, a module with two norms and an attention, and is left as it is",
            type(model).__name__,
        )
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place."""
    _check_is_module("restore", model)
    for block in model.modules():
        if status_of(block) is not None:
            delattr(block, STATUS)
            plans.blocks.discard(block)
            _set_class(block, _restored(type(block)))
    return model


def accelerated_modules(model: nn.Module) -> list[str]:
    """List the modules that run on our ops: as they are now, and at their last call if they had one."""
    return [name for name, reason in acceleration_report(model).items() if reason is None]


def acceleration_report(model: nn.Module) -> dict[str, str | None]:
    """Map each module that looks like a transformer block to why it runs its own code, or to None."""
    _check_is_module("acceleration_report", model)
    candidates = _candidates(model)
    return {
        name: None if isinstance(module, Block) else _obstacle(module)
        for name, module in model.named_modules()
        if name in candidates or isinstance(module, Block)
    }


def _check_is_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")


def _candidates(model: nn.Module) -> dict[str, nn.Module]:
    """Find the innermost modules that have a known layout, or else two norms and an attention."""
    found: dict[str, nn.Module] = {}
    around: set[str] = set()  # wrappers that pass attributes on, like PEFT's, would look like the block inside
    for name, module in reversed(list(model.named_modules())):
        if name not in around and (status_of(module) or isinstance(module, Block) or _looks_like_a_block(module)):
            steps = name.split(".")
            around |= {".".join(steps[:depth]) for depth in range(len(steps))}
            if not isinstance(module, Block):
                found[name] = module
    return dict(reversed(found.items()))


def _looks_like_a_block(module: nn.Module) -> bool:
    if any(not missing_parts(module, layout) for layout in LAYOUTS.values()):
        return True
    kinds = [type(part).__name__.lower() for part in list(module.modules())[1:]]
    return sum("norm" in kind for kind in kinds) >= 2 and any("attention" in kind or "attn" in kind for kind in kinds)


def _examine(block: nn.Module) -> tuple[str, Plan | str]:
    """Return the block's nearest layout, and the probe's verdict."""
    layout_name = min(LAYOUTS, key=lambda name: len(missing_parts(block, LAYOUTS[name])))
    missing = missing_parts(block, LAYOUTS[layout_name])
    if missing:
        return layout_name, f"its layout is unknown; the nearest, {layout_name}, would have {', '.join(missing)}"
    if not _reaches_class(block):
        return layout_name, "its forward has been replaced"
    return layout_name, plan_for(block, layout_name)


def _reaches_class(block: nn.Module) -> bool:
    """Whether a call goes to the class's forward, if only through wrappers that say what they wrap."""
    if "forward" not in vars(block):
        return True
    is_own = functools.partial(is_own_forward, block)
    innermost = inspect.unwrap(vars(block)["forward"], stop=is_own)
    # A wrapper from before `accelerate` has hold of the original method.
    return is_own(innermost) and (innermost is vars(block)["forward"] or status_of(block) is not None)


def _obstacle(block: nn.Module) -> str | None:
    _, verdict = _examine(block)
    status = status_of(block)
    if isinstance(verdict, str):
        return verdict
    return "it has not been accelerated" if status is None else status.obstacle


def _install(block: nn.Module, status: Status) -> None:
    if not hasattr(block, "_tvlt_original"):
        original: Any = type(block)
        _set_class(block, _accelerated(original))
    setattr(block, STATUS, status)
    plans.blocks.add(block)


def _set_class(block: nn.Module, kind: type) -> None:
    if is_own_forward(block, vars(block).get("forward")):  # it would hide the new class's
        del block.forward
    block.__class__ = kind


# A subclass, since a forward set on the instance would bypass transformers' activation checkpointing, and would
# stay bound to the first GPU's block in DataParallel's replicas.
@functools.cache
def _accelerated(original: Any) -> Any:
    def dispatch(self: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> Any:
        return call(self, original.forward, arguments, keywords)

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return dispatch(self, arguments, keywords)

    def reduce(self: nn.Module, _protocol: int) -> tuple:
        return _blank, (original,), self.__getstate__()  # pickle could not find this class by its name

    members = {
        "forward": _disguised(forward, original.forward),
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_tvlt_original": original,
    }
    return type(original.__name__, (original,), members)


def _disguised(wrapper: Any, wrapped: Any) -> Any:
    """Give a wrapper the globals of what it wraps, as TorchScript compiles that one's source with this one's names."""
    namespace = getattr(inspect.unwrap(wrapped), "__globals__", {})
    return functools.wraps(wrapped)(types.FunctionType(wrapper.__code__, namespace, closure=wrapper.__closure__))


def _blank(original: type) -> nn.Module:
    block: nn.Module = object.__new__(_accelerated(original))
    plans.blocks.add(block)
    return block


def _restored(kind: Any) -> type:
    """Return the class without ours among its bases. `fully_shard` may have put one of its own on top."""
    if "_tvlt_original" in vars(kind):
        return kind._tvlt_original
    if not hasattr(kind, "_tvlt_original"):
        return kind
    members = dict(vars(kind))
    inherited = inspect.unwrap(_accelerated(kind._tvlt_original).forward)
    if inspect.unwrap(kind.forward) is inherited:  # transformers 5 gives every subclass a wrapper of its base's
        members.pop("forward", None)
    return type(kind.__name__, tuple(_restored(base) for base in kind.__bases__), members)
