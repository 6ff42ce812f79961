"""What each of VATT's modalities has to itself."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from ..layers import is_plain, learned, linear
from ..packing import PackedTokens, interleave
from ..padded import Padding
from ..patches import Patches, patch_values
from ..transformer import BlockOptions, Transformer
from .config import VattConfig

BUCKETS = 32  # of relative positions


class Tower(nn.Module):
    """What a modality has to itself around a transformer, which gives its aggregation token's state."""

    def __init__(self, inputs: int, tables: Sequence[int], config: VattConfig) -> None:
        super().__init__()
        width = config.width
        self.projection = linear(inputs, width)
        self.aggregate = learned(width)
        self.tables = nn.ParameterList(learned(rows, width) for rows in tables)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.before = nn.Sequential(linear(width, width), nn.GELU()) if config.shared_backbone else nn.Identity()
        self.after = nn.Sequential(linear(width, width), nn.GELU()) if config.shared_backbone else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        nn.init.constant_(self.norm.weight, 0.1)  # at full size, positions would drown a quiet waveform

    def positions(self, slots: int) -> Tensor:
        """The sum of a row from each table. The norm applies to that alone."""
        total = self.tables[0][: slots // math.prod(map(len, self.tables[1:]))]
        for table in self.tables[1:]:
            total = (total[:, None] + table).flatten(0, 1)
        return self.norm(total)

    def embed(self, patches: Patches) -> PackedTokens:
        """Only the patches that DropToken keeps are read."""
        slots = patches.ids.shape[1]
        positions = self.positions(slots)
        if is_plain(self.projection, nn.Linear):
            weight = self.projection.weight.unflatten(1, (-1, *patches.size))
            positions = positions + self.projection.bias
            tokens = ops.patch_embedding(patches.source, patches.index, weight, positions, patches.heights)
        else:
            rows = ops.to_device(patches.index % slots, positions.device)
            tokens = positions.index_select(0, rows) + self.projection(patch_values(patches, positions.dtype))
        return PackedTokens(tokens, patches.counts)

    def forward(self, part: PackedTokens, stack: nn.Module) -> Tensor:
        part = PackedTokens(self.before(self.dropout(part.tokens)).to(self.aggregate.dtype), part.counts)
        tokens, plan = interleave([PackedTokens.repeated(self.aggregate, len(part.counts)), part], read=[True, False])
        state = stack(tokens, plan)
        return self.after(self.dropout(state))


class TextEncoder(nn.Module):
    """After T5: relative position biases, unscaled scores and no linear biases."""

    def __init__(self, config: VattConfig) -> None:
        super().__init__()
        self.aggregate = learned(config.word_width)
        self.projection = linear(config.word_width, config.text_width, False)
        self.biases = learned(BUCKETS, config.text_heads)
        options = BlockOptions(dropout=config.dropout, input_biases=False, output_biases=False, rms_norm=True)
        self.stack = Transformer(config.text_width, config.text_depth, config.text_heads, options)
        scale = (config.text_width / config.text_heads) ** -0.5
        for block in self.stack.blocks:  # small queries stand in for the missing scale at the start
            block.get_parameter("qkv.weight").data[: config.text_width] *= scale

    def forward(self, words: PackedTokens) -> Tensor:
        tokens, plan = interleave([PackedTokens.repeated(self.aggregate, len(words.counts)), words], read=[True, False])
        padding = Padding.of_lengths(plan.lengths, tokens.device)
        buckets = ops.to_device(relative_buckets(padding.present.shape[1]), tokens.device)
        bias = F.embedding(buckets, self.biases).permute(2, 0, 1)

        def attend(qkv: Tensor, *_packing: object) -> Tensor:
            padded = padding.pad(qkv)
            weights = padding.weights(padded, 1.0, bias).to(qkv.dtype)
            return padding.pack(torch.einsum("shqk,skhd->sqhd", weights, padded[:, :, 2]))

        return self.stack(F.gelu(self.projection(tokens)).to(tokens.dtype), plan, attend)


def relative_buckets(length: int) -> Tensor:
    """[queries, keys]: exact up to 7 places away, then logarithmic, and apart for each direction."""
    offsets = torch.arange(length) - torch.arange(length)[:, None]
    far = (8 + 8 * (offsets.abs().clamp(min=8) / 8).log() / math.log(8)).long().clamp(max=15)
    return 16 * (offsets > 0) + offsets.abs().where(offsets.abs() < 8, far)
