"""A quick test that a block has not changed since its fingerprint was taken.

It keeps the dictionaries and lists that hold the block's layers, attributes, hooks and configuration, each beside a
copy. Comparing them is one loop in C, which skips every value that is still the same object.
"""

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from .fingerprint import STATUS, attention_table, code_names, kind_of, parts
from .layouts import Layout

_HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"}
_UNREAD = {STATUS, *vars(nn.Module())} - _HOOKS - {"_modules", "_parameters", "_buffers"}  # by a forward pass


class Snapshot:
    def __init__(self, block: nn.Module, layout: Layout) -> None:
        modules = [module for _path, module, _is_called in parts(block, layout)]
        # The block's own dictionary holds this object, and a cycle would keep its weights until the next collection.
        self._own = {name: value for name, value in vars(block).items() if name != STATUS}
        held = [value for module in modules for name, value in vars(module).items() if name not in _UNREAD]
        # DataParallel and the first FSDP set new weights as attributes at every call, and they must not be kept.
        self.can_be_kept = not any(isinstance(value, Tensor) for value in held)
        configs = [vars(module)["config"] for module in modules if "config" in vars(module)]
        objects = [value for value in held if hasattr(value, "__dict__") and not callable(value)]
        weights = [holder for module in modules for holder in (module._parameters, module._buffers) if holder]
        holders = [*held, *map(vars, modules[1:]), *map(vars, objects)]
        distinct = {id(holder): holder for holder in holders if isinstance(holder, dict | list | set)}
        for holder in weights:  # == would compare their numbers
            del distinct[id(holder)]

        self._empty = [holder for holder in distinct.values() if not holder]
        self._filled = [holder for holder in distinct.values() if holder]
        self._copies = [dict(holder) if isinstance(holder, dict) else holder.copy() for holder in self._filled]
        self._layers = modules[1:]
        self._weights = [holder.values() for holder in weights]
        self._attentions = {getattr(config, "_attn_implementation", None) for config in configs}
        code = code_names(tuple(dict.fromkeys(map(kind_of, modules))))
        self._owners = [owner for owner, _names in code]
        self._getters = [operator.attrgetter(*names) for _owner, names in code]
        self._references = self._current_references()

    def matches(self, block: nn.Module) -> bool:
        try:
            return (
                len(vars(block)) == len(self._own) + 1
                and self._own.items() <= vars(block).items()
                and not any(self._empty)
                and self._copies == self._filled
                and self._references == self._current_references()
            )
        except (AttributeError, RuntimeError, ValueError):  # a method is gone, or an array has replaced a number
            return False

    def _current_references(self) -> list[Any]:
        return [
            *map(type, self._layers),
            *map(id, itertools.chain(*self._weights)),
            *map(operator.call, self._getters, self._owners),
            *map(attention_table().get, self._attentions),
        ]

    def __reduce__(self) -> tuple:
        """A copy of the block has other layers, so it starts without a snapshot."""
        return type(None), ()
