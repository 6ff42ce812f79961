"""The named recipes in presets.toml, each with a -tiny twin that learns on the demo data on a CPU."""

import tomllib
from pathlib import Path
from typing import Any

MUST_BE_GIVEN = "required"  # as `init`, where no pretrained weights can be fetched
SIZED_FIELDS = ("batch", "steps", "save_every")  # upper limits, in a recipe with max_epochs

_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_TINY = _ENTRIES.pop("tiny")


def _fields(name: str) -> dict[str, Any]:
    own = dict(_ENTRIES[name])
    return (_fields(own.pop("base")) if "base" in own else {}) | own


def _tiny(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | _TINY["all"] | _TINY["models"][fields.get("model", "tvlt")] | _TINY["tasks"].get(fields["task"], {})


RECIPES = {name: _fields(name) for name in _ENTRIES if not name.startswith("_")}
RECIPES |= {f"{name}-tiny": _tiny(fields) for name, fields in RECIPES.items()}
CLASSIFY_DEFAULTS = _ENTRIES["_classify-defaults"].keys() - {"base"}
