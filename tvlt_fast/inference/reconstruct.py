"""What the masked autoencoder makes of a clip."""

from typing import Any

from torch import Tensor

from ..data.sources.source import open_inputs
from ..errors import DataError, WeightsError
from ..ranks import Ranks
from ..tasks.pretrain import MaskedAutoencoding, PretrainSettings
from .loading import Loaded, Source, Weights, inferring, load
from .rows import FRAMES_ONLY, Reading, Rows


def reconstruct(source: Weights, file: Source, **overrides: Any) -> Tensor:
    """Draw a file's central window as `tvlt-fast reconstruct` does, as uint8 [3, height, width]."""
    loaded = load(source, overrides, encoder_only=True)
    recipe = loaded.recipe
    model = loaded.task.model
    if not isinstance(recipe.task, PretrainSettings) or not _has_trained_decoder(loaded):
        raise WeightsError(f"{loaded.name} has no trained decoder; reconstruct needs pretrained TVLT or MAE weights")
    reading = Reading(needs=FRAMES_ONLY if loaded.lacks_sound(("audio_embedding.", "decoder.")) else None)
    rows = Rows(loaded.task, recipe, open_inputs(file)[0], Ranks(loaded.device), reading)
    with inferring(model, recipe, loaded.device):
        batch = next(rows.clips(), None)
        if batch is None:
            raise DataError(": ".join(rows.skipped[0]))
        return MaskedAutoencoding(model, recipe.task, batch.video.shape[3:]).draw(batch)


def _has_trained_decoder(loaded: Loaded) -> bool:
    """Whether the decoder was trained, at least for the frames."""
    model = loaded.task.model
    missing = [name for name in loaded.untrained if name.startswith("decoder.") and "audio" not in name]
    was_idle = model.recipe.get("reconstruction_weight") == 0
    return model.decoder is not None and not was_idle and not any(map(_is_learned, missing))


def _is_learned(name: str) -> bool:
    """Whether a missing tensor matters. The embeddings of time and modality do not, as they start near zero."""
    return name.startswith("decoder.transformer") or name.endswith(("weight", "bias"))
