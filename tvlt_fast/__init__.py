"""TVLT, the Textless Vision-Language Transformer, on fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch import Batch, Needs
    from .data.loading.dataset import ClipDataset, collate
    from .dropin.accelerate import accelerate, accelerated_modules, acceleration_report, restore
    from .dropin.features import hugging_face_audio_features
    from .errors import MediaError, TvltError, WeightsError
    from .inference.embed import embed
    from .inference.evaluate import evaluate
    from .inference.pictures import draw_confusion, draw_timeline
    from .inference.predict import predict
    from .inference.predictor import Predictor
    from .inference.reconstruct import reconstruct
    from .inference.search import search
    from .media.clip import Clip, load_clip, load_waveform
    from .models.base import Model
    from .models.tvlt import Features, Tvlt, TvltConfig
    from .models.weights.export import export
    from .recipes.registry import register_model, register_task
    from .settings import Settings, setting
    from .tasks import Evaluation, Evaluator, Objective, Task, TaskSpec
    from .tasks.pretrain import pretraining_losses
    from .training.launch import train

__all__ = [
    "Batch",
    "Clip",
    "ClipDataset",
    "Evaluation",
    "Evaluator",
    "Features",
    "MediaError",
    "Model",
    "Needs",
    "Objective",
    "Predictor",
    "Settings",
    "Task",
    "TaskSpec",
    "Tvlt",
    "TvltConfig",
    "TvltError",
    "WeightsError",
    "accelerate",
    "accelerated_modules",
    "acceleration_report",
    "collate",
    "draw_confusion",
    "draw_timeline",
    "embed",
    "evaluate",
    "export",
    "hugging_face_audio_features",
    "load_clip",
    "load_waveform",
    "predict",
    "pretraining_losses",
    "reconstruct",
    "register_model",
    "register_task",
    "restore",
    "search",
    "setting",
    "train",
]

# Imported on first use: the model then needs no media library, and reading a clip no model.
_MODULES = {
    "batch": ("Batch", "Needs"),
    "models.base": ("Model",),
    "recipes.registry": ("register_model", "register_task"),
    "settings": ("Settings", "setting"),
    "training.launch": ("train",),
    "data.loading.dataset": ("ClipDataset", "collate"),
    "dropin.accelerate": ("accelerate", "accelerated_modules", "acceleration_report", "restore"),
    "dropin.features": ("hugging_face_audio_features",),
    "errors": ("MediaError", "TvltError", "WeightsError"),
    "media.clip": ("Clip", "load_clip", "load_waveform"),
    "models.weights.export": ("export",),
    "inference.predictor": ("Predictor",),
    "inference.evaluate": ("evaluate",),
    "inference.embed": ("embed",),
    "inference.pictures": ("draw_confusion", "draw_timeline"),
    "inference.predict": ("predict",),
    "inference.reconstruct": ("reconstruct",),
    "inference.search": ("search",),
    "models.tvlt": ("Features", "Tvlt", "TvltConfig"),
    "tasks": ("Evaluation", "Evaluator", "Objective", "Task", "TaskSpec"),
    "tasks.pretrain": ("pretraining_losses",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
