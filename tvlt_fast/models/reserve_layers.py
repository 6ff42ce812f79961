"""RESERVE's encoders: the shared stack with coordinates in place of learned positions, and attention pooling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from .patches import Part, interleave, learned
from .transformer import Style, Transformer, linear

SCALED_CHANNELS = 32
STYLE = Style(1e-5, output_biases=False, quick_gelu=True)


def centred(count: int) -> Tensor:
    """..., -2, -1, 1, 2, ...: zero is kept for tokens that have no place."""
    places = torch.arange(count) - count // 2
    return places + (places >= 0)


def grid_coordinates(lines: int, columns: int) -> Tensor:
    return torch.cartesian_prod(centred(lines), centred(columns)) / (max(lines, columns) + 1)


class PositionScaling:
    """Attention on queries and keys that are scaled by position, channel by channel.

    The released model meant this as a rotary embedding but never exchanges a pair's members; we keep its form.
    """

    def __init__(self, coordinates: Tensor, head_size: int) -> None:
        frequencies = 5 ** torch.linspace(0, 1, SCALED_CHANNELS // 2 // coordinates.shape[1], device=coordinates.device)
        angles = (math.pi * coordinates[..., None] * frequencies).flatten(1)
        factors = torch.stack([angles.sin() - angles.cos(), angles.sin() + angles.cos()], 2).flatten(1)
        factors = F.pad(factors, (0, head_size - SCALED_CHANNELS), value=1)
        self.factors = torch.stack([factors, factors, torch.ones_like(factors)], 1)[:, :, None]

    def __call__(self, qkv: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
        self.factors = self.factors.to(qkv.dtype)
        return ops.attention(qkv * self.factors, cu_seqlens, max_len)


class Encoder(nn.Module):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.norm, self.stack, self.head_size = (
            nn.LayerNorm(width),
            Transformer(width, depth, heads, STYLE),
            width // heads,
        )

    def forward(self, tokens: Tensor, lengths: Tensor, wanted: Tensor | None, coordinates: Tensor) -> Tensor:
        """`coordinates` is [tokens, axes], on the host."""
        attend = PositionScaling(ops.to_device(coordinates.float(), tokens.device), self.head_size)
        return self.stack(self.norm(tokens.to(self.norm.weight.dtype)), lengths, wanted, attend)


class SummarisingEncoder(nn.Module):
    """With a [CLS] token, which has zero coordinates and is read through a linear layer."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.cls_token, self.encoder, self.summary = learned(width), Encoder(width, depth, heads), linear(width, width)

    def forward(self, part: Part, coordinates: Tensor, keep_tokens: bool) -> tuple[Tensor, Tensor]:
        """Each sequence's summary, and if they are kept, the other tokens of sequences of one length."""
        count = len(part.counts)
        tokens, lengths, wanted = interleave(Part.repeated(self.cls_token, count), part, read=[True, False])
        coordinates = interleave(
            Part.repeated(torch.zeros(coordinates.shape[1]), count), Part(coordinates, part.counts)
        )[0]
        states = self.encoder(tokens, lengths, None if keep_tokens else wanted, coordinates)
        states = states.unflatten(0, (count, len(states) // count if count else 1))
        return self.summary(states[:, 0]), states[:, 1:]


class AttentionPool(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query, self.kv, self.out = linear(width, width), linear(width, 2 * width), linear(width, width)
        self.head_shape = heads, width // heads

    def forward(self, windows: Tensor) -> Tensor:
        """[windows, few, width] to [windows, width], with each window's mean as its one query."""
        query = self.query(windows.mean(1)).unflatten(1, self.head_shape) * self.head_shape[1] ** -0.5
        keys, values = self.kv(windows).unflatten(2, (2, *self.head_shape)).unbind(2)
        weights = (keys * query[:, None]).sum(3, keepdim=True).softmax(1)
        return self.out((weights.to(values.dtype) * values).sum(1).flatten(1))
