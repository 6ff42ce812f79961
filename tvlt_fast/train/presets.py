"""The named recipes. Each has a -tiny twin that learns on the demo data on a CPU."""

from typing import Any

from tvlt_kernels import SAMPLE_RATE

Fields = dict[str, Any]

MUST_BE_GIVEN = "required"  # as `init`, where no pretrained weights can be fetched


def _clips(frames: int, seconds: float, height: int, width: int) -> Fields:
    return {
        "num_frames": frames,
        "window_samples": round(seconds * SAMPLE_RATE),
        "frame_height": height,
        "frame_width": width,
    }


_TUNE_TVLT: Fields = {"init": "ZinengTang/tvlt-base", "decoder_depth": 0, "speech_probability": 0.0}
_TUNE_TVLT |= {"batch": 256, "warmup_share": 0.1, "save_every": 500}

_VATT: Fields = {"model": "vatt", "sample_rate": 48_000, "speech_probability": 0.0} | _clips(32, 3.2, 224, 224)
_VATT |= {"beta2": 0.999, "adam_epsilon": 1e-7, "weight_decay": 0.0, "learning_rate": 1e-4}
_PRETRAIN_VATT = _VATT | {
    "task": "vatt",
    "batch": 2048,
    "steps": 500_000,
    "warmup_share": 0.01,
    "final_rate_share": 0.5,
}

_SEGMENTS: Fields = {"letterbox": True, "middle_frames": True, "speech_probability": 0.0}
_SEGMENTS |= {"adam_epsilon": 1e-6, "weight_decay": 0.1, "batch": 1024}
_MERLOT = _SEGMENTS | {"model": "merlot", "schedule": "linear"}
_RESERVE = _SEGMENTS | {"model": "reserve", "sample_rate": 22_050}
_TUNE: Fields = {
    "init": MUST_BE_GIVEN,
    "learning_rate": 1e-5,
    "warmup_share": 0.1,
    "schedule": "linear",
    "steps": 30_000,
}
_TUNE_MERLOT, _TUNE_RESERVE = _MERLOT | _TUNE | {"batch": 64, "weight_decay": 0.01}, _RESERVE | _TUNE | {"batch": 32}

_BASE: dict[str, Fields] = {
    "pretrain": {"task": "pretrain", "init": "facebook/vit-mae-base"},
    "retrieval": _TUNE_TVLT | {"task": "retrieval", "steps": 2_000},
    "vqa": _TUNE_TVLT | {"task": "vqa", "steps": 25_000},
    "sentiment": _TUNE_TVLT | {"task": "sentiment", "steps": 1_000},
    "emotion": _TUNE_TVLT | {"task": "emotion", "steps": 1_000},
    "classify": _TUNE_TVLT | {"task": "classify", "steps": 5_000},
    "vatt": _PRETRAIN_VATT,
    "vatt-agnostic": _PRETRAIN_VATT | {"shared_backbone": True, "width": 1024, "heads": 16},
    "vatt-classify": _VATT
    | {"task": "classify", "init": MUST_BE_GIVEN, "batch": 64, "steps": 100_000, "warmup_share": 0.025},
    "merlot": _MERLOT
    | _clips(16, 160, 192, 352)
    | {"task": "merlot", "learning_rate": 3e-4, "steps": 460_000, "warmup_share": 1 / 46},
    "merlot-story": _MERLOT
    | _TUNE
    | _clips(5, 50, 384, 384)
    | {"task": "merlot", "group_size": 5, "learning_rate": 2e-5, "steps": 60_000},
    "merlot-choice": _TUNE_MERLOT
    | _clips(1, 30, 384, 704)
    | {"task": "choice", "learning_rate": 1.2e-5, "steps": 60_000},
    "reserve": _RESERVE
    | _clips(16, 80, 192, 320)
    | {"task": "reserve", "learning_rate": 4e-4, "steps": 750_000, "warmup_share": 0.005, "final_rate_share": 0.02},
    "reserve-choice": _TUNE_RESERVE
    | _clips(7, 32.7, 288, 512)
    | {"task": "choice", "evidence": "both", "max_text_tokens": 256},
    "reserve-classify": _TUNE_RESERVE | _clips(4, 20, 288, 512) | {"task": "classify"},
    "reserve-cloze": _TUNE_RESERVE | _clips(7, 35, 192, 320) | {"task": "cloze"},
}

_TINY: Fields = {"width": 64, "depth": 2, "heads": 2, "tokenizer": "hashed", "vocabulary": 1024, "init": ""}
_TINY |= {"steps": 100, "batch": 16, "learning_rate": 2e-3, "warmup_share": 0.05, "log_every": 1, "save_every": 50}
_TINY_MODELS: dict[str, Fields] = {
    "tvlt": {"num_frames": 1, "window_samples": 65_535, "audio_patch": "2x128"},
    "vatt": _clips(4, 0.32, 32, 32)
    | {
        "grid": 2,
        "text_width": 32,
        "text_depth": 2,
        "text_heads": 1,
        "fine_width": 32,
        "word_width": 32,
        "dropout": 0.0,
    },
    "merlot": _clips(4, 3, 32, 32) | {"resnet_width": 8, "resnet_depths": "1,1,1", "segment_tokens": 8, "dropout": 0.0},
    "reserve": _clips(4, 3, 32, 32) | {"audio_depth": 1, "span_depth": 1, "audio_frames": 10},
}
_TINY_TASKS: dict[str, Fields] = {
    "pretrain": {"num_frames": 2, "decoder_width": 32, "decoder_depth": 1, "decoder_heads": 1},
    **{task: {"learning_rate": 5e-3} for task in ("vqa", "emotion")},
    **{task: {"learning_rate": 1e-3} for task in ("sentiment", "vatt", "choice")},
    "merlot": {"group_size": 4, "shuffle_probability": 1.0},
    "reserve": {"group_size": 4},
    "cloze": {"learning_rate": 3e-4},
}

RECIPES = _BASE | {
    f"{name}-tiny": fields | _TINY | _TINY_MODELS[fields.get("model", "tvlt")] | _TINY_TASKS.get(fields["task"], {})
    for name, fields in _BASE.items()
}
