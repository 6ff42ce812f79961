"""What a model is trained for: one file a task."""

from .pretrain import Pretrain
from .task import Task

TASKS: dict[str, type[Task]] = {"pretrain": Pretrain}
