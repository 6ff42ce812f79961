"""A recipe is a flat set of fields: a named one, or a TOML file that builds on one, with overrides on top."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from ..batch import Cells, ClipSettings
from ..errors import SettingError
from ..models.base import Model
from ..models.catalogue import MODELS
from ..settings import Settings, check_setting, setting
from ..tasks import TASKS, Task
from .presets import MUST_BE_GIVEN, RECIPES


@dataclasses.dataclass(frozen=True)
class TrainSettings(Settings):
    init: str = setting("", "weights to start from; empty or 'none' for a random start")
    steps: int = setting(200_000, "optimiser steps; raise it to extend a run", low=1)
    batch: int = setting(4096, "clips a step, over all GPUs", low=1, high=2**20)
    micro_batch: int = setting(0, "clips a GPU holds at once; 0 takes what `tune` found, else 32", resumable=True)
    learning_rate: float = setting(1e-5, "AdamW's peak rate")
    weight_decay: float = setting(1e-3, "AdamW's decay, on matrices only")
    warmup_share: float = setting(0.0125, "the share of the steps over which the rate rises", high=1)
    schedule: str = setting("cosine", "how the rate then falls", choices=("cosine", "linear"))
    final_rate_share: float = setting(0.0, "the share of the peak rate that it falls to", high=1)
    beta2: float = setting(0.98, "AdamW's second beta; the first is 0.9", high=0.999_999)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon", low=1e-30)
    seed: int = setting(0, "of the weights, the order, the windows, the masks and the negatives", high=2**63 - 1)
    precision: str = setting("auto", "auto is bf16 on a GPU and fp32 on a CPU", choices=("auto", "bf16", "fp32"))
    recompute: bool = setting(False, "save memory by running each block again in the backward", resumable=True)
    device: str = setting("auto", "auto takes a GPU if there is one", choices=("auto", "cuda", "cpu"), resumable=True)
    workers: int = setting(-1, "loader processes a GPU; -1 shares out the cores", low=-1, high=1024, resumable=True)
    decoder: str = setting(
        "pyav",
        "of frames; auto takes DALI on a GPU if it matches PyAV and is faster",
        choices=("auto", "dali", "pyav"),
        resumable=True,
    )
    validation_share: float = setting(
        0.01, "the share of videos that a new run holds out where no split is given", high=0.5, resumable=True
    )
    validation_rows: int = setting(5000, "the most rows that a validation scores", low=1)
    max_unreadable: float = setting(
        0.25, "stop once this share of the reads, and over 20 files, fail", high=1, resumable=True
    )
    max_bad_steps: int = setting(20, "stop after this many non-finite steps in a row", low=1, resumable=True)
    log_every: int = setting(10, "steps between rows of metrics", low=1, resumable=True)
    save_every: int = setting(1000, "steps between checkpoints, each with a validation", low=1, resumable=True)
    keep: int = setting(3, "the latest checkpoints to keep, besides the best", low=2, resumable=True)

    def get_lr(self, step: int) -> float:
        """For steps counted from 0: a linear rise, then a fall."""
        warmup = math.ceil(self.warmup_share * self.steps)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / (self.steps - warmup)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * (self.final_rate_share + (1 - self.final_rate_share) * left)


def fields_of(task: str, model: str) -> dict[str, dataclasses.Field]:
    sections = TrainSettings, ClipSettings, TASKS[task].settings_class, MODELS[model].config_class
    return {field.name: field for section in sections for field in dataclasses.fields(section)}


@dataclasses.dataclass(frozen=True)
class Recipe:
    task_name: str
    model_name: str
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
        task = TASKS[name]
        if (model := given.pop("model", task.models[0])) not in task.models:
            raise SettingError(f"the {name} task runs on {' or '.join(task.models)}, not on {model!r}")
        known = fields_of(name, model)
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
        settings = task.settings_class(**part(task.settings_class))
        return cls(name, model, training, clips, settings, part(MODELS[model].config_class))

    def fields(self) -> dict[str, Any]:
        fields = {"task": self.task_name, "model": self.model_name}
        for section in (self.training, self.clips, self.task):
            fields |= dataclasses.asdict(section)
        return fields | self.model

    def changes_from(self, stored: dict[str, Any]) -> list[str]:
        """The differences that would make this another run. Fields newer than `stored` have their defaults."""
        stored = migrated(stored, self.training.precision)
        ours, theirs, known = self.fields(), self.of(stored).fields(), fields_of(self.task_name, self.model_name)
        free = {name for name, field in known.items() if field.metadata["resumable"]}
        if self.training.steps > theirs["steps"]:
            free.add("steps")
        changed = [name for name in ours | theirs if name not in free and ours.get(name) != theirs.get(name)]
        return [f"{name} was {theirs.get(name)!r} and is now {ours.get(name)!r}" for name in changed]

    def build_task(self, rows: Iterable[Cells] = ()) -> Task:
        """The task on a model from the recipe's `init` and model fields, with the labels of the training `rows`."""
        kind, labels = MODELS[self.model_name], TASKS[self.task_name].labels_of(self.task, rows)
        if self.training.init == MUST_BE_GIVEN:
            raise SettingError(f"this recipe fine-tunes: pass --init with a {self.model_name} run, or --init none")
        if self.training.init:
            return self.task_on(kind.from_pretrained(self.training.init, labels, **self.model))
        return self.task_on(kind.untrained(labels, **self.model))

    def load_task(self, weights: str | Path) -> Task:
        """The task on these weights as they are."""
        return self.task_on(MODELS[self.model_name].from_pretrained(weights))

    def task_on(self, model: Model) -> Task:
        model.check_fits(self.clips)
        return TASKS[self.task_name].build(model, self.task, self.clips)


def migrated(stored: dict[str, Any], precision: str = "auto") -> dict[str, Any]:
    """A stored recipe in today's fields. A run in fp8 kept float32 weights, so it goes on in any `precision`."""
    return stored | {"precision": precision} if stored.get("precision") == "fp8" else stored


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
