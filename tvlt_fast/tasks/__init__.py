"""What a model is trained for: one file a task."""

from .classify import Classify
from .emotion import Emotion
from .pretrain import Pretrain
from .retrieval import Retrieval
from .sentiment import Sentiment
from .task import Task
from .vqa import Vqa

TASKS: dict[str, type[Task]] = {
    "pretrain": Pretrain,
    "retrieval": Retrieval,
    "vqa": Vqa,
    "sentiment": Sentiment,
    "emotion": Emotion,
    "classify": Classify,
}
