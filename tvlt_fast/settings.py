"""Settings that check themselves and carry their own help, from which the command line makes its flags."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from .errors import SettingError


def setting(
    default: Any,
    help: str,
    low: float = 0,
    high: float = math.inf,
    choices: Sequence[str] = (),
    resumable: bool = False,
) -> Any:
    """Make a dataclass field. Numbers lie in [low, high]. A `resumable` one may change when a run is resumed."""
    rules = {"help": help, "low": low, "high": high, "choices": choices, "resumable": resumable}
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_setting(field, getattr(self, field.name))


def check_setting(field: dataclasses.Field, value: Any) -> None:
    kind: Any = type(field.default)
    rules = field.metadata
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise SettingError(f"{field.name} must be of type {kind.__name__}, not {value!r}")
    if kind in (int, float) and not (rules["low"] <= value <= rules["high"] and value != math.inf):
        limits = f"at least {rules['low']}" if rules["high"] == math.inf else f"from {rules['low']} to {rules['high']}"
        raise SettingError(f"{field.name} must be {limits}, not {value}")
    if rules["choices"] and value not in rules["choices"]:
        raise SettingError(f"{field.name} must be one of {', '.join(rules['choices'])}, not {value!r}")
