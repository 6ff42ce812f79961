"""Which patches of the frames and of the spectrogram a classifier's answer rests on.

The heat is integrated gradients (Sundararajan et al., arXiv:1703.01365), from grey frames and silence to the clip.
The gradient at the clip alone would not do: a confident model's is nearly zero on the very cue that convinced it.
"""

import dataclasses
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch, ClipInfo
from ..data.sources.manifest import Manifest
from ..data.sources.source import open_inputs
from ..errors import DataError, SettingError, WeightsError
from ..models.merging import unmerged
from ..models.patches import Patches
from ..models.tvlt import Planner, Tvlt
from ..ranks import Ranks
from ..tasks.inputs import language_of, own_patches
from ..tasks.supervised.classify import ClassLabels, MultiLabels
from ..tasks.supervised.scheme import LabelEvaluator, LabelScheme
from ..tasks.supervised.sentiment import SentimentLabels
from .loading import Loaded, Source, Weights, inferring, load
from .results import Record
from .rows import Reading, Rows, mean_by_duration

STEPS = 16  # each is a forward and a backward pass
BLANK = {"video": 0.0, "audio": -1.0}  # grey, and silence


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Heat is positive where a patch speaks for `label`. A modality that the model did not read is None."""

    file: str
    answer: Record  # for the whole file, as `predict` gives it
    label: str  # that is explained
    start: float  # of the window that speaks most for it, in seconds
    end: float
    frames: Tensor | None  # uint8 [frames, 3, height, width]
    video_heat: Tensor | None  # [frames, height / 16, width / 16]
    mel: Tensor | None  # [Mel frames, 128]
    audio_heat: Tensor | None  # [time steps, frequency patches]


def explain(
    run: Weights,
    file: Source,
    audio: Source | None = None,
    text: str | None = None,
    *,
    label: str | None = None,
    **overrides: Any,
) -> Explanation:
    """Find what a TVLT classifier's answer for one file rests on, or else what speaks for another `label`."""
    cells = {"audio": audio and os.path.abspath(audio), "text": text, "question": text}
    (manifest,) = open_inputs(file, {name: value for name, value in cells.items() if value})
    if len(manifest) != 1:
        raise DataError(f"an explanation is of one clip, and {os.fspath(file)} has {len(manifest)}")
    loaded = load(run, overrides)
    model = loaded.task.model
    evaluator = loaded.task.evaluator
    if not (isinstance(model, Tvlt) and model.classifier is not None and isinstance(evaluator, LabelEvaluator)):
        raise WeightsError(f"only a TVLT classifier's answers can be explained, and {loaded.name} is not one")
    if label is not None and label not in model.labels:
        raise SettingError(f"{label!r} is not one of the model's labels, such as {', '.join(model.labels[:8])}")

    with inferring(model, loaded.recipe, loaded.device):
        rows = _windows(loaded, manifest)
        windows = list(rows.averaged(evaluator.logits))
        if rows.skipped:
            raise DataError(": ".join(rows.skipped[0]))
        whole, logits = mean_by_duration(windows)
        answer = evaluator.scheme.answer(logits, whole.cells)
        label, direction = _score_of(evaluator.scheme, list(model.labels), logits, label)
        strongest, _logits = max(windows, key=lambda window: float(window[1] @ direction))
        batch = _batch_of(strongest, _windows(loaded, manifest))

    training = loaded.recipe.training
    if training.precision == "int8":  # which has no gradients
        training = dataclasses.replace(training, precision="auto")
    with inferring(model, dataclasses.replace(loaded.recipe, training=training), loaded.device), torch.enable_grad():
        heat = _heat_of_patches(model, batch, direction)

    frames = video_heat = mel = audio_heat = None
    if "video" in heat:
        frames, video_heat = batch.video[0].cpu(), heat["video"]
    if "audio" in heat:
        mel, audio_heat = batch.mel()[0, : batch.mel_lengths[0]].cpu(), heat["audio"][0]
    start, end = (manifest.source_time(0, time) for time in strongest.window)
    return Explanation(manifest.describe(0)["file"], answer, label, start, end, frames, video_heat, mel, audio_heat)


def _windows(loaded: Loaded, manifest: Manifest) -> Rows:
    return Rows(loaded.task, loaded.recipe, manifest, Ranks(loaded.device), Reading(each_window=True, new_files=True))


def _batch_of(wanted: ClipInfo, rows: Rows) -> Batch:
    """Read the file again for one of its windows, as those of a long file would not all fit in memory."""
    found: list[Batch] = []

    def keep_wanted(batch: Batch) -> Tensor:
        found.extend(batch.subset([place]) for place, clip in enumerate(batch.clips) if clip.window == wanted.window)
        return torch.zeros(len(batch.clips))

    list(rows.averaged(keep_wanted))
    return found[0]


def _score_of(scheme: LabelScheme, labels: list[str], logits: Tensor, label: str | None) -> tuple[str, Tensor]:
    """Name what is explained, and give the weights on the logits that make its score."""
    if isinstance(scheme, SentimentLabels):
        return scheme.answer(logits, {})["label"], torch.where(logits >= 0, 1.0, -1.0)
    place = int(logits.argmax()) if label is None else labels.index(label)
    direction = torch.zeros_like(logits)
    direction[place] = 1
    if isinstance(scheme, ClassLabels) and not isinstance(scheme, MultiLabels):
        direction -= direction.mean()  # a softmax ignores what raises all classes alike
    return labels[place], direction


def _heat_of_patches(model: Tvlt, batch: Batch, direction: Tensor) -> dict[str, Tensor]:
    """Return the heat of the one clip's "video" and "audio", [time steps, rows, columns], if it has them."""
    planner = Planner(model.config, batch.video.device)
    language = language_of(model, batch)
    both = {"video": unmerged(own_patches(model, batch)), "audio": language}
    given = {name: patches for name, patches in both.items() if isinstance(patches, Patches) and patches.counts.any()}
    clip = {name: _in_unit_range(patches.source) for name, patches in given.items()}
    sums = {name: torch.zeros_like(values) for name, values in clip.items()}
    for step in range(STEPS):
        share = (step + 0.5) / STEPS
        faded = {name: (BLANK[name] + share * (values - BLANK[name])).requires_grad_() for name, values in clip.items()}
        inputs = {name: dataclasses.replace(given[name], source=values) for name, values in faded.items()}
        logits: Any = model(plan=planner.summary("classify", inputs.get("audio", language), inputs.get("video")))
        gradients = torch.autograd.grad(logits[0].float().cpu() @ direction, list(faded.values()))
        for name, gradient in zip(faded, gradients, strict=True):
            sums[name] += gradient
    heat = {}
    for name, values in clip.items():
        by_pixel = (sums[name] / STEPS * (values - BLANK[name]))[0].sum(1)
        heat[name] = F.avg_pool2d(by_pixel, given[name].size, ceil_mode=True, divisor_override=1).cpu()
    return heat


def _in_unit_range(source: Tensor) -> Tensor:
    return source / 127.5 - 1 if source.dtype == torch.uint8 else source.float()
