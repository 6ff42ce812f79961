"""TVLT's weights in the authors' format, in Hugging Face's and in ONNX."""

import collections
import dataclasses
import json
import logging
import os
from os import PathLike
from pathlib import Path
from typing import Any

import torch

import tvlt_kernels as ops

from ... import files
from ...errors import WeightsError
from ..patches import FRAME_SIZE, VIDEO_PATCH
from ..tvlt import Tvlt, TvltConfig
from . import formats, names, onnx_graph, storage

FORMATS = ("authors", "hugging-face", "onnx")
PROCESSOR_FILE = "processor_config.json"  # preprocessor_config.json has one patch_size for both picture and sound
# Recipe fields that an export leaves out: paths on this machine, and what needs the contrastive head.
LEFT_OUT = ("init", "labels_file", "contrastive_weight", "contrastive_width", "hard_negatives")
# Fields that only matter in training, or through tensors, which are checked by themselves.
SHAPE_FIELDS = {"drop_path", "fusion_depth", "decoder_width", "decoder_heads", "joint_decoding", "max_audio_steps"}
SHAPE_FIELDS |= {"tokenizer", "vocabulary", "max_text_tokens", "classifier_pooler", "linear_classifier"}
SHAPE_FIELDS |= {"position_std", "contrastive_width"}
BICUBIC = 3  # Pillow's number for it

logger = logging.getLogger("tvlt_fast")


def export(model: Tvlt, path: str | PathLike, format: str) -> None:
    """Write a new file for ONNX Runtime or for the authors' code, or a new folder for transformers 4.57."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    if not isinstance(model, Tvlt):
        raise WeightsError(f"the {format} format holds a Tvlt, and this is a {type(model).__name__}")
    path = Path(path)
    if os.path.lexists(path):
        raise WeightsError(f"{path} exists already; choose another name")
    if format == "onnx":
        _write_onnx(model, path)
    else:
        _write_weights(model, path, format)


def _write_onnx(model: Tvlt, path: Path) -> None:
    with files.reporting(path, kind=WeightsError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomically(path) as partial, partial.open("wb") as file:  # opened first, as tracing is slow
            file.write(onnx_graph.to_onnx(model))


def _write_weights(model: Tvlt, path: Path, format: str) -> None:
    if model.config.joint_decoding and model.decoder:
        raise WeightsError(f"the {format} format has no joint decoding")
    if model.config.linear_classifier and model.classifier is not None:
        flag = "--classifier-pooler" if format == "authors" else "--no-classifier-pooler"
        raise WeightsError(f"the {format} format has no linear classifier; train with {flag} for its own head")
    frame_size = [model.recipe.get(side, FRAME_SIZE) for side in ("frame_height", "frame_width")]
    if frame_size != [FRAME_SIZE, FRAME_SIZE]:
        raise WeightsError(f"the {format} format takes frames of {FRAME_SIZE} pixels, not of {frame_size}")
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items() if "contrastive_head." not in name}
    if model.contrastive_head is not None:
        logger.warning("The %s format has no contrastive head, so the export leaves it out", format)
    table, document = _for_authors(model) if format == "authors" else _for_hugging_face(model)
    theirs, placeless = formats.to_theirs(tensors, table)
    if placeless:
        advice = "; train with --no-classifier-pooler" if placeless[0].startswith("classifier.pooler") else ""
        raise WeightsError(f"the {format} format has no place for {placeless[0]}{advice}")
    _check_config_survives(model, theirs, document, format)
    if model.recipe:
        document[storage.RECIPE_KEY] = {name: value for name, value in model.recipe.items() if name not in LEFT_OUT}
    if model.modality != "both":
        logger.warning(
            "This model was trained on %s alone; other code gives it both, and so other results", model.modality
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomically(path) as partial:
            if format == "authors":
                state: Any = collections.OrderedDict(theirs)
                state._metadata = {"": document}  # where a state dict may carry what is not a tensor
                torch.save(state, partial)
            else:
                partial.mkdir()
                storage.save_tensors(theirs, partial / storage.TENSOR_FILE)
                for name, content in {storage.CONFIG_FILE: document, PROCESSOR_FILE: _processor_of(model)}.items():
                    (partial / name).write_text(json.dumps(content, indent=2) + "\n")
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"cannot write {path}: {error}") from error


def _check_config_survives(model: Tvlt, theirs: formats.Tensors, document: dict[str, Any], format: str) -> None:
    """Refuse a setting that the format would lose, as the export would then give other answers."""
    again = TvltConfig(**formats.translate(theirs, document, format)[0])
    idle = SHAPE_FIELDS | ({"pooling"} if model.classifier is None else set())
    own = dataclasses.asdict(model.config)
    lost = [name for name, value in own.items() if name not in idle and value != getattr(again, name)]
    if lost:
        settings = ", ".join(f"{name} {own[name]}" for name in lost)
        flags = " ".join(f"--{name.replace('_', '-')} {getattr(again, name)}" for name in lost)
        raise WeightsError(f"the {format} format has no place for {settings}; train with {flags}")


def _heads_and_labels(model: Tvlt) -> dict[str, Any]:
    heads = {"num_attention_heads": model.config.heads, "decoder_num_attention_heads": model.config.decoder_heads}
    labels = model.labels or [f"LABEL_{number}" for number in range(model.config.outputs)]
    return heads | ({"id2label": {str(number): label for number, label in enumerate(labels)}} if labels else {})


def _for_authors(model: Tvlt) -> tuple[names.Names, dict[str, Any]]:
    if model.classifier is not None and not model.config.classifier_pooler:
        raise WeightsError("the authors' classifiers start with a pooler; train with --classifier-pooler")
    head = "vqa_classifier" if model.config.outputs == names.VQA_ANSWERS else "classifier"
    return names.AUTHORS | names.authors_classifier(head), _heads_and_labels(model)


def _for_hugging_face(model: Tvlt) -> tuple[names.Names, dict[str, Any]]:
    config = model.config
    task = {"problem_type": "multi_label_classification"} if model.recipe.get("multi_label") else {}
    return names.HUGGING_FACE_TVLT, _heads_and_labels(model) | task | {
        "model_type": "tvlt",
        "architectures": ["TvltForAudioVisualClassification" if config.outputs else "TvltForPreTraining"],
        "num_frames": config.max_frames,
        "spectrogram_length": config.max_audio_steps * config.audio_patch_size[0],
        "frequency_length": ops.BANDS,
        "audio_patch_size": config.audio_patch_size,
        "hidden_size": config.width,
        "intermediate_size": 4 * config.width,
        "num_hidden_layers": config.depth,
        "decoder_hidden_size": config.decoder_width,
        "decoder_intermediate_size": 4 * config.decoder_width,
        "decoder_num_hidden_layers": config.decoder_depth,
        "task_mae": config.decoder_depth > 0,
        "loss_type": "regression" if config.outputs == 1 else "classification",
    }


def _processor_of(model: Tvlt) -> dict[str, Any]:
    """Return the settings of TvltProcessor that come nearest to our own frames and log-Mel."""
    config = model.config
    image_processor = {
        "image_processor_type": "TvltImageProcessor",
        "num_frames": config.max_frames,
        "patch_size": VIDEO_PATCH,
        "size": {"shortest_edge": FRAME_SIZE},
        "crop_size": {"height": FRAME_SIZE, "width": FRAME_SIZE},
        "resample": BICUBIC,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    feature_extractor = {
        "feature_extractor_type": "TvltFeatureExtractor",
        "spectrogram_length": config.max_audio_steps * config.audio_patch_size[0],
        "patch_size": config.audio_patch_size,
        "feature_size": ops.BANDS,
        "sampling_rate": ops.SAMPLE_RATE,
        "padding_value": -1.0,  # silence, which we fill the last patch with; their default is 0
    }
    return {
        "processor_class": "TvltProcessor",
        "image_processor": image_processor,
        "feature_extractor": feature_extractor,
    }
