"""An index knows the weights and the settings that made it."""

import dataclasses
from pathlib import Path
from typing import Any

from ...batch import ClipSettings
from ...errors import SettingError, WeightsError
from ..loading import Loaded

CLIP_FIELDS = tuple(field.name for field in dataclasses.fields(ClipSettings))


def settings_of(loaded: Loaded, stride: float | None) -> dict[str, Any]:
    """Collect what decides the vectors. The settings of the task's own losses do not."""
    of_task = {"task", "labels", *dataclasses.asdict(loaded.recipe.task)}
    return {name: value for name, value in loaded.identity.items() if name not in of_task} | {"stride": stride}


def remembered(catalogue: dict[str, Any], *others: str) -> dict[str, Any]:
    """Pick the clip settings that an index was made with, and any `others`, so that they need not be given again."""
    return {name: value for name, value in catalogue["settings"].items() if name in (*CLIP_FIELDS, *others)}


def check_same(catalogue: dict[str, Any], settings: dict[str, Any], weights: str, folder: Path) -> None:
    stored = catalogue["settings"]
    if stored["weights"] != settings["weights"]:
        raise WeightsError(
            f"{folder} was made with other weights: {catalogue['weights']} (checksum {stored['weights']}), not "
            f"{weights} (checksum {settings['weights']}). Use those, or index into a new folder"
        )
    changes = [
        f"{name} {stored[name]!r}, not {value!r}"
        for name, value in settings.items()
        if stored.get(name, value) != value
    ]
    if changes:
        raise SettingError(f"{folder} was made with {'; '.join(changes)}. Leave that out, or index into a new folder")
