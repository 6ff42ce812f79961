"""The speed to beat: plain_tvlt.py under autocast and torch.compile, with fused AdamW."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .plain_tvlt import PlainTvlt
from .workload import Workload

ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def preferring(attention: str) -> contextlib.AbstractContextManager:
    """This SDPA back end wherever it applies (flash takes no mask), else the next."""
    order = sorted(ATTENTION, key=lambda name: name != attention)
    return sdpa_kernel([ATTENTION[name] for name in order], set_priority=True)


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


def plain_loss(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(inputs.video, inputs.paired_video, inputs.mel, inputs.audio_valid, inputs.labels)


def matching_loss(model: PlainTvlt, inputs: Inputs) -> Tensor:
    """The encoder and a small head, as in fine-tuning."""
    return F.binary_cross_entropy_with_logits(model.match(inputs.video, inputs.mel, inputs.audio_valid), inputs.labels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yardstick:
    compiled: bool = True
    bf16: bool = True
    attention: str = "cudnn"

    def __str__(self) -> str:
        return f"yardstick {self.mode} {self.attention}"

    @property
    def mode(self) -> str:
        return f"{'bf16' if self.bf16 else 'fp32'} {'compiled' if self.compiled else 'eager'}"

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        return PlainTvlt(**workload.sizes).to(device)

    @property
    def pretraining_loss(self) -> Callable[[nn.Module, Inputs], Tensor]:
        return plain_loss

    def running(self, function: Callable[..., Tensor], device: torch.device, **options: Any) -> Callable[..., Tensor]:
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
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.98), weight_decay=1e-3, fused=True)
        loss_of = self.running(matching_loss if workload.encoder_only else self.pretraining_loss, device)

        def step() -> Tensor:
            loss = loss_of(model, inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step
