"""What a model is trained for: one file a task."""

from .choice import Choice
from .classify import Classify
from .cloze import Cloze
from .emotion import Emotion
from .merlot import MerlotPretrain
from .pretrain import Pretrain
from .reserve import ReservePretrain
from .retrieval import Retrieval
from .sentiment import Sentiment
from .task import Task
from .vatt import VattPretrain
from .vqa import Vqa

TASKS: dict[str, type[Task]] = {
    "pretrain": Pretrain,
    "retrieval": Retrieval,
    "vqa": Vqa,
    "sentiment": Sentiment,
    "emotion": Emotion,
    "classify": Classify,
    "vatt": VattPretrain,
    "merlot": MerlotPretrain,
    "reserve": ReservePretrain,
    "choice": Choice,
    "cloze": Cloze,
}
