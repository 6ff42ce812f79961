"""The models that `accelerate` covers, at their base sizes, with random weights."""

import dataclasses
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int
    image: int  # its side, in pixels
    video_frames: int
    mel_frames: int

    @property
    def fields(self) -> dict[str, int]:
        """As most of transformers' configurations name them."""
        widths = {"hidden_size": self.width, "intermediate_size": 4 * self.width}
        return widths | {"num_hidden_layers": self.depth, "num_attention_heads": self.heads}


BASE = Size(width=768, depth=12, heads=12, image=224, video_frames=16, mel_frames=1024)
TOY = Size(width=64, depth=2, heads=2, image=32, video_frames=2, mel_frames=32)

Subject = tuple[nn.Module, dict[str, Tensor]]  # a model, and the keywords to call it with


def _from_transformers(name: str, **fields: object) -> nn.Module:
    kind = getattr(pytest.importorskip("transformers", reason="transformers is not installed"), name)
    return kind(kind.config_class(attn_implementation="sdpa", **fields))


def _images(name: str, patch_size: int = 16) -> Callable[[Size, int], Subject]:
    def build(size: Size, batch: int) -> Subject:
        model = _from_transformers(name, image_size=size.image, patch_size=patch_size, **size.fields)
        return model, {"pixel_values": torch.randn(batch, 3, size.image, size.image)}

    return build


def _videos(name: str) -> Callable[[Size, int], Subject]:
    def build(size: Size, batch: int) -> Subject:
        model = _from_transformers(name, image_size=size.image, num_frames=size.video_frames, **size.fields)
        return model, {"pixel_values": torch.randn(batch, size.video_frames, 3, size.image, size.image)}

    return build


def _ast(size: Size, batch: int) -> Subject:
    model = _from_transformers("ASTModel", max_length=size.mel_frames, **size.fields)
    return model, {"input_values": torch.randn(batch, size.mel_frames, 128)}


def _whisper(size: Size, batch: int) -> Subject:
    """At the base size, the encoder of Whisper small."""
    positions = 1500 if size is BASE else size.mel_frames // 2
    encoder = {"encoder_layers": size.depth, "encoder_attention_heads": size.heads, "encoder_ffn_dim": 4 * size.width}
    model = _from_transformers(
        "WhisperModel", d_model=size.width, max_source_positions=positions, decoder_layers=0, **encoder
    )
    return model.encoder, {"input_features": torch.randn(batch, 80, 2 * positions)}


def _clip_with_lora(size: Size, batch: int) -> Subject:
    peft = pytest.importorskip("peft", reason="peft is not installed")
    model, inputs = _images("CLIPVisionModel")(size, batch)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])), inputs


def _timm(size: Size, batch: int) -> Subject:
    timm = pytest.importorskip("timm", reason="timm is not installed")
    sizes = {"img_size": size.image, "embed_dim": size.width, "depth": size.depth, "num_heads": size.heads}
    return timm.create_model("vit_base_patch16_224", **sizes), {"x": torch.randn(batch, 3, size.image, size.image)}


def _torch_encoder(size: Size, batch: int) -> Subject:
    """On a padded batch, whose lengths run evenly from a quarter of the longest."""
    layer = nn.TransformerEncoderLayer(
        size.width, size.heads, 4 * size.width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
    longest = size.mel_frames // 2
    padding = torch.arange(longest) >= torch.linspace(longest // 4, longest, batch)[:, None]
    inputs = {"src": torch.randn(batch, longest, size.width), "src_key_padding_mask": padding}
    return nn.TransformerEncoder(layer, size.depth, enable_nested_tensor=False), inputs


@dataclasses.dataclass(frozen=True)
class Family:
    build: Callable[[Size, int], Subject]
    batch: int  # about 25,000 tokens at the base size, which the original trains on in 24 GB


FAMILIES = {
    "ViT": Family(_images("ViTModel"), 128),
    "CLIP": Family(_images("CLIPVisionModel"), 128),
    "CLIP with LoRA": Family(_clip_with_lora, 128),
    "SigLIP": Family(_images("SiglipVisionModel"), 128),
    "DINOv2": Family(_images("Dinov2Model", patch_size=14), 96),
    "VideoMAE": Family(_videos("VideoMAEModel"), 16),
    "ViViT": Family(_videos("VivitModel"), 16),
    "AST": Family(_ast, 20),
    "Whisper": Family(_whisper, 16),
    "timm ViT": Family(_timm, 128),
    "TransformerEncoder": Family(_torch_encoder, 48),
}
