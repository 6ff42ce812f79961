"""VATT's pretraining: NCE between video and audio, MIL-NCE between video and text; and zero-shot retrieval by text."""

import dataclasses
import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, ClipInfo, Needs
from ..models.patches import Patches
from ..models.vatt import Vatt
from ..settings import Settings, setting
from .contrast import multiple_instance_contrast, unit
from .ranking import Ranking
from .task import Pass, Rows

TEMPERATURE = 0.07


@dataclasses.dataclass(frozen=True)
class VattSettings(Settings):
    drop_token_ratio: float = setting(0.5, "the share of video and audio tokens that training drops", high=0.99)
    sentences: int = setting(4, "how many nearby captions may describe a clip", low=1, high=8)


class VattPretrain(Ranking):
    settings_class, models, contrasts_clips = VattSettings, ("vatt",), True
    model: Vatt
    settings: VattSettings

    @property
    def needs(self) -> Needs:
        return Needs(text_columns=("text",))

    @property
    def weights(self) -> dict[str, float]:
        return {"audio_loss": 0.5, "text_loss": 0.5}

    def counts(self, batch: Batch) -> dict[str, int]:
        heard, described = (
            sum(map(bool, map(has, batch.clips))) for has in (lambda clip: clip.samples, self._sentences)
        )
        return {"audio_loss": heard, "text_loss": described}

    def passes(self, batch: Batch) -> list[Pass]:
        return [functools.partial(self._contrast, batch)]

    def score(self, rows: Rows) -> dict[str, float]:
        return self.recall(rows)

    def queries(self, batch: Batch) -> list[Tensor]:
        vectors = unit(self.model.encode_text([clip.text for clip in batch.clips]))
        return [vector[None][: bool(clip.text)] for vector, clip in zip(vectors, batch.clips, strict=True)]

    def candidates(self, batch: Batch) -> list[Tensor]:
        return list(unit(self._common_spaces(self.model.embed_clips(batch))[1]))

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        return (torch.cat(queries) * candidate).sum(1)

    def _sentences(self, clip: ClipInfo) -> list[str]:
        """The row's own text, which may be a list; or else the captions nearest to the window."""
        own = clip.cells.get("text")
        found = own if isinstance(own, list) else [clip.text] if own else clip.captions
        return list(filter(None, found))[: self.settings.sentences]

    def _common_spaces(self, states: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(states.device.type, enabled=False):
            fine = self.model.video_to_fine(states.float())
            return fine, self.model.fine_to_coarse(fine)

    def _contrast(self, batch: Batch) -> dict[str, Tensor]:
        model, clips, ranks = self.model, batch.clips, self.peers
        # The heads see every rank's clips, so their batch norms are synchronised.
        states, first = ranks.all_gather(model.encode_video(self._kept(model.tubelets(batch), clips, "video")).float())
        fine, coarse = self._common_spaces(states)
        heard = torch.tensor([place for place, clip in enumerate(clips) if clip.samples], dtype=torch.int64)
        audio = model.encode_audio(self._kept(model.audio_patches(batch), clips, "audio").of_clips(heard))
        sentences = [self._sentences(clip) for clip in clips]
        text = model.encode_text([each for some in sentences for each in some])
        described = torch.repeat_interleave(torch.tensor([len(some) for some in sentences]))
        return {
            "audio_loss": multiple_instance_contrast(fine, audio, heard, 1 / TEMPERATURE, ranks, first),
            "text_loss": multiple_instance_contrast(coarse, text, described, 1 / TEMPERATURE, ranks, first),
        }

    def _kept(self, patches: Patches, clips: list[ClipInfo], purpose: str) -> Patches:
        """DropToken. Each clip draws its own, so that the result does not depend on its batch."""
        if not self.model.training:
            return patches
        kept = np.zeros(patches.ids.shape, bool)
        for row, clip, count in zip(kept, clips, patches.counts.tolist(), strict=True):
            row[clip.random(purpose).permutation(count)[: math.ceil(count * (1 - self.settings.drop_token_ratio))]] = (
                True
            )
        return patches.where(torch.from_numpy(kept))
