"""Translates other projects' weights to our names and layouts, and works out the model they belong to."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import WeightsError
from . import image_models, names

Tensors = dict[str, Tensor]

SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors")
VIDEO_HEAD = "decoder.modalities.video.head."
ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu", "relu": "relu"}
HUGE_WIDTH = 1280  # ViT-Huge has 16 heads of 80, where the smaller ones' are 64 wide
# Parts of other vision transformers that ours lacks: LayerScale, norms on queries or before the blocks, more tokens.
FOREIGN_PARTS = re.compile(
    r"^(blocks|vit\.encoder|vision_model\.encoder)\.|^(norm_pre|patch_embed)\.|(reg|dist|distillation)_token"
    r"|register_tokens|pre_layrnorm|class_embedding"
)


def translate(theirs: Tensors, document: dict[str, Any], source: str) -> tuple[dict[str, Any], Tensors]:
    """The configuration and the tensors. What has no counterpart keeps its name, and is reported as unused."""
    theirs = _without_wrappers(theirs)
    table = _recognise(theirs, source)
    ours = {}
    rest = dict(theirs)
    for name, parts in _pairs(table, theirs):
        if all(part in rest for part in parts):
            ours[name] = _to_our_layout(name, torch.cat([rest.pop(part) for part in parts]))
    if table is names.SIGLIP:  # its text tower has settings of the same names
        document = document | {"hidden_act": "gelu_pytorch_tanh"} | document.get("vision_config", {})
    _refuse_other_maths(document, source)
    config = _infer_config(ours, document)
    if table in names.IMAGE_MODELS:
        if foreign := [name for name in rest if FOREIGN_PARTS.search(name)]:
            raise WeightsError(f"{source} is not a plain ViT: TVLT has no part like its {foreign[0]}")
        image_models.adapt(ours, document, source)
        rest = {re.sub(r"^classifier\.", "image_classifier.", name): tensor for name, tensor in rest.items()}
    unplaced = [name for name in rest if re.match(r"decoder.*\.\d+\.", name)]
    if unplaced and not config["decoder_depth"]:
        raise WeightsError(f"{source} has a decoder whose layers have names that we do not know, such as {unplaced[0]}")
    return config, rest | ours


def to_theirs(ours: Tensors, table: names.Names) -> tuple[Tensors, list[str]]:
    """The reverse of `translate`; also our names that the table lacks."""
    theirs: Tensors = {}
    rest = dict(ours)
    for name, parts in _pairs(table, ours):
        if name in rest:
            pieces = _to_their_layout(name, rest.pop(name)).chunk(len(parts))
            theirs |= {part: piece.clone() for part, piece in zip(parts, pieces, strict=True)}
    return theirs, list(rest)


def labels_in(document: dict[str, Any], outputs: int) -> list[str]:
    """From Hugging Face's id2label, unless that holds only its placeholders."""
    labels = [document.get("id2label", {}).get(str(number), f"LABEL_{number}") for number in range(outputs)]
    return [] if all(label == f"LABEL_{number}" for number, label in enumerate(labels)) else labels


def _without_wrappers(tensors: Tensors) -> Tensors:
    """Strip the prefixes of Lightning, DDP and torch.compile; add the one that a bare Hugging Face encoder lacks."""
    tensors = _renamed(tensors, r"^((transformer|module|_orig_mod)\.)+", "")
    if "cls_embedding" in tensors:
        return _renamed(tensors, "^", "tvlt.")
    if "embeddings.patch_embedding.weight" in tensors:
        return _renamed(tensors, "^", "vision_model.")
    if "embeddings.cls_token" in tensors:
        tensors = _renamed(tensors, "^", "vit.")
    if "vit.embeddings.cls_token" in tensors:
        for pattern, replacement in names.TRANSFORMERS_5.items():
            tensors = _renamed(tensors, pattern, replacement)
    return tensors


def _renamed(tensors: Tensors, pattern: str, replacement: str) -> Tensors:
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def _recognise(tensors: Tensors, source: str) -> names.Names:
    authors = names.AUTHORS
    if "vqa_classifier.4.weight" in tensors:
        authors = authors | names.authors_classifier("vqa_classifier")
    for table in (authors, names.HUGGING_FACE_TVLT, *names.IMAGE_MODELS):
        if f"{table['video_embedding']}.weight" in tensors:
            return table
    examples = ", ".join(list(tensors)[:3]) or "none"
    raise WeightsError(f"{source} holds no TVLT, ViT, MAE or SigLIP that we know (its first tensors: {examples})")


def _pairs(table: names.Names, tensors: Tensors) -> Iterator[tuple[str, list[str]]]:
    """Every (our name, their names) that the table allows, for the layer numbers that `tensors` has."""
    layers = sorted({int(number) for name in tensors for number in re.findall(r"\.(\d+)\.", name)})
    for ours, theirs in table.items():
        for layer in layers if "{}" in ours else [0]:
            for suffix in ("", ".weight", ".bias"):
                parts = [theirs] if isinstance(theirs, str) else theirs
                yield ours.format(layer) + suffix, [part.format(layer) + suffix for part in parts]


def _to_our_layout(name: str, tensor: Tensor) -> Tensor:
    if name.endswith(("_token", ".modality")):
        return tensor.flatten()
    if name.endswith((".time", ".place")):
        return tensor.flatten(0, -2)
    if name.startswith(VIDEO_HEAD):  # they predict pixel by pixel, we channel by channel
        return tensor.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)
    return tensor


def _to_their_layout(name: str, tensor: Tensor) -> Tensor:
    if name.endswith(("_token", ".modality", ".time", ".place")):
        return tensor.view(1, -1, tensor.shape[-1])
    if name.startswith(VIDEO_HEAD):
        return tensor.unflatten(0, (3, -1)).transpose(0, 1).flatten(0, 1)
    return tensor


def _refuse_other_maths(document: dict[str, Any], source: str) -> None:
    """These Hugging Face settings would load without complaint and then give other results."""
    if document.get("hidden_act", "gelu") not in ACTIVATIONS:
        raise WeightsError(f"{source} uses the activation {document['hidden_act']}, which this model does not have")
    if document.get("hidden_act", "gelu") != "gelu" and "decoder_hidden_size" in document:
        raise WeightsError(f"{source} uses the activation {document['hidden_act']}, and our decoder only gelu")
    if document.get("model_type") == "tvlt" and document.get("layer_norm_eps", 1e-6) != 1e-6:
        raise WeightsError(f"{source} has layer_norm_eps {document['layer_norm_eps']}, and this model only 1e-6")


def _infer_config(tensors: Tensors, document: dict[str, Any]) -> dict[str, Any]:
    """Shapes give all but the numbers of heads, which default to the released head sizes, 64 and 32."""

    def depth(stack: str) -> int:
        matches = (re.match(rf"{stack}\.blocks\.(\d+)\.", name) for name in tensors)
        layers = [int(match[1]) for match in matches if match]
        return 1 + max(layers, default=-1)

    width = len(tensors["video_embedding.weight"])
    config = {
        "width": width,
        "depth": max(depth("encoder"), document.get("num_hidden_layers", 1)),
        "heads": document.get("num_attention_heads", 16 if width == HUGE_WIDTH else max(width // 64, 1)),
        "activation": ACTIVATIONS[document.get("hidden_act", "gelu")],
        "decoder_depth": depth("decoder.transformer"),
        "ranking_head": "ranking_head.out.weight" in tensors,
    }
    sizes = {
        "decoder_width": "decoder.bridge.weight",
        "max_frames": "video_embedding.positions.time",
        "max_audio_steps": "audio_embedding.positions.time",
        "outputs": "classifier.out.weight",
        "vocabulary": "text_embedding.words.weight",
        "max_text_tokens": "text_embedding.places.weight",
    }
    config |= {field: len(tensors[name]) for field, name in sizes.items() if name in tensors}
    if "decoder_width" in config:
        config["decoder_heads"] = document.get("decoder_num_attention_heads", max(config["decoder_width"] // 32, 1))
    if "vocabulary" in config:
        config["language"] = "text"
    if "outputs" in config:
        config["classifier_pooler"] = "classifier.pooler.weight" in tensors
    if "audio_embedding.weight" in tensors:
        config["audio_patch"] = "x".join(map(str, tensors["audio_embedding.weight"].shape[2:]))
    return config
