"""What a model is trained for. Batches and text become tensors here."""

from . import pretrain, retrieval
from .siblings import choice, cloze, merlot, open_qa, reserve, vatt
from .supervised import classify, emotion, sentiment, vqa
from .task import Evaluation, Evaluator, Objective, Task, TaskSpec

__all__ = ["TASKS", "Evaluation", "Evaluator", "Objective", "Task", "TaskSpec"]

TASKS: dict[str, TaskSpec] = {
    "pretrain": pretrain.SPEC,
    "retrieval": retrieval.SPEC,
    "vqa": vqa.SPEC,
    "sentiment": sentiment.SPEC,
    "emotion": emotion.SPEC,
    "classify": classify.SPEC,
    "vatt": vatt.SPEC,
    "merlot": merlot.SPEC,
    "reserve": reserve.SPEC,
    "choice": choice.SPEC,
    "cloze": cloze.SPEC,
    "open-qa": open_qa.SPEC,
}
