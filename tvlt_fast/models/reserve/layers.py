"""RESERVE's encoders: the shared stack with coordinates in place of learned positions, and attention pooling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ..layers import learned, linear
from ..packing import PackedTokens, join, plan_join
from ..transformer import BlockOptions, ScaledAttention, Transformer

SCALED_CHANNELS = 32


def centred(count: int) -> Tensor:
    """..., -2, -1, 1, 2, ...: zero is kept for tokens that have no place."""
    places = torch.arange(count) - count // 2
    return places + (places >= 0)


def grid_coordinates(lines: int, columns: int) -> Tensor:
    return torch.cartesian_prod(centred(lines), centred(columns)) / (max(lines, columns) + 1)


def position_scale(coordinates: Tensor) -> Tensor:
    """[tokens, SCALED_CHANNELS], which multiplies the queries and keys channel by channel.

    The released model meant this as a rotary embedding but never exchanges a pair's members; we keep its form.
    """
    frequencies = 5 ** torch.linspace(0, 1, SCALED_CHANNELS // 2 // coordinates.shape[1], device=coordinates.device)
    angles = (math.pi * coordinates[..., None] * frequencies).flatten(1)
    return torch.stack([angles.sin() - angles.cos(), angles.sin() + angles.cos()], 2).flatten(1)


class Encoder(nn.Module):
    def __init__(self, width: int, depth: int, heads: int, drop_path: float) -> None:
        super().__init__()
        options = BlockOptions(1e-5, drop_path=drop_path, output_biases=False, activation="quick_gelu")
        self.norm = nn.LayerNorm(width)
        self.stack = Transformer(width, depth, heads, options)

    def forward(
        self, parts: Sequence[PackedTokens], coordinates: Sequence[Tensor], read: Sequence[bool | Tensor] | None
    ) -> Tensor:
        """On one sequence a clip, joined as by `plan_join`. Each part has [tokens, axes] coordinates on the host."""
        device = parts[0].tokens.device
        places, plan = plan_join([part.counts for part in parts], device, read)
        tokens = join([part.tokens for part in parts], places)
        attend = ScaledAttention(position_scale(ops.to_device(join(coordinates, places).float(), device)))
        return self.stack(self.norm(tokens.to(next(self.parameters()).dtype)), plan, attend)


class SummarisingEncoder(nn.Module):
    """With a [CLS] token, which has zero coordinates and is read through a linear layer."""

    def __init__(self, width: int, depth: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.cls_token = learned(width)
        self.encoder = Encoder(width, depth, heads, drop_path)
        self.summary = linear(width, width)

    def forward(self, part: PackedTokens, coordinates: Tensor, keep_tokens: bool) -> tuple[Tensor, Tensor]:
        """Each sequence's summary, and if they are kept, the other tokens of sequences of one length."""
        count = len(part.counts)
        parts = [PackedTokens.repeated(self.cls_token, count), part]
        origin = torch.zeros(count, coordinates.shape[1])
        states = self.encoder(parts, [origin, coordinates], None if keep_tokens else [True, False])
        states = states.unflatten(0, (count, len(states) // count if count else 1))
        return self.summary(states[:, 0]), states[:, 1:]


class AttentionPool(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query = linear(width, width)
        self.kv = linear(width, 2 * width)
        self.out = linear(width, width)
        self.head_shape = heads, width // heads

    def forward(self, windows: Tensor) -> Tensor:
        """[windows, few, width] to [windows, width], with each window's mean as its one query."""
        query = self.query(windows.mean(1)).unflatten(1, self.head_shape) * self.head_shape[1] ** -0.5
        keys, values = self.kv(windows).unflatten(2, (2, self.head_shape[0], -1)).unbind(2)
        weights = (keys * query[:, None]).sum(3, keepdim=True).softmax(1)
        return self.out((weights.to(values.dtype) * values).sum(1).flatten(1))
