"""Makes an image model (ViT, MAE, SigLIP) the video side of a TVLT: its pixel scale, patch size and positions."""

import logging
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import WeightsError
from ..patches import FRAME_GRID, VIDEO_PATCH, resize_positions

PREPROCESSOR_FILE = "preprocessor_config.json"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of pixels in [0, 1]
CENTRED = (0.5,) * 3, (0.5,) * 3  # ours, Google's ViT's and SigLIP's
EMBEDDING = "video_embedding."
DECODER = "decoder.modalities.video."

logger = logging.getLogger("tvlt_fast")


def adapt(tensors: dict[str, Tensor], document: dict[str, Any], source: str) -> None:
    """Change `tensors`, which have our names already, so that they take our frames."""
    if tensors[EMBEDDING + "weight"].shape[1] != 3:
        raise WeightsError(f"{source} does not take RGB pictures")
    mean, std = (torch.tensor(values).expand(3) for values in _pixel_statistics(document, source))
    _fold_pixel_scale(tensors, mean, std)
    if tensors[EMBEDDING + "weight"].shape[2:] != VIDEO_PATCH:
        tensors[EMBEDDING + "weight"] = _resized_kernel(tensors[EMBEDDING + "weight"])
        tensors.pop(DECODER + "head.weight", None)  # it predicts patches of the old size
        tensors.pop(DECODER + "head.bias", None)
    for prefix in (EMBEDDING, DECODER):
        if prefix + "positions.place" in tensors:
            _adapt_positions(tensors, prefix, source)
    if DECODER + "mask_token" in tensors:  # TVLT has one for each modality
        tensors["decoder.modalities.audio.mask_token"] = tensors[DECODER + "mask_token"]


def _pixel_statistics(document: dict[str, Any], source: str) -> tuple[Any, Any]:
    timm = document.get("pretrained_cfg", {})
    if "mean" in timm and "std" in timm:
        return timm["mean"], timm["std"]
    if document.get("do_normalize") is False:
        return 0.0, 1.0
    if "image_mean" in document and "image_std" in document:
        return document["image_mean"], document["image_std"]
    if document.get("model_type", "vit_mae") != "vit_mae":  # the defaults of their processors in transformers
        return CENTRED
    logger.info("%s does not say how its pixels are normalised; taking ImageNet's mean and deviation", source)
    return IMAGENET


def _fold_pixel_scale(tensors: dict[str, Tensor], mean: Tensor, std: Tensor) -> None:
    """Their input is `scale * ours + shift`, which the linear layers on either end absorb exactly."""
    scale = 0.5 / std
    shift = (0.5 - mean) / std
    weight = tensors[EMBEDDING + "weight"].float()
    tensors[EMBEDDING + "weight"] = weight * scale[:, None, None]
    tensors[EMBEDDING + "bias"] = tensors.get(EMBEDDING + "bias", 0) + weight.sum((2, 3)) @ shift
    if DECODER + "head.weight" in tensors:
        pixels = len(tensors[DECODER + "head.weight"]) // 3
        scale = scale.repeat_interleave(pixels)
        tensors[DECODER + "head.weight"] = tensors[DECODER + "head.weight"] / scale[:, None]
        tensors[DECODER + "head.bias"] = (tensors[DECODER + "head.bias"] - shift.repeat_interleave(pixels)) / scale


def _resized_kernel(weight: Tensor) -> Tensor:
    """Return the 16 x 16 kernel that gives a patch the token which `weight` gives it once resized."""
    pixels = math.prod(VIDEO_PATCH)
    unit_patches = torch.eye(pixels).view(pixels, 1, *VIDEO_PATCH)
    resizing = F.interpolate(unit_patches, weight.shape[2:], mode="bicubic", antialias=True).flatten(1)
    return (weight.flatten(2) @ resizing.T).unflatten(2, VIDEO_PATCH)


def _adapt_positions(tensors: dict[str, Tensor], prefix: str, source: str) -> None:
    """An image model may have a position for [CLS], which TVLT lacks, and a grid of another size."""
    table = tensors[prefix + "positions.place"].float()
    side = math.isqrt(len(table))
    extra = len(table) - side * side
    if extra > 1:
        raise WeightsError(f"{source} has {len(table)} position embeddings, which are not those of a square picture")
    if extra and prefix == EMBEDDING and "cls_token" in tensors:
        tensors["cls_token"] = tensors["cls_token"] + table[0]
    tensors[prefix + "positions.place"] = resize_positions(table[extra:], (side, side), FRAME_GRID)
