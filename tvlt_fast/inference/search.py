"""The moments of a collection that match a query best: from its index, or by running the model on every window."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import outputs
from ..batch import Batch, ClipInfo
from ..data.sources.listing import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from ..data.sources.source import open_source
from ..errors import DataError, SettingError, WeightsError
from ..media.clip import load_central_waveform
from ..models.weights import storage
from .library import store
from .library.query import Hits, Index
from .loading import Loaded, Source, Weights, inferring, load
from .moments import best_moments, without
from .result_files import file_stamp, input_files
from .results import Job, Record, window_reading
from .rows import FRAMES_ONLY, Progress, Rows
from .windows import read_windows, window_table

THUMBNAIL = {"num_frames": 1, "middle_frames": True, "letterbox": True, "frame_height": 180, "frame_width": 240}


def search(
    run: Weights,
    query: Source,
    data: Source,
    top: int = 10,
    *,
    rerank: int | None = None,
    by: str | None = None,
    find: str = "video",
    per_file: int | None = None,
    stride: float | None = None,
    picture: Source | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **overrides: Any,
) -> Hits:
    """List the `top` best moments that do not overlap, at most `per_file` of one file, as `tvlt-fast search` does.

    If `data` is an index, see `Index.search`; the last one used stays open, with its model. Any other source has
    every window's frames scored against the query, which is a file with sound, or for a model that reads, a text.
    `picture` is a .png file to draw the hits in.
    """
    is_index = store.is_index(Path(data).expanduser())
    inputs = _inputs(run, query, None if is_index else data)
    png = outputs.check_output(picture, (".png",), overwrite, inputs) if picture else None
    if is_index:
        if stride is not None:
            raise SettingError(f"{data} is an index, whose stride was set when it was made")
        folder = Path(data).expanduser().absolute()
        version = _version_of(run), str(store.read_catalogue(folder)["settings"])  # it may have been made anew
        opened = _open_index(run if isinstance(run, nn.Module) else os.fspath(run), version, folder, **overrides)
        loaded = opened.loaded
        hits = opened.search(query, top, rerank=rerank, by=by, find=find, per_file=per_file)
    elif rerank is not None or by not in (None, "sound") or find != "video":
        raise SettingError(f"--rerank, --by and --find need an index, and {data} is none; see `tvlt-fast index`")
    else:
        loaded = load(run, overrides)
        hits = _scan(loaded, query, data, top, per_file, stride, progress)
    if png and hits.rows:
        from .pictures import draw_hits, save_figure  # matplotlib is slow to import

        assert hits.windows is not None
        outputs.check_output(png, (), overwrite, (hits.windows.segment(row).video for row in range(len(hits.rows))))
        save_figure(draw_hits(hits.rows, _thumbnails(loaded, hits)), png, overwrite)
    return hits


def _inputs(run: Weights, query: Source, data: Source | None) -> Iterator[Source]:
    yield query
    yield from input_files(run, [] if data is None else [data])


@functools.lru_cache(maxsize=1)
def _open_index(run: Weights, _version: tuple, folder: Path, **overrides: Any) -> Index:
    return Index(run, folder, **overrides)


def _version_of(run: Weights) -> tuple:
    """Return a value that changes when the weights do."""
    if isinstance(run, nn.Module):
        return tuple((weight.data_ptr(), weight._version) for weight in run.parameters())
    path = Path(run).expanduser().resolve()
    return path, *(file_stamp(str(path / name)) for name in ("", storage.TENSOR_FILE, storage.CHECKPOINTS))


def _scan(
    loaded: Loaded,
    query: Source,
    data: Source,
    top: int,
    per_file: int | None,
    stride: float | None,
    progress: Progress | None,
) -> Hits:
    if top < 1 or (per_file is not None and per_file < 1):
        raise SettingError("top and per_file must be 1 or more")
    reading = dataclasses.replace(window_reading(True, stride, progress), needs=FRAMES_ONLY)
    ranker = loaded.task.ranker
    if ranker is None:
        raise WeightsError(
            f"{loaded.name} was not trained for matching; search needs a pretrain, retrieval or vatt run, or an index"
        )
    query_batch = _as_batch(query, loaded)

    def scores(rows: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        (tokens,) = ranker.queries(query_batch.to(loaded.device))
        if not len(tokens):
            raise DataError("the query is empty")
        for clip, score in rows.averaged(lambda batch: ranker.search(tokens, batch)):
            yield clip, {"score": score.item(), "row": clip.row, "window": clip.window}

    manifest = open_source(data)
    results = Job(loaded, [manifest], scores, reading, with_times=True).collect()
    moments = best_moments(results.rows, top, per_file or top)
    table = window_table(manifest, [moment["row"] for moment in moments], [moment["window"] for moment in moments])
    rows = [without(moment, "row", "window") for moment in moments]
    return Hits(rows, results.skipped, windows=dataclasses.replace(manifest, table=table))


def _as_batch(query: Source, loaded: Loaded) -> Batch:
    settings = loaded.recipe.clips
    if loaded.task.needs.text_columns:
        if str(query).lower().endswith(AUDIO_SUFFIXES + VIDEO_SUFFIXES) and os.path.isfile(query):
            raise SettingError(f"{loaded.name} reads its query and does not listen to it: give text, not {query}")
        waveform = torch.zeros(0)
        clip = ClipInfo(0, 0, 0, text=str(query))
    else:
        waveform = load_central_waveform(query, settings.window_seconds)
        clip = ClipInfo(0, 0, len(waveform))
    unread_frame = torch.zeros(1, 1, 3, settings.frame_height, settings.frame_width, dtype=torch.uint8)
    return Batch([clip], unread_frame, [1], waveform[None])


def _thumbnails(loaded: Loaded, hits: Hits) -> list[Tensor | None]:
    """Read the middle frame of each hit, as uint8 [3, height, width]. A sound, or a file that is away, has none."""
    assert hits.windows is not None
    clips = loaded.recipe.clips
    if not hits.windows.is_prepared:  # shards have frames of one size only
        clips = dataclasses.replace(clips, **THUMBNAIL)  # type: ignore[arg-type]

    def middle_frames(batch: Batch) -> Tensor:
        return torch.stack([video[count // 2] for video, count in zip(batch.video, batch.frame_counts, strict=True)])

    with inferring(loaded.task.model, loaded.recipe, loaded.device):
        frames, _skipped = read_windows(loaded, hits.windows, FRAMES_ONLY, middle_frames, clips)
    shape = 3, clips.frame_height, clips.frame_width
    return [_without_bars(frames[row].view(shape).byte()) if row in frames else None for row in range(len(hits.rows))]


def _without_bars(frame: Tensor) -> Tensor:
    """Cut off the black that letterboxing puts below a frame or to its right."""
    lit = frame.any(0).nonzero()
    return frame[:, : int(lit[:, 0].max()) + 1, : int(lit[:, 1].max()) + 1] if len(lit) else frame
