"""VATT's pretraining: NCE between video and audio, MIL-NCE between video and text; and zero-shot retrieval by text."""

import dataclasses

import torch
from torch import Tensor

from ...batch import Batch, ClipInfo, ClipSettings, Needs
from ...models.patches import Patches
from ...models.text import Text
from ...models.vatt import Vatt
from ...models.vatt.config import MAX_WORDS
from ...ranks import Ranks
from ...settings import Settings, setting
from ..contrast import check_weights, l2_normalize, mil_nce
from ..inputs import embed_clips
from ..masks import drop_tokens
from ..retrieval import RecallEvaluator
from ..task import ContrastiveObjective, Features, Task, TaskSpec

TEMPERATURE = 0.07


@dataclasses.dataclass(frozen=True)
class VattSettings(Settings):
    drop_token_ratio: float = setting(0.5, "the share of video and audio tokens that training drops", high=0.99)
    sentences: int = setting(4, "how many nearby captions may describe a clip", low=1, high=8)
    audio_weight: float = setting(0.5, "of the loss between video and sound")
    text_weight: float = setting(0.5, "of the loss between video and text")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(audio_weight=self.audio_weight, text_weight=self.text_weight)


class VattContrast(ContrastiveObjective):
    activation_factor = 0.025

    def __init__(self, model: Vatt, settings: VattSettings) -> None:
        self.model = model
        self.settings = settings
        self.loss_weights = {"audio_loss": settings.audio_weight, "text_loss": settings.text_weight}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {
            "audio_loss": sum(clip.samples > 0 for clip in batch.clips),
            "text_loss": sum(bool(self._sentences(clip)) for clip in batch.clips),
        }

    def encode(self, batch: Batch) -> tuple[Features, dict[str, Tensor]]:
        model = self.model
        clips = batch.clips
        tubelets = model.tubelets(batch.own_video(), batch.frame_counts[: len(clips)])
        states = model.encode_video(self._kept(tubelets, clips, "video"))
        is_heard = torch.tensor([clip.samples > 0 for clip in clips])
        patches = model.audio_patches(batch.waveforms, [clip.samples for clip in clips])
        audio = model.encode_audio(self._kept(patches, clips, "audio").of_clips(is_heard.nonzero()[:, 0]))
        sentences = [self._sentences(clip) for clip in clips]
        text = encode_text(model, [sentence for own in sentences for sentence in own])
        counts = torch.tensor([len(own) for own in sentences])
        return {"video": states, "audio": audio, "is_heard": is_heard, "text": text, "sentence_counts": counts}, {}

    def contrast(self, features: Features, ranks: Ranks) -> dict[str, Tensor]:
        # The heads see all the step's clips at once, so their batch norms are synchronised.
        states, first = ranks.all_gather(features["video"].float())
        fine, coarse = common_spaces(self.model, states)
        heard = features["is_heard"].nonzero()[:, 0]
        described = torch.repeat_interleave(features["sentence_counts"])
        return {
            "audio_loss": mil_nce(fine, features["audio"], heard, 1 / TEMPERATURE, ranks, first),
            "text_loss": mil_nce(coarse, features["text"], described, 1 / TEMPERATURE, ranks, first),
        }

    def _sentences(self, clip: ClipInfo) -> list[str]:
        """The row's own text, which may be a list; or else the captions nearest to the window."""
        own = clip.cells.get("text")
        found = own if isinstance(own, list) else [clip.text] if own else clip.captions
        return list(filter(None, found))[: self.settings.sentences]

    def _kept(self, patches: Patches, clips: list[ClipInfo], purpose: str) -> Patches:
        return drop_tokens(clips, patches, self.settings.drop_token_ratio, purpose) if self.model.training else patches


class TextRanker:
    """By the cosine of a text and a video in the space that they share."""

    def __init__(self, model: Vatt) -> None:
        self.model = model

    def queries(self, batch: Batch) -> list[Tensor]:
        vectors = l2_normalize(encode_text(self.model, [clip.text for clip in batch.clips]))
        return [vector[None][: bool(clip.text)] for vector, clip in zip(vectors, batch.clips, strict=True)]

    def candidates(self, batch: Batch) -> list[Tensor]:
        _fine, coarse = common_spaces(self.model, embed_clips(self.model, batch))
        return list(l2_normalize(coarse))

    def relevance(self, candidate: Tensor, queries: list[Tensor], at_once: int) -> Tensor:
        return (torch.cat(queries) * candidate).sum(1)

    def search(self, query: Tensor, batch: Batch) -> Tensor:
        return (torch.stack(self.candidates(batch)) * query).sum(1)


def encode_text(model: Vatt, sentences: list[str]) -> Tensor:
    return model.encode_text(Text.of([model.tokenizer.encode(sentence)[:MAX_WORDS] for sentence in sentences]))


def common_spaces(model: Vatt, states: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast(states.device.type, enabled=False):
        fine = model.video_to_fine(states.float())
        return fine, model.fine_to_coarse(fine)


def build(model: Vatt, settings: VattSettings, _clips: ClipSettings) -> Task:
    ranker = TextRanker(model)
    return Task(model, [VattContrast(model, settings)], RecallEvaluator(ranker), Needs(text_columns=("text",)), ranker)


SPEC = TaskSpec(build, VattSettings, ("vatt",))
