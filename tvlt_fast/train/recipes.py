"""A recipe is a flat set of fields: a named one, or a TOML file that builds on one, with overrides on top."""

import dataclasses
import difflib
import math
import tomllib
from pathlib import Path
from typing import Any, Self

from ..batch import ClipSettings
from ..errors import SettingError
from ..settings import Settings, check_setting, setting
from ..tasks import TASKS, Task


@dataclasses.dataclass(frozen=True)
class TrainSettings(Settings):
    init: str = setting("", "weights to start from; empty or 'none' for a random start")
    steps: int = setting(200_000, "optimiser steps", low=1)
    batch: int = setting(4096, "clips a step, over all GPUs", low=1, high=2**20)
    micro_batch: int = setting(0, "clips a GPU holds at once; 0 takes what `tune` found, else 32", resumable=True)
    learning_rate: float = setting(1e-5, "AdamW's peak rate")
    weight_decay: float = setting(1e-3, "AdamW's decay, on matrices only")
    warmup_share: float = setting(0.0125, "the share of the steps over which the rate rises", high=1)
    seed: int = setting(0, "of the weights, the order, the windows, the masks and the negatives", high=2**63 - 1)
    precision: str = setting("auto", "auto is bf16 on a GPU and fp32 on a CPU", choices=("auto", "bf16", "fp32", "fp8"))
    recompute: bool = setting(False, "save memory by running each block again in the backward", resumable=True)
    device: str = setting("auto", "auto takes a GPU if there is one", choices=("auto", "cuda", "cpu"), resumable=True)
    workers: int = setting(-1, "loader processes a GPU; -1 shares out the cores", low=-1, high=1024, resumable=True)
    decoder: str = setting(
        "auto",
        "auto takes DALI on a GPU if it matches PyAV and is faster",
        choices=("auto", "dali", "pyav"),
        resumable=True,
    )
    validation_share: float = setting(0.01, "the share of videos held out where no split is given", high=0.5)
    max_unreadable: float = setting(
        0.25, "stop once this share of the reads, and over 20 files, fail", high=1, resumable=True
    )
    max_bad_steps: int = setting(20, "stop after this many non-finite steps in a row", low=1, resumable=True)
    log_every: int = setting(10, "steps between rows of metrics", low=1, resumable=True)
    save_every: int = setting(1000, "steps between checkpoints, each with a validation", low=1, resumable=True)
    keep: int = setting(3, "the latest checkpoints to keep, besides the best", low=2, resumable=True)

    def rate_at(self, step: int) -> float:
        """For steps counted from 0: a linear rise, then half a cosine towards 0."""
        warmup = math.ceil(self.warmup_share * self.steps)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2


_TINY = {
    **{"width": 64, "depth": 2, "heads": 2, "decoder_width": 32, "decoder_depth": 1, "decoder_heads": 1},
    **{"num_frames": 2, "window_samples": 65_535, "init": ""},
    **{"steps": 100, "batch": 16, "learning_rate": 2e-3, "warmup_share": 0.05, "log_every": 1, "save_every": 50},
}
RECIPES: dict[str, dict[str, Any]] = {"pretrain": {"task": "pretrain", "init": "facebook/vit-mae-base"}}
RECIPES |= {f"{name}-tiny": fields | _TINY for name, fields in RECIPES.items()}


def fields_of(task: type[Task]) -> dict[str, dataclasses.Field]:
    sections = TrainSettings, ClipSettings, task.settings_class, task.config_class
    return {field.name: field for section in sections for field in dataclasses.fields(section)}


@dataclasses.dataclass(frozen=True)
class Recipe:
    task_name: str
    training: TrainSettings
    clips: ClipSettings
    task: Settings
    model: dict[str, Any]  # only the fields that were given; the starting weights decide the rest

    @classmethod
    def load(cls, name: str, **overrides: Any) -> Self:
        return cls.of((RECIPES[name] if name in RECIPES else _read_file(name)) | overrides)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        given = dict(given)
        if (name := given.pop("task", None)) not in TASKS:
            raise SettingError(f"task must be one of {', '.join(TASKS)}, not {name!r}")
        task, known = TASKS[name], fields_of(TASKS[name])
        for field, value in given.items():
            if field not in known:
                close = difflib.get_close_matches(field, known, 1)
                raise SettingError(
                    f"the {name} task has no field {field}" + (f"; did you mean {close[0]}?" if close else "")
                )
            check_setting(known[field], value)
        if given.get("init", "").lower() == "none":
            given["init"] = ""

        def part(section: type[Settings]) -> dict[str, Any]:
            return {field.name: given[field.name] for field in dataclasses.fields(section) if field.name in given}

        training, clips = TrainSettings(**part(TrainSettings)), ClipSettings(**part(ClipSettings))
        return cls(name, training, clips, task.settings_class(**part(task.settings_class)), part(task.config_class))

    def fields(self) -> dict[str, Any]:
        fields = {"task": self.task_name}
        for section in (self.training, self.clips, self.task):
            fields |= dataclasses.asdict(section)
        return fields | self.model

    def changes_from(self, stored: dict[str, Any]) -> list[str]:
        """The differences that would make this another run. Fields newer than `stored` have their defaults."""
        ours, theirs, known = self.fields(), self.of(stored).fields(), fields_of(TASKS[self.task_name])
        free = {name for name, field in known.items() if field.metadata["resumable"]}
        changed = [name for name in ours | theirs if name not in free and ours.get(name) != theirs.get(name)]
        return [f"{name} was {theirs.get(name)!r} and is now {ours.get(name)!r}" for name in changed]

    def build_task(self, weights: str | Path | None = None) -> Task:
        """The task on a model from `weights` as they are, or else from the recipe's `init` and model fields."""
        task = TASKS[self.task_name]
        if weights is not None:
            model = task.model_class.from_pretrained(weights)
        elif self.training.init:
            model = task.model_class.from_pretrained(self.training.init, **self.model)
        else:
            model = task.model_class(task.config_class(**self.model))
        if self.training.precision == "fp8" and (model.config.width % 16 or model.config.decoder_width % 16):
            raise SettingError("fp8 needs width and decoder_width to be multiples of 16")
        model.check_fits(self.clips)
        return task(model, self.task)


def _read_file(name: str) -> dict[str, Any]:
    if not Path(name).is_file():
        raise SettingError(f"{name} is neither a recipe ({', '.join(RECIPES)}) nor a file")
    try:
        fields = tomllib.loads(Path(name).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"{name} is not valid TOML in UTF-8: {error}") from error
    base = fields.pop("base", None)
    if not isinstance(base, str) or base not in RECIPES:
        raise SettingError(f'{name} must say which recipe it builds on, as in base = "pretrain" ({", ".join(RECIPES)})')
    return RECIPES[base] | {field.replace("-", "_"): value for field, value in fields.items()}
