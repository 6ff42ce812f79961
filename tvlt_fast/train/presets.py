"""The named recipes. Each has a -tiny twin that learns on the demo data on a CPU."""

from typing import Any

Fields = dict[str, Any]

_FINE_TUNING: Fields = {"init": "ZinengTang/tvlt-base", "decoder_depth": 0, "speech_probability": 0.0}
_FINE_TUNING |= {"batch": 256, "warmup_share": 0.1, "save_every": 500}

_BASE: dict[str, Fields] = {
    "pretrain": {"task": "pretrain", "init": "facebook/vit-mae-base"},
    "retrieval": _FINE_TUNING | {"task": "retrieval", "steps": 2_000},
    "vqa": _FINE_TUNING | {"task": "vqa", "steps": 25_000},
    "sentiment": _FINE_TUNING | {"task": "sentiment", "steps": 1_000},
    "emotion": _FINE_TUNING | {"task": "emotion", "steps": 1_000},
    "classify": _FINE_TUNING | {"task": "classify", "steps": 5_000},
}

_TINY: Fields = {"width": 64, "depth": 2, "heads": 2, "tokenizer": "hashed", "vocabulary": 1024, "init": ""}
_TINY |= {"steps": 100, "batch": 16, "learning_rate": 2e-3, "warmup_share": 0.05, "log_every": 1, "save_every": 50}
_TINY_TVLT = _TINY | {"num_frames": 2, "window_samples": 65_535}
_TINY_TWISTS: dict[str, Fields] = {"pretrain": {"decoder_width": 32, "decoder_depth": 1, "decoder_heads": 1}}

RECIPES = _BASE | {f"{name}-tiny": fields | _TINY_TVLT | _TINY_TWISTS.get(name, {}) for name, fields in _BASE.items()}
