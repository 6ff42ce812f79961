"""A vector for each file, or for each of its windows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo, Needs
from ..data.sources.source import open_inputs
from ..errors import SettingError
from ..models.patches import count_audio_patches, count_frame_patches
from ..models.tvlt import Tvlt
from ..outputs import check_output
from ..tasks.inputs import embed_clips
from ..tasks.supervised.scheme import needs_for
from .loading import Loaded, Source, Weights, load
from .result_files import input_files, write_results
from .results import Job, Record, Report, Results, window_reading
from .rows import Progress, Rows

POOLS = ("cls", "mean", "video", "audio")
MODALITIES = ("both", "video", "audio")


def embed(
    source: Weights,
    files: Source | Sequence[Source],
    *,
    windows: bool = False,
    stride: float | None = None,
    pool: str | None = None,
    modality: str | None = None,
    out: Source | None = None,
    overwrite: bool = False,
    report: Report | None = None,
    progress: Progress | None = None,
    **overrides: Any,
) -> Results:
    """Embed each of `files`, as `tvlt-fast embed` does. A row has `start`, `end` and `embedding`, a float32 array.

    That is the mean over the file's windows; or with `windows`, each window has a row. A window's is what the
    model's classifier reads, which is usually the state of [CLS]. `pool` asks for that state, or for the mean of all
    the tokens, of the video's or of the audio's.
    `out`, which may also be .npz or .npy, and `report` are as in `predict`.
    """
    if pool not in (None, *POOLS):
        raise SettingError(f"pool must be one of {', '.join(POOLS)}, not {pool!r}")
    if modality not in (None, *MODALITIES):
        raise SettingError(f"modality must be one of {', '.join(MODALITIES)}, not {modality!r}")
    reading = window_reading(windows, stride, progress)
    path = out and check_output(out, (".npz", ".npy", ".jsonl"), overwrite, input_files(source, files))
    if path and windows and path.suffix == ".npy":
        raise SettingError("a .npy file has no room for the windows' files and times; write a .npz")
    loaded = load(source, overrides, encoder_only=True)
    model = loaded.task.model
    is_listening_tvlt = isinstance(model, Tvlt) and model.reads_sound
    if pool not in (None, "cls") and not is_listening_tvlt:
        raise SettingError("only a TVLT that reads sound pools its tokens")
    needs = _needs(loaded, pool, modality)
    needs = dataclasses.replace(needs, frames_required=not is_listening_tvlt or pool == "video")
    reading = dataclasses.replace(reading, needs=needs)

    def vectors_of(batch: Batch) -> Tensor:
        if pool is None or (pool == "cls" and getattr(model.config, "pooling", "cls") == "cls"):
            return embed_clips(model, batch)
        return _pooled(model, batch, pool)

    def answers(rows: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        for clip, vector in rows.averaged(vectors_of):
            yield clip, {"embedding": vector.numpy()}

    job = Job(loaded, open_inputs(files), answers, reading, with_times=True)
    return write_results(job, ["embed", pool], path, overwrite) if path else job.collect(report)


def _needs(loaded: Loaded, pool: str | None, modality: str | None) -> Needs:
    """Decide what to read. A file that has none of the tokens to be pooled counts as unreadable."""
    needs = loaded.task.needs if modality is None else needs_for(loaded.task.model, modality)
    if needs.sound and loaded.lacks_sound(("audio_embedding.",)):
        needs = Needs(sound=False, frames=needs.frames)
    if not needs.sound and (pool == "audio" or not needs.frames):
        raise SettingError(f"{loaded.name} is run without sound here, so it has no audio tokens")
    if not needs.frames and pool == "video":
        raise SettingError(f"{loaded.name} is run without frames here, so it has no video tokens")
    return dataclasses.replace(needs, sound_required=True) if pool == "audio" else needs


def _pooled(model: Tvlt, batch: Batch, pool: str) -> Tensor:
    features = model.encode(batch.video, batch.mel(), batch.mel_lengths, batch.frame_counts)
    if pool == "cls":
        return features.cls
    grids = {"video": features.video, "audio": features.audio}
    counts = {
        "video": count_frame_patches(batch.video) * torch.tensor(batch.frame_counts),
        "audio": count_audio_patches(torch.tensor(batch.mel_lengths), model.config.audio_patch_size),
    }
    total = torch.zeros_like(features.cls, dtype=torch.float32)
    count = torch.zeros(len(batch.clips))
    for name, grid in grids.items():
        if pool in (name, "mean") and grid is not None:
            total += grid.flatten(1, -2).sum(1, dtype=torch.float32)  # cells past a clip's end are zeros
            count += counts[name]
    return total / ops.to_device(count[:, None], total.device)
