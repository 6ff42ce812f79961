"""Token ids on the host, and how they become packed tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .patches import Part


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

    def look_up(self, table: nn.Embedding) -> Part:
        return Part(table(ops.to_device(self.ids[self.present], table.weight.device)), self.counts)

    def positions(self, table: Tensor) -> Tensor:
        """For each token, its slot's row."""
        return table.index_select(0, ops.to_device(self.present.nonzero()[:, 1], table.device))


def word_table(vocabulary: int, width: int, std: float = 0.02) -> nn.Embedding:
    table = nn.Embedding(vocabulary, width)
    nn.init.normal_(table.weight, std=std)
    return table


class TextEmbedding(nn.Module):
    """BERT's: words, positions and the first of its two segment types, then a norm."""

    def __init__(self, vocabulary: int, slots: int, width: int) -> None:
        super().__init__()
        self.words, self.places, self.types = (word_table(rows, width) for rows in (vocabulary, slots, 2))
        self.norm = nn.LayerNorm(width, 1e-12)

    def forward(self, text: Text) -> Part:
        tokens, counts = text.look_up(self.words)
        return Part(self.norm(tokens + text.positions(self.places.weight + self.types.weight[0])), counts)
