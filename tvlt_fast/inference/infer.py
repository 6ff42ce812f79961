"""Using trained weights on new files: predictions, search, embeddings and reconstructions."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, ClipInfo
from ..data.manifest import Manifest
from ..data.source import open_inputs, open_source
from ..errors import DataError, TvltError, WeightsError
from ..media.clip import load_central_waveform
from ..models import weights
from ..ranks import Ranks, pick_device
from ..recipes.recipe import Recipe
from ..tasks import Task
from ..tasks.inputs import embed_clips
from ..tasks.pretrain import MaskedAutoencoding, PretrainSettings
from .evaluate import inferring, trained
from .rows import Rows

logger = logging.getLogger("tvlt_fast")
Source = str | os.PathLike
Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Results:
    rows: list[Record]  # each starts with its file
    skipped: list[tuple[str, str]]  # each row that could not be read: its file, and why


def predict(
    run: Source,
    files: Source | Sequence[Source],
    audio: Source | None = None,
    text: str | None = None,
    choices: Sequence[str] = (),
    **overrides: Any,
) -> Results:
    """What `tvlt-fast predict` does. `audio`, `text` and `choices` go with every file, as a question does."""
    recipe, task = trained(run, **overrides)
    if text is not None and task.needs.sound and not (task.needs.text_columns or choices):
        raise TvltError("this model listens and does not read: give --audio, not --text")
    cells = {
        "audio": audio and os.path.abspath(audio),
        "text": None if choices else text,
        "question": text,
        "choices": list(choices),
    }
    manifests = open_inputs(files, {name: value for name, value in cells.items() if value})
    return _collect(task, recipe, manifests, task.predict)


def embed(source: Source, files: Source | Sequence[Source], **overrides: Any) -> Results:
    """What `tvlt-fast embed` does: each file's [CLS] state, averaged over its windows, as a float32 array."""
    recipe, task = _any_weights(source, overrides)

    def states(rows: Rows) -> Iterable[tuple[ClipInfo, Record]]:
        return (
            (clip, {"embedding": state.numpy()})
            for clip, state in rows.averaged(lambda batch: embed_clips(task.model, batch))
        )

    frames_only = _leaves_out_sound(source, task, ("audio_embedding.",))
    return _collect(task, recipe, open_inputs(files), states, frames_only)


def search(run: Source, query: Source, data: Source, top: int = 10, **overrides: Any) -> Results:
    """What `tvlt-fast search` does. `query` is a file with sound, or for a model that reads text, the text."""
    recipe, task = trained(run, **overrides)
    ranker = task.ranker
    if ranker is None:
        raise WeightsError(f"{run} was not trained for matching; search needs a pretrain, retrieval or vatt run")
    if task.needs.text_columns:
        waveform, clip = torch.zeros(0), ClipInfo(0, 0, 0, text=str(query))
    else:
        waveform = load_central_waveform(query, recipe.clips.window_seconds)
        clip = ClipInfo(0, 0, len(waveform))
    frame = torch.zeros(1, 1, 3, recipe.clips.frame_height, recipe.clips.frame_width, dtype=torch.uint8)  # never read

    def scores(rows: Rows) -> Iterable[tuple[ClipInfo, Record]]:
        queries = ranker.queries(Batch([clip], frame, [1], waveform[None]).to(rows.ranks.device))
        if not len(queries[0]):
            raise DataError("the query is empty")
        for batch in rows.clips():
            found = torch.cat([ranker.relevance(each, queries, 1) for each in ranker.candidates(batch)]).tolist()
            yield from ((each, {"score": score}) for each, score in zip(batch.clips, found, strict=True))

    results = _collect(task, recipe, [open_source(data)], scores, frames_only=True)
    return dataclasses.replace(results, rows=sorted(results.rows, key=lambda row: -row["score"])[:top])


def reconstruct(source: Source, file: Source, **overrides: Any) -> Tensor:
    """What `tvlt-fast reconstruct` draws, for the file's central window: uint8 [3, height, width]."""
    recipe, task = _any_weights(source, overrides)
    if not isinstance(recipe.task, PretrainSettings) or not _has_trained_decoder(source, task):
        raise WeightsError(f"{source} has no trained decoder; reconstruct needs pretrained TVLT or MAE weights")
    frames_only = _leaves_out_sound(source, task, ("audio_embedding.", "decoder."))
    rows = Rows(task, recipe, open_inputs(file)[0], Ranks(pick_device(recipe.training.device)), frames_only)
    with inferring(task, recipe, rows.ranks.device):
        if (batch := next(rows.clips(), None)) is None:
            raise DataError(": ".join(rows.skipped[0]))
        return MaskedAutoencoding(task.model, recipe.task).draw(batch)


def _has_trained_decoder(source: Source, task: Task) -> bool:
    """For the frames, at least."""
    missing = [name for name in task.model.load_report.missing if name.startswith("decoder.") and "audio" not in name]
    was_idle = weights.read(source).document.get("recipe", {}).get("reconstruction_weight") == 0
    return task.model.decoder is not None and not was_idle and not any(map(_is_learned, missing))


def _is_learned(name: str) -> bool:
    """Image weights lack only the embeddings of time and modality, which start near zero."""
    return name.startswith("decoder.transformer") or name.endswith(("weight", "bias"))


def _leaves_out_sound(source: Source, task: Task, parts: tuple[str, ...]) -> bool:
    """Whether these parts lack their audio tensors, as in ImageNet MAE. Sound would then come out as noise."""
    lacks = any(name.startswith(parts) and "audio" in name for name in task.model.load_report.missing)
    if lacks:
        logger.warning("%s was not trained on sound, so only the frames are used", source)
    return lacks


def _any_weights(source: Source, overrides: dict[str, Any]) -> tuple[Recipe, Task]:
    """Other people's weights are taken as the pretrain recipe's. What they lack is drawn from a fixed seed."""
    if "recipe" in weights.read(source).document or "recipe" in overrides:
        return trained(source, **overrides)
    recipe = Recipe.load("pretrain", reconstruction_weight=0, **overrides)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return recipe, recipe.load_task(os.fspath(source))


def _collect(
    task: Task,
    recipe: Recipe,
    manifests: Iterable[Manifest],
    answers: Callable[[Rows], Iterable[tuple[ClipInfo, Record]]],
    frames_only: bool = False,
) -> Results:
    results, ranks = Results([], []), Ranks(pick_device(recipe.training.device))
    with inferring(task, recipe, ranks.device):
        for manifest in manifests:
            rows = Rows(task, recipe, manifest, ranks, frames_only)
            results.rows.extend(manifest.describe(clip.row) | answer for clip, answer in answers(rows))
            results.skipped.extend(rows.skipped)
    return results
