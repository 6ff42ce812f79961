"""The whole-model peers: the yardstick, the authors' architecture, and Hugging Face's TVLT."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
from collections.abc import Callable

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .workload import Workload
from .yardstick.plain_tvlt import Block, PlainTvlt

ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def preferring(attention: str) -> contextlib.AbstractContextManager:
    """This SDPA back end wherever it applies (flash takes no mask), else the next."""
    order = sorted(ATTENTION, key=lambda name: name != attention)
    return sdpa_kernel([ATTENTION[name] for name in order], set_priority=True)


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


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Already normalised, with the Mel already computed; our step does both itself."""

    video: Tensor
    paired_video: Tensor
    mel: Tensor
    audio_valid: Tensor | None
    labels: Tensor

    @classmethod
    def of(cls, workload: Workload, device: torch.device) -> "Inputs":
        lengths = torch.tensor(workload.mel_lengths, device=device)[:, None]
        frames = -(-max(workload.mel_lengths) // 16) * 16
        video, paired = (
            torch.rand(workload.batch, workload.frames, 3, 224, 224, device=device) * 2 - 1 for _ in range(2)
        )
        mel = torch.rand(workload.batch, 1, frames, 128, device=device) * 2 - 1
        mel.masked_fill_((torch.arange(frames, device=device) >= lengths)[:, None, :, None], -1)
        valid = torch.arange(frames // 2, device=device) // 8 * 16 < lengths if workload.ragged else None
        return cls(video, paired, mel, valid, (torch.arange(workload.batch, device=device) % 2).float())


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


def plain_loss(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(inputs.video, inputs.paired_video, inputs.mel, inputs.audio_valid, inputs.labels)


def matching_loss(model: PlainTvlt, inputs: Inputs) -> Tensor:
    """The encoder and a small head, as in fine-tuning."""
    return F.binary_cross_entropy_with_logits(model.match(inputs.video, inputs.mel, inputs.audio_valid), inputs.labels)


@dataclasses.dataclass(frozen=True)
class Peer:
    model: str = "yardstick"  # or "authors" or "hugging-face"
    compiled: bool = True
    bf16: bool = True
    attention: str = "cudnn"  # matters to the yardstick only

    def __str__(self) -> str:
        parts = self.model, "bf16" if self.bf16 else "fp32", "compiled" if self.compiled else "eager"
        return " ".join((*parts, self.attention) if self.model == "yardstick" else parts)

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        if self.model == "hugging-face":
            return hugging_face_model(workload).to(device)
        return (PlainTvlt if self.model == "yardstick" else authors_architecture)(**workload.sizes).to(device)

    def running(self, function: Callable[..., Tensor], device: torch.device, **options: str) -> Callable[..., Tensor]:
        torch.compiler.reset()  # or after a few peers the recompilation limit would leave the next one eager
        # The cache on disk does not know of `sdpa_kernel`, and would give each back end the first one's graph.
        torch.compiler.config.cache_key_tag = self.attention
        # The backward is then compiled with the forward, so a process that cannot run both can still fill the cache.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        function = torch.compile(function, dynamic=False, **options) if self.compiled else function

        def run(*arguments: object) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, self.bf16), preferring(self.attention):
                return function(*arguments)

        return run

    def step(self, workload: Workload, device: torch.device, model: nn.Module | None = None) -> Callable[[], Tensor]:
        """Forward, backward and fused AdamW."""
        model = (model or self.build(workload, device)).train()
        inputs = Inputs.of(workload, device)
        optimiser = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.98), weight_decay=1e-3, fused=True)
        whole = hugging_face_loss if self.model == "hugging-face" else plain_loss
        loss_of = self.running(matching_loss if workload.encoder_only else whole, device)

        def step() -> Tensor:
            loss = loss_of(model, inputs)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return step
