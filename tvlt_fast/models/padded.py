"""Attention that needs its score matrix, which the kernel never holds. It suits short sequences only."""

import torch
from torch import Tensor

import tvlt_kernels as ops

from .packing import number_cells


class Padding:
    """Between packed tokens and the cells that `present`, [sequences, slots] on the host, flags."""

    def __init__(self, present: Tensor, device: torch.device) -> None:
        self.present = ops.to_device(present, device)
        self.sources = ops.to_device(number_cells(present).clamp(min=0), device)
        self._rows = ops.to_device(present.flatten().nonzero()[:, 0], device)

    @classmethod
    def of_lengths(cls, lengths: Tensor, device: torch.device) -> "Padding":
        return cls(torch.arange(max(lengths.tolist(), default=1)) < lengths[:, None], device)

    def pad(self, tokens: Tensor) -> Tensor:
        """Absent places hold a copy of the first token."""
        return tokens.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._rows)

    def weights(self, qkv: Tensor, scale: float, bias: Tensor | float = 0.0) -> Tensor:
        """The softmax, [sequences, heads, queries, keys], from padded [sequences, longest, 3, heads, dim]."""
        scores = torch.einsum("sqhd,skhd->shqk", qkv[:, :, 0], qkv[:, :, 1]).float() * scale + bias
        return scores.masked_fill(~self.present[:, None, None], -torch.inf).softmax(3)
