"""Token ids on the host, and how they become packed tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .packing import PackedTokens


@dataclasses.dataclass(frozen=True)
class Text:
    ids: Tensor  # [rows, slots], and -1 where there is no token

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], slots: int = 0) -> Self:
        ids = np.full((len(rows), slots or max(map(len, rows), default=0)), -1)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        return cls(torch.from_numpy(ids))

    @property
    def present(self) -> Tensor:
        return self.ids >= 0

    @property
    def counts(self) -> Tensor:
        return self.present.sum(1)

    def of_clips(self, clips: Tensor) -> Self:
        return dataclasses.replace(self, ids=self.ids[clips])

    def look_up(self, table: nn.Embedding) -> PackedTokens:
        return PackedTokens(table(ops.to_device(self.ids[self.present], _device_of(table))), self.counts)

    def positions(self, table: Tensor) -> Tensor:
        """For each token, its slot's row."""
        return table.index_select(0, ops.to_device(self.present.nonzero()[:, 1], table.device))


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def word_table(vocabulary: int, width: int, std: float = 0.02) -> nn.Embedding:
    table = nn.Embedding(vocabulary, width)
    nn.init.normal_(table.weight, std=std)
    return table


class TextEmbedding(nn.Module):
    """BERT's: words, positions and the first of its two segment types, then a norm."""

    def __init__(self, vocabulary: int, slots: int, width: int) -> None:
        super().__init__()
        self.words = word_table(vocabulary, width)
        self.places = word_table(slots, width)
        self.types = word_table(2, width)
        self.norm = nn.LayerNorm(width, 1e-12)

    def forward(self, text: Text) -> Tensor:
        device = _device_of(self)
        first_type = self.types(torch.zeros(1, dtype=torch.int64, device=device))
        positions = self.places(ops.to_device(text.present.nonzero()[:, 1], device)) + first_type
        return self.norm(text.look_up(self.words).tokens + positions)
