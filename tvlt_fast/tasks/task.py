"""What the trainer asks of a task."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from ..batch import Batch
from ..models.tvlt import Tvlt, TvltConfig
from ..settings import Settings

# One forward pass, giving sums by term. Its backward runs before the next begins, which lowers peak memory.
Pass = Callable[[], dict[str, Tensor]]


class Task(abc.ABC):
    """A task reports terms, such as a loss or a count of right answers, as sums. The trainer divides each by
    its count over the whole step, so the update does not depend on micro-batches or ranks.
    """

    settings_class: ClassVar[type[Settings]]
    model_class: ClassVar[Any] = Tvlt
    config_class: ClassVar[type[Settings]] = TvltConfig

    def __init__(self, model: Any, settings: Any) -> None:
        self.model, self.settings = model, settings

    @property
    @abc.abstractmethod
    def weights(self) -> dict[str, float]:
        """Each term's weight in the loss; 0 for one that is only reported."""

    @abc.abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """How many items each term sums over in this batch, without touching the device."""

    @abc.abstractmethod
    def passes(self, batch: Batch) -> list[Pass]: ...

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """uint8 [3, height, width] pictures that show how the model is doing."""
        return {}
