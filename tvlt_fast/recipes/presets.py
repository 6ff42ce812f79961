"""The named recipes in presets.toml, each with a -tiny version that learns on the demo data on a CPU."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

MUST_BE_GIVEN = "required"  # as `init`, where no pretrained weights can be fetched
SIZED_FIELDS = ("batch", "steps", "save_every")  # upper limits, in a recipe with max_epochs

_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_TINY = _ENTRIES.pop("tiny")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults of a recipe that come from our benchmarks, and so may change between releases."""

    names: frozenset[str] = frozenset()  # a run keeps the values of these that it began with
    without_init: dict[str, Any] = dataclasses.field(default_factory=dict)  # what differs for a random start


def _entry(name: str) -> dict[str, Any]:
    own = dict(_ENTRIES[name])
    return (_entry(own.pop("base")) if "base" in own else {}) | own


RECIPES: dict[str, dict[str, Any]] = {}
TUNINGS: dict[str, Tuning] = {}


def _add(name: str) -> None:
    fields = _entry(name)
    tuned = fields.pop("tuned", {})
    without_init = fields.pop("without_init", {})
    names = frozenset(tuned | without_init)
    RECIPES[name] = fields | tuned
    TUNINGS[name] = Tuning(names, without_init)
    tiny = _TINY["all"] | _TINY["models"][fields.get("model", "tvlt")] | _TINY["tasks"].get(fields["task"], {})
    tiny_tuned = dict(_TINY["tuned"].get(name, {}))
    without_init = {field: value for field, value in without_init.items() if field not in tiny}
    without_init |= tiny_tuned.pop("without_init", {})
    RECIPES[f"{name}-tiny"] = fields | tuned | tiny | tiny_tuned
    TUNINGS[f"{name}-tiny"] = Tuning(names.union(tiny_tuned), without_init)


for _name in _ENTRIES:
    if not _name.startswith("_"):
        _add(_name)
