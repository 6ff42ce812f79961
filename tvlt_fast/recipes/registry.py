"""Tasks and models of the user's own. Only their names are stored, so loading a run never imports any code."""

from typing import TypeVar

from ..errors import SettingError
from ..models.base import Model
from ..models.catalogue import MODELS
from ..tasks import TASKS, TaskSpec

BUILT_IN_MODELS = frozenset(MODELS)
_BUILT_IN_TASKS = frozenset(TASKS)

ModelClass = TypeVar("ModelClass", bound=type[Model])


def register_task(name: str, spec: TaskSpec) -> None:
    """Any recipe then takes `task=name`, and the fields of the spec's settings."""
    if name in _BUILT_IN_TASKS:
        raise SettingError(f"{name} is one of tvlt-fast's own tasks; choose another name")
    TASKS[name] = spec


def register_model(model_class: ModelClass) -> ModelClass:
    """Any recipe then takes `model=model_class.name`, and the fields of its `config_class`."""
    if model_class.name in BUILT_IN_MODELS:
        raise SettingError(f"{model_class.name} is one of tvlt-fast's own models; give the class another `name`")
    MODELS[model_class.name] = model_class
    return model_class
