"""TVLT's contrastive objective: each modality goes through the encoder alone, and a clip's two vectors should meet.

Matching gives a joint encoder no signal until it has features for both modalities. This loss gives it those, as in
ALBEF (Li et al., 2021) and CAV-MAE (Gong et al., 2023), and its vectors can be indexed and searched.
"""

import dataclasses

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch
from ..errors import SettingError
from ..models.tvlt import Tvlt
from ..ranks import Ranks
from ..settings import Settings, setting
from .contrast import info_nce
from .inputs import has_language, language_of, own_patches, planner_for
from .masks import drop_patches
from .task import ContrastiveObjective, Features


@dataclasses.dataclass(frozen=True)
class AlignmentSettings(Settings):
    contrastive_weight: float = setting(0.0, "the weight of the contrastive loss; 0 leaves it out")
    temperature: float = setting(0.1, "what the contrastive loss divides its cosines by", low=0.001)
    hard_negatives: float = setting(
        0.0, "the share of matching's negatives that the contrastive head picks from the micro-batch", high=1
    )
    matching_drop_ratio: float = setting(
        0.0, "the share of the patches that matching and the contrastive loss drop in training", high=0.99
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hard_negatives and not self.contrastive_weight:
            raise SettingError("hard_negatives needs a contrastive_weight above 0")


class Alignment(ContrastiveObjective):
    activation_factor = 0.14

    def __init__(self, model: Tvlt, settings: AlignmentSettings) -> None:
        if model.contrastive_head is None:
            raise SettingError("the contrastive loss needs a head: set contrastive_width, or contrastive_weight to 0")
        self.model = model
        self.settings = settings
        self.loss_weights = {"contrastive_loss": settings.contrastive_weight}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"contrastive_loss": len(self._paired(batch))}

    def encode(self, batch: Batch) -> tuple[Features, dict[str, Tensor]]:
        language, video = project_clips(self.model, batch, self.settings.matching_drop_ratio)
        paired = ops.to_device(torch.tensor(self._paired(batch), dtype=torch.int64), video.device)
        return {"language": language.index_select(0, paired), "video": video.index_select(0, paired)}, {}

    def contrast(self, features: Features, ranks: Ranks) -> dict[str, Tensor]:
        loss = info_nce(features["language"], features["video"], 1 / self.settings.temperature, ranks)
        return {"contrastive_loss": loss}

    def _paired(self, batch: Batch) -> list[int]:
        """Return the places of the clips that have sound or text. The others sit out."""
        return [place for place, clip in enumerate(batch.clips) if has_language(self.model, clip)]


def project_clips(model: Tvlt, batch: Batch, drop_ratio: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the unit vectors of each clip's sound or text, and those of its frames."""
    language = language_of(model, batch)
    video = own_patches(model, batch)
    if model.training:
        language, video = drop_patches(batch.clips, language, video, drop_ratio)
    planner = planner_for(model, batch)
    said, shown = model(plan=[planner.summary("project", language, None), planner.summary("project", None, video)])
    return said, shown
