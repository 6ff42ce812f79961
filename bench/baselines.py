"""The published peers, beside the yardstick: the authors' architecture, and Hugging Face's TVLT."""

import dataclasses
import importlib.metadata
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tvlt_fast.benchmark.plain_tvlt import Block, PlainTvlt
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.benchmark.yardstick import Inputs, Yardstick


class MaterialisingBlock(Block):
    """The authors' block holds the whole attention matrix in memory."""

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if valid is not None:
            scores = scores.masked_fill(~valid[:, None, None], -torch.inf)
        x = x + self.attn["proj"]((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


def authors_architecture(**sizes: int) -> PlainTvlt:
    model = PlainTvlt(**sizes)
    for block in (*model.blocks, *model.decoder_blocks):
        block.__class__ = MaterialisingBlock
    return model


def has_hugging_face_tvlt() -> bool:
    """transformers 5 has dropped it."""
    return importlib.util.find_spec("transformers") is not None and importlib.metadata.version("transformers") < "5"


def published_batches(batch: int) -> list[int]:
    """Published models may not fit the workload's batch, or may be faster on a smaller one."""
    return sorted({max(batch // divisor, 1) for divisor in (1, 2, 4, 8)})


def hugging_face_model(workload: Workload, kind: str = "TvltForPreTraining") -> nn.Module:
    import transformers

    sizes = {"width": 768, "depth": 12, "heads": 12, "decoder_width": 512, "decoder_depth": 8, "decoder_heads": 16}
    sizes |= workload.sizes
    config = transformers.TvltConfig(
        num_frames=workload.frames,
        audio_mask_ratio=0.75,
        hidden_size=sizes["width"],
        intermediate_size=4 * sizes["width"],
        num_hidden_layers=sizes["depth"],
        num_attention_heads=sizes["heads"],
        decoder_hidden_size=sizes["decoder_width"],
        decoder_intermediate_size=4 * sizes["decoder_width"],
        decoder_num_hidden_layers=sizes["decoder_depth"],
        decoder_num_attention_heads=sizes["decoder_heads"],
    )
    config.audio_mask_type = "patch-level"  # the model wants this spelling, which the constructor refuses
    return getattr(transformers, kind)(config)


def hugging_face_loss(model: nn.Module, inputs: Inputs) -> Tensor:
    masks = {}
    if inputs.audio_valid is not None:
        pixels = inputs.video.new_ones(len(inputs.video), 196 * inputs.video.shape[1])
        masks = {"audio_mask": inputs.audio_valid.float(), "pixel_mask": pixels, "pixel_mask_mixed": pixels}
    return model(inputs.video, inputs.mel, pixel_values_mixed=inputs.paired_video, labels=inputs.labels, **masks).loss


@dataclasses.dataclass(frozen=True)
class Peer(Yardstick):
    model: str = "yardstick"  # or "authors" or "hugging-face"

    def __str__(self) -> str:
        return super().__str__() if self.model == "yardstick" else f"{self.model} {self.mode}"

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        if self.model == "hugging-face":
            return hugging_face_model(workload).to(device)
        return (PlainTvlt if self.model == "yardstick" else authors_architecture)(**workload.sizes).to(device)

    @property
    def pretraining_loss(self) -> Callable[[nn.Module, Inputs], Tensor]:
        return hugging_face_loss if self.model == "hugging-face" else super().pretraining_loss
