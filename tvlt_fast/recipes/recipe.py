"""A recipe is a flat set of fields: a named one, or a TOML file that builds on one, with overrides on top."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from ..batch import Cells, ClipSettings
from ..errors import SettingError, WeightsError
from ..models.base import Model
from ..models.catalogue import MODELS
from ..models.weights import storage
from ..settings import Settings, check_setting
from ..tasks import TASKS, Task
from .presets import MUST_BE_GIVEN, RECIPES, TUNINGS, Tuning
from .registry import BUILT_IN_MODELS
from .training_settings import TrainSettings

INPUT_FIELDS = {"pooling", "motion_gain", "linear_classifier"}  # a recipe leaves these to weights that have their own
AUDIO_FIELDS = {"audio_patch", "max_audio_steps"}  # and these to any that have an audio embedding
OTHER_STARTS = """Those are this recipe's default weights. Any of these can be the start instead:
  --init timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k   small enough to train on a CPU
  --init google/vit-base-patch16-224                      or any other ViT, MAE or SigLIP, by name or from a folder
  --init RUN                                              a run of your own
  --init none                                             random weights"""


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
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)  # by the user, not by a preset
    tuning: Tuning = dataclasses.field(default_factory=Tuning, compare=False)  # the preset's

    @classmethod
    def load(cls, name: str, **overrides: Any) -> Self:
        base, given = (name, {}) if name in RECIPES else _read_file(name)
        preset = RECIPES[base]
        for fields in (given, overrides):
            if "steps" in fields and fields.get("epochs"):
                raise SettingError("give steps or epochs, not both")
        if "steps" in overrides or overrides.get("epochs"):
            given = {field: value for field, value in given.items() if field not in ("steps", "epochs")}
        given = given | overrides
        if "classifier_pooler" in given:  # which asks for the authors' head or Hugging Face's, and so for their inputs
            preset = {field: value for field, value in preset.items() if field not in INPUT_FIELDS}
        if "task" in given or "model" in given:  # the preset's fields for its own no longer apply
            task, model = _task_and_model(preset | given)
            known = fields_of(task, model)
            preset = {field: value for field, value in preset.items() if field in known}
            preset |= {"task": task, "model": model}
        return dataclasses.replace(cls.of(preset | given), given=frozenset(given), tuning=TUNINGS[base])

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        name, model = _task_and_model(given)
        task = TASKS[name]
        given = {field: value for field, value in given.items() if field not in ("task", "model")}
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

        training = TrainSettings(**part(TrainSettings))
        clips = ClipSettings(**part(ClipSettings))
        settings = task.settings_class(**part(task.settings_class))
        return cls(name, model, training, clips, settings, part(MODELS[model].config_class))

    def fields(self) -> dict[str, Any]:
        fields = {"task": self.task_name, "model": self.model_name}
        for section in (self.training, self.clips, self.task):
            fields |= dataclasses.asdict(section)
        return fields | self.model

    def with_fields(self, fields: dict[str, Any]) -> Self:
        """All its fields replaced, though not by the user."""
        return dataclasses.replace(self.of(fields), given=self.given, tuning=self.tuning)

    def changes_from(self, stored: dict[str, Any]) -> list[str]:
        """The differences that would make this another run. Fields newer than `stored` have their defaults."""
        stored = migrated(stored, self.training.precision)
        ours = self.fields()
        theirs = self.of(stored).fields()
        known = fields_of(self.task_name, self.model_name)
        free = {name for name, field in known.items() if field.metadata["resumable"]}
        if self.training.steps > theirs["steps"]:
            free.add("steps")
        changed = [name for name in ours | theirs if name not in free and ours.get(name) != theirs.get(name)]
        return [f"{name} was {theirs.get(name)!r} and is now {ours.get(name)!r}" for name in changed]

    def build_task(self, rows: Iterable[Cells] = ()) -> Task:
        """The task on a model from the recipe's `init` and model fields, with the labels of the training `rows`."""
        kind = MODELS[self.model_name]
        labels = TASKS[self.task_name].labels_of(self.task, rows)
        if self.training.init == MUST_BE_GIVEN:
            raise SettingError(f"this recipe fine-tunes: pass --init with a {self.model_name} run, or --init none")
        if not self.training.init:
            return self.task_on(kind.untrained(labels, **self.model))
        try:
            stored = storage.read(self.training.init)
        except WeightsError as error:
            if "init" in self.given:
                raise
            raise WeightsError(f"{error}\n{OTHER_STARTS}") from error
        kept = INPUT_FIELDS if stored.has_own_inputs else set()
        if "audio_embedding.weight" in stored.tensors:
            kept = kept | AUDIO_FIELDS
        config = {name: value for name, value in self.model.items() if name in self.given or name not in kept}
        return self.task_on(kind.from_stored(stored, labels, **config))

    def load_task(self, weights: str | Path) -> Task:
        """The task on these weights as they are."""
        model = MODELS[self.model_name].from_pretrained(weights)
        assert model.origin is not None
        model.new_parameters = model.origin.document.get("new_parameters", ())  # a resumed run keeps their rates
        return self.task_on(model)

    def task_on(self, model: Model) -> Task:
        model.check_fits(self.clips)
        return TASKS[self.task_name].build(model, self.task, self.clips)


def _task_and_model(fields: dict[str, Any]) -> tuple[str, str]:
    task = fields.get("task")
    if not isinstance(task, str) or task not in TASKS:
        raise SettingError(f"task must be one of {', '.join(TASKS)}, or be given to register_task, not {task!r}")
    models = dict.fromkeys([*TASKS[task].models, *(name for name in MODELS if name not in BUILT_IN_MODELS)])
    model = fields.get("model", TASKS[task].models[0])
    if not isinstance(model, str) or model not in models or model not in MODELS:
        raise SettingError(f"the {task} task runs on {' or '.join(models)}, or a registered model, not on {model!r}")
    return task, model


def migrated(stored: dict[str, Any], precision: str = "auto") -> dict[str, Any]:
    """A stored recipe in today's fields. A run in fp8 kept float32 weights, so it goes on in any `precision`."""
    return stored | {"precision": precision} if stored.get("precision") == "fp8" else stored


def _read_file(name: str) -> tuple[str, dict[str, Any]]:
    """Return the name of the preset that it builds on, and its own fields."""
    if not Path(name).is_file():
        raise SettingError(f"{name} is neither a recipe ({', '.join(RECIPES)}) nor a file")
    try:
        fields = tomllib.loads(Path(name).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"{name} is not valid TOML in UTF-8: {error}") from error
    base = fields.pop("base", None)
    if not isinstance(base, str) or base not in RECIPES:
        raise SettingError(f'{name} must say which recipe it builds on, as in base = "pretrain" ({", ".join(RECIPES)})')
    return base, {field.replace("-", "_"): value for field, value in fields.items()}
