"""The masked autoencoder's decoder: from the encoded visible patches to predictions of the hidden ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .patches import PatchEmbedding, Patches, Positions, learned, number_cells
from .transformer import Transformer, linear


class ModalityDecoder(nn.Module):
    """What each modality has to itself; the transformer is shared."""

    def __init__(self, embedding: PatchEmbedding, width: int) -> None:
        super().__init__()
        self.mask_token = learned(width)
        self.positions = Positions(len(embedding.positions.time), len(embedding.positions.place), width)
        self.head = linear(width, embedding.weight[0].numel())


class Decoder(nn.Module):
    def __init__(
        self, embeddings: dict[str, PatchEmbedding], encoder_width: int, width: int, depth: int, heads: int, joint: bool
    ) -> None:
        super().__init__()
        self.joint = joint
        self.bridge = linear(encoder_width, width)
        self.modalities = nn.ModuleDict({name: ModalityDecoder(each, width) for name, each in embeddings.items()})
        self.transformer = Transformer(width, depth, heads)

    def forward(self, encoded: Tensor, whole: Sequence[Patches], visible: Sequence[Patches]) -> list[Tensor]:
        """Each modality's predictions for its hidden patches, in order. `encoded` holds each clip's visible
        patches, modality after modality.
        """
        modalities: list = list(self.modalities.values())
        slots = torch.tensor([patches.ids.shape[1] for patches in whole])
        present, shown = (torch.cat([patches.present for patches in group], 1) for group in (whole, visible))
        sized = list(zip(modalities, slots.tolist(), strict=True))
        mask_tokens = torch.cat([each.mask_token.expand(count, -1) for each, count in sized])
        positions = torch.cat([each.positions(count) for each, count in sized])
        plan = number_cells(shown), number_cells(present), int(present.sum())
        tokens = ops.unmask(self.bridge(encoded), mask_tokens, positions, *plan)

        counts = torch.stack([patches.counts for patches in whole], 1)
        lengths = counts.sum(1) if self.joint else counts[counts > 0]
        hidden = present & ~shown
        decoded = self.transformer(tokens, lengths, hidden.masked_select(present))

        predictions = []
        for each, rows in zip(modalities, number_cells(hidden).split(slots.tolist(), 1), strict=True):
            rows = ops.to_device(rows.masked_select(rows >= 0), decoded.device)
            predictions.append(each.head(decoded.index_select(0, rows)))
        return predictions
