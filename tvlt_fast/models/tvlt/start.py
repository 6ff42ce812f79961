"""Where TVLT's weights start: at random, or made from weights that lack some of its parts."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tvlt_kernels import BANDS

from ..layers import LEARNED_STD
from ..patches import FRAME_GRID, PatchEmbedding, resize_positions
from ..weights.storage import Stored
from .config import TvltConfig

MEL_MEAN = -0.25  # of everyday sound. Its deviation, 0.5, is a picture's already.
FRAME_EMBEDDING_SHARE = 0.5  # of the size of a ViT's position embeddings, so that frames differ from the first step


def scale_positions(model: nn.Module, std: float) -> None:
    """Give the encoder's random position embeddings this deviation."""
    with torch.no_grad():
        for module in model.children():
            if isinstance(module, PatchEmbedding):
                module.positions.time.mul_(std / LEARNED_STD)
                module.positions.place.mul_(std / LEARNED_STD)


def adapted(stored: Stored, config: TvltConfig) -> Stored:
    """Add the tensors that the model has and that can be made from stored ones."""
    tensors = stored.tensors
    copies = {}
    for name, tensor in tensors.items():
        if config.separate_encoders and name.startswith("encoder."):
            copies[f"language_{name}"] = tensor
        if config.ranking_head and name.startswith("matching_head."):
            copies[name.replace("matching_head", "ranking_head")] = tensor
    derived = {}
    is_image_model = "video_embedding.positions.place" in tensors and "video_embedding.positions.time" not in tensors
    if is_image_model:
        derived = _video_from_image(tensors, config)
        if config.language == "audio":
            derived |= _audio_from_image(tensors, config)
    return dataclasses.replace(stored, tensors=copies | derived | tensors, derived=tuple(derived))


def _video_from_image(tensors: dict[str, Tensor], config: TvltConfig) -> dict[str, Tensor]:
    """A clip of one frame starts with exactly the image model's features."""
    places = tensors["video_embedding.positions.place"]
    time = FRAME_EMBEDDING_SHARE * places.std() * torch.randn(config.max_frames, places.shape[1])
    time[0] = 0
    derived = {"video_embedding.positions.time": time, "video_embedding.positions.modality": torch.zeros_like(time[0])}
    if "cls_token" not in tensors:  # SigLIP pools by attention instead
        derived["cls_token"] = places.mean(0)
    return derived


def _audio_from_image(tensors: dict[str, Tensor], config: TvltConfig) -> dict[str, Tensor]:
    """Treat the spectrogram as a grey picture with frequency upright, as AST does (Gong et al., 2021)."""
    kernel = tensors["video_embedding.weight"].sum(1, keepdim=True).flip(2).mT
    kernel = F.interpolate(kernel, config.audio_patch_size, mode="bilinear", antialias=True)
    grid = BANDS // config.audio_patch_size[1], FRAME_GRID[1]
    positions = resize_positions(tensors["video_embedding.positions.place"], FRAME_GRID, grid).unflatten(0, grid)
    columns = positions.mean(0) - positions.mean((0, 1))
    there_and_back = torch.cat([columns, columns.flip(0)])  # so that neighbours stay alike past the picture's edge
    return {
        "audio_embedding.weight": kernel,
        "audio_embedding.bias": tensors["video_embedding.bias"] - MEL_MEAN * kernel.sum((1, 2, 3)),
        "audio_embedding.positions.time": there_and_back[torch.arange(config.max_audio_steps) % len(there_and_back)],
        "audio_embedding.positions.place": positions.mean(1).flip(0),
        "audio_embedding.positions.modality": LEARNED_STD * torch.randn(len(kernel)),
    }
