"""Unit vectors for frames, sounds and texts, each made alone, from the models that were trained to align them."""

import abc

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..errors import WeightsError
from ..models.base import Model
from ..models.reserve import Reserve
from ..models.reserve.sequences import FRAME_QUERY, THIRDS, JointSequence
from ..models.tvlt import Planner, Tvlt
from ..models.vatt import Vatt
from .inputs import embed_clips, own_patches, planner_for, subwords
from .siblings import vatt
from .siblings.prompts import mel_thirds
from .siblings.reserve_sequences import LONG_SEQUENCE

ADD_A_HEAD = "tvlt-fast train retrieval --init {} --contrastive-width 256 --contrastive-weight 1 --data DATA --out RUN"


class Projector(abc.ABC):
    """A clip's vectors have names: "video", "sound" if the model hears, and whatever `text_target` is."""

    widths: dict[str, int]  # by name
    reads_text: bool
    text_target = "video"  # the vectors that a text's are compared with

    def vectors(self, batch: Batch) -> dict[str, Tensor]:
        """Compute each clip's vectors, float32 [clips, width] on the host. They are zeros where it lacks a modality."""
        found = {name: torch.zeros(len(batch.clips), width) for name, width in self.widths.items()}
        shown = [place for place in range(len(batch.clips)) if batch.frame_counts[place]]
        heard = [place for place, clip in enumerate(batch.clips) if clip.samples and "sound" in found]
        if shown:
            for name, vectors in self._video(batch.subset(shown)).items():
                found[name][shown] = _unit(vectors)
        if heard:
            found["sound"][heard] = _unit(self._sound(batch.subset(heard)))
        return found

    def text_vectors(self, texts: list[str]) -> Tensor:
        return _unit(self._text(texts))

    @abc.abstractmethod
    def _video(self, batch: Batch) -> dict[str, Tensor]: ...

    @abc.abstractmethod
    def _sound(self, batch: Batch) -> Tensor: ...

    @abc.abstractmethod
    def _text(self, texts: list[str]) -> Tensor: ...


class TvltProjector(Projector):
    def __init__(self, model: Tvlt) -> None:
        self.model = model
        self.reads_text = model.reads_text
        self.widths = dict.fromkeys(
            ["video"] if model.reads_text else ["video", "sound"], model.config.contrastive_width
        )

    def _video(self, batch: Batch) -> dict[str, Tensor]:
        plan = planner_for(self.model, batch).summary("project", None, own_patches(self.model, batch))
        return {"video": self.model(plan=plan)}

    def _sound(self, batch: Batch) -> Tensor:
        return self.model.project(mel=batch.mel(), mel_lengths=batch.mel_lengths)

    def _text(self, texts: list[str]) -> Tensor:
        planner = Planner(self.model.config, self.model.cls_token.device)
        return self.model(plan=planner.summary("project", subwords(self.model, texts), None))


class VattProjector(Projector):
    """Frames meet sound in VATT's fine space, and text in its coarse one."""

    text_target = "video_for_text"

    def __init__(self, model: Vatt) -> None:
        self.model = model
        self.reads_text = model.recipe.get("text_weight") != 0
        self.widths = {"video": model.config.fine_width, "video_for_text": model.config.fine_width // 2}
        if model.recipe.get("audio_weight") != 0:
            self.widths["sound"] = model.config.fine_width

    def _video(self, batch: Batch) -> dict[str, Tensor]:
        fine, coarse = vatt.common_spaces(self.model, embed_clips(self.model, batch))
        return {"video": fine, "video_for_text": coarse}

    def _sound(self, batch: Batch) -> Tensor:
        samples = [clip.samples for clip in batch.clips]
        return self.model.encode_audio(self.model.audio_patches(batch.waveforms, samples))

    def _text(self, texts: list[str]) -> Tensor:
        return vatt.encode_text(self.model, texts)


class ReserveProjector(Projector):
    """RESERVE learns to guess each segment's frame from its sound or words. A window has its segments' mean."""

    reads_text = True

    def __init__(self, model: Reserve, segments: int) -> None:
        self.model = model
        self.segments = segments
        hears = model.recipe.get("sound_as", "both") == "both"
        self.widths = dict.fromkeys(["video", "sound"] if hears else ["video"], model.config.width)

    def _video(self, batch: Batch) -> dict[str, Tensor]:
        summaries, _tokens = self.model.encode_frames(batch.own_video())
        return {"video": _mean_direction(summaries, len(batch.clips))}

    def _sound(self, batch: Batch) -> Tensor:
        sequences = [JointSequence() for _ in batch.clips]
        for segment in range(len(sequences) * self.segments):
            place, number = divmod(segment, self.segments)
            sequences[place].add_ids([FRAME_QUERY], 1 + number)
            for third in range(THIRDS * segment, THIRDS * (segment + 1)):
                sequences[place].add_audio(third, self.model.audio_slots, 1 + number)
        thirds = mel_thirds(batch, self.segments, self.model.config.audio_frames)
        return self._guess_frames(sequences, self.model.encode_audio(thirds)[1])

    def _text(self, texts: list[str]) -> Tensor:
        sequences = [JointSequence() for _ in texts]
        for sequence, text in zip(sequences, texts, strict=True):
            sequence.add_ids([FRAME_QUERY, *self.model.tokenizer.encode(text)], 1)
        return self._guess_frames(sequences, None)

    def _guess_frames(self, sequences: list[JointSequence], audio: Tensor | None) -> Tensor:
        model = self.model
        sequences = [sequence.truncated(LONG_SEQUENCE * model.config.max_text_tokens) for sequence in sequences]
        no_frames = model.log_scales.new_zeros(0, 1, 1, model.config.width)
        return _mean_direction(model.head(model.encode_jointly(sequences, no_frames, audio)), len(sequences))


def projector_for(model: Model, name: str, num_frames: int) -> Projector:
    """Refuse weights whose vectors would be random or stale, as after fine-tuning for another task."""
    recipe = model.recipe
    task = recipe.get("task")  # None after a training loop of the user's own
    if isinstance(model, Tvlt):
        if model.contrastive_head is not None and (task is None or recipe.get("contrastive_weight")):
            return TvltProjector(model)
        raise WeightsError(
            f"{name} was not trained with a contrastive head, which this needs. A short fine-tuning on your own "
            f"videos, with no labels, adds one: {ADD_A_HEAD.format(name)}"
        )
    if isinstance(model, Vatt) and task in (None, "vatt"):
        return VattProjector(model)
    if isinstance(model, Reserve) and task in (None, "reserve") and recipe.get("frame_weight") != 0:
        return ReserveProjector(model, num_frames)
    raise WeightsError(
        f"{name} was not trained to give vectors that can be compared; use a pretrain-fast, vatt or reserve run"
    )


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float()).cpu()


def _mean_direction(vectors: Tensor, groups: int) -> Tensor:
    return F.normalize(vectors.float()).unflatten(0, (groups, -1)).mean(1)
