"""From a batch to what each model takes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, ClipInfo, Needs
from ..models.heads import logits_of
from ..models.merlot import Merlot
from ..models.patches import Patches
from ..models.reserve import Reserve
from ..models.text import Text
from ..models.tvlt import Language, Plan, Planner, Tvlt
from ..models.tvlt.plan import Output
from ..models.vatt import Vatt
from .siblings.prompts import Prompt, read_prompts


def needs_of(model: Any) -> Needs:
    """What `embed_clips` reads beside the frames."""
    return Needs(model.reads_sound, ("text",) * model.reads_text, text_required=model.reads_text)


@functools.singledispatch
def embed_clips(model: Any, batch: Batch) -> Tensor:
    """[clips, width], which is what the classifier reads. A model of your own gets the arguments of `Tvlt.embed`."""
    clips = len(batch.clips)
    mel, mel_lengths = (batch.mel(), batch.mel_lengths) if model.reads_sound else (None, None)
    return model.embed(batch.video[:clips], mel, mel_lengths, batch.frame_counts[:clips])


@embed_clips.register
def _embed_with_tvlt(model: Tvlt, batch: Batch) -> Tensor:
    return model(plan=plan_summary(model, batch, "embed"))


@embed_clips.register
def _embed_with_vatt(model: Vatt, batch: Batch) -> Tensor:
    return model.embed(batch.own_video(), batch.frame_counts[: len(batch.clips)])


@embed_clips.register
def _embed_with_no_prompt(model: Merlot | Reserve, batch: Batch) -> Tensor:
    prompts = [Prompt(place) for place in range(len(batch.clips))]
    return read_prompts(model, batch, prompts, "sound" if model.reads_sound else "frames")


def classifier_logits(model: Any, batch: Batch) -> Tensor:
    if isinstance(model, Tvlt):
        return model(plan=plan_summary(model, batch, "classify")).float()
    return logits_of(model.classifier, embed_clips(model, batch)).float()


def plan_summary(model: Tvlt, batch: Batch, output: Output) -> Plan:
    """For each clip with its own frames."""
    return planner_for(model, batch).summary(output, language_of(model, batch), own_patches(model, batch))


def planner_for(model: Tvlt, batch: Batch, places: Sequence[int] | None = None) -> Planner:
    """For a pass with a sequence for each clip, or for each of those at `places`."""
    clips = batch.clips if places is None else [batch.clips[place] for place in places]
    return Planner(model.config, batch.video.device, [clip.seed for clip in clips] if model.training else None)


def has_language(model: Tvlt, clip: ClipInfo) -> bool:
    return bool(clip.text if model.reads_text else clip.samples)


def language_of(model: Tvlt, batch: Batch) -> Language:
    if model.reads_text:
        return subwords(model, [clip.text for clip in batch.clips])
    return model.audio_patches(batch.mel(), batch.mel_lengths)


def own_patches(model: Tvlt, batch: Batch) -> Patches:
    """The video's, without the partners that the batch has borrowed."""
    return all_patches(model, batch).of_clips(torch.arange(len(batch.clips)))


def all_patches(model: Tvlt, batch: Batch) -> Patches:
    return dataclasses.replace(model.video_patches(batch.video, batch.frame_counts), repeats=batch.repeats)


def subwords(model: Tvlt, texts: Sequence[str]) -> Text:
    """An empty text has no tokens, not even BERT's two."""
    first = model.tokenizer.special("[CLS]")
    last = model.tokenizer.special("[SEP]")
    rows = (model.tokenizer.encode(text)[: model.config.max_text_tokens - 2] for text in texts)
    return Text.of([[first, *row, last] if row else [] for row in rows])
