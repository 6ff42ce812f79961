"""The masked autoencoder's decoder: from the encoded visible patches to predictions of the hidden ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ..layers import learned, linear
from ..packing import StackPlan, number_cells, plan_stack
from ..patches import PatchEmbedding, Patches, Positions, step_grid
from ..transformer import Transformer


class DecoderPlan(NamedTuple):
    shapes: dict[str, tuple[int, tuple[int, int]]]  # each modality's slots, and the grid of one time step
    sources: Tensor  # these three are the arguments of `ops.unmask`
    targets: Tensor
    tokens: int
    stack: StackPlan
    rows: list[Tensor]  # of the stack's output, for each modality


def plan_decoder(whole: dict[str, Patches], visible: dict[str, Patches], joint: bool) -> DecoderPlan:
    device = next(iter(whole.values())).source.device
    shapes = {name: (patches.ids.shape[1], step_grid(patches.source, patches.size)) for name, patches in whole.items()}
    slots = [patches.ids.shape[1] for patches in whole.values()]
    present = torch.cat([patches.present for patches in whole.values()], 1)
    shown = torch.cat([patches.present for patches in visible.values()], 1)
    hidden = present & ~shown
    counts = torch.stack([patches.counts for patches in whole.values()], 1)
    lengths = counts.sum(1) if joint else counts[counts > 0]
    stack = plan_stack(lengths, device, hidden.masked_select(present))
    rows = [ops.to_device(cells.masked_select(cells >= 0), device) for cells in number_cells(hidden).split(slots, 1)]
    return DecoderPlan(shapes, number_cells(shown), number_cells(present), int(present.sum()), stack, rows)


class ModalityDecoder(nn.Module):
    """What each modality has to itself; the transformer is shared."""

    def __init__(self, embedding: PatchEmbedding, width: int) -> None:
        super().__init__()
        self.mask_token = learned(width)
        self.positions = Positions(len(embedding.positions.time), embedding.positions.grid, width)
        self.head = linear(width, embedding.weight[0].numel())


class Decoder(nn.Module):
    def __init__(
        self, embeddings: dict[str, PatchEmbedding], encoder_width: int, width: int, depth: int, heads: int
    ) -> None:
        super().__init__()
        self.bridge = linear(encoder_width, width)
        self.modalities = nn.ModuleDict({name: ModalityDecoder(layer, width) for name, layer in embeddings.items()})
        self.transformer = Transformer(width, depth, heads)

    def forward(self, encoded: Tensor, plan: DecoderPlan) -> list[Tensor]:
        """Return each modality's predictions for its hidden patches, in order.

        `encoded` holds each clip's visible patches, modality after modality.
        """
        modalities: list[Any] = [self.modalities[name] for name in plan.shapes]
        sized = list(zip(modalities, plan.shapes.values(), strict=True))
        mask_tokens = torch.cat([modality.mask_token.expand(slots, -1) for modality, (slots, _grid) in sized])
        positions = torch.cat([modality.positions(slots, grid) for modality, (slots, grid) in sized])
        tokens = ops.unmask(self.bridge(encoded), mask_tokens, positions, plan.sources, plan.targets, plan.tokens)
        decoded = self.transformer(tokens, plan.stack)
        return [
            modality.head(decoded.index_select(0, rows)) for modality, rows in zip(modalities, plan.rows, strict=True)
        ]
