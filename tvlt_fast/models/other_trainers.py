"""What transformers' `Trainer` needs of a model that is not one of its own."""

from os import PathLike
from typing import Any, Protocol


class _SavesConfig(Protocol):
    def save_config(self, folder: str | PathLike, overwrite: bool) -> None: ...


class ConfigWriter:
    """Pass as the `processing_class` of transformers' `Trainer`, so that `from_pretrained` can load what it saves.

    Of a model that is not its own, `Trainer` saves the tensors alone; but it lets its processor save itself.
    """

    def __init__(self, model: _SavesConfig) -> None:
        self.model = model

    def save_pretrained(self, folder: str | PathLike) -> None:
        self.model.save_config(folder, overwrite=True)  # Trainer has just replaced the tensors


def tolerate_use_cache(config_class: Any) -> None:
    """Let a frozen configuration ignore `use_cache`, which the `Trainer` of transformers 5 sets on every model's."""
    refuse = config_class.__setattr__

    def set_attribute(config: Any, name: str, value: Any) -> None:
        if name != "use_cache":
            refuse(config, name, value)

    config_class.__setattr__ = set_attribute
