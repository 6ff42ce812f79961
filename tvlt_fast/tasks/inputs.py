"""From a batch to what each model takes."""

from typing import Any

from torch import Tensor

from ..batch import Batch, Needs


def needs_of(model: Any) -> Needs:
    """What `embed_clips` reads beside the frames."""
    return Needs(model.reads_sound, ("text",) * model.reads_text, text_required=model.reads_text)


def embed_clips(model: Any, batch: Batch) -> Tensor:
    """[clips, width], which is what the model's classifier reads."""
    return model.embed_clips(batch)


def classifier_logits(model: Any, batch: Batch) -> Tensor:
    return model.classifier(embed_clips(model, batch)).float()
