"""What `predict`, `embed` and `search` share: going through new files, and saying which clip each answer is about."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from ..batch import ClipInfo
from ..data.sources.manifest import Manifest
from ..errors import SettingError
from ..ranks import Ranks
from .loading import Loaded, inferring
from .rows import Progress, Reading, Rows

MIN_STRIDE = 0.01  # seconds
TIME_DIGITS = 6  # finer than a sample

Record = dict[str, Any]
Answers = Callable[[Rows], Iterable[tuple[ClipInfo, Record]]]


@dataclasses.dataclass(frozen=True)
class Results:
    rows: list[Record]  # each starts with its file
    skipped: list[tuple[str, str]]  # each row or window that could not be read: its file, and why


def window_reading(windows: bool, stride: float | None, progress: Progress | None) -> Reading:
    if stride is not None and not windows:
        raise SettingError("a stride is the step between windows, so it needs --windows")
    if stride is not None and not MIN_STRIDE <= stride < math.inf:
        raise SettingError(f"stride must be {MIN_STRIDE} seconds or more, not {stride}")
    return Reading(each_window=windows, stride=stride, spread=True, progress=progress)


def collect(loaded: Loaded, manifests: list[Manifest], answers: Answers, reading: Reading, with_times: bool) -> Results:
    """In the order of the manifests' rows, and then of time."""
    results = Results([], [])
    names_clash = _names_clash(manifests)
    with inferring(loaded.task.model, loaded.recipe, loaded.device):
        for manifest in manifests:
            rows = Rows(loaded.task, loaded.recipe, manifest, Ranks(loaded.device), reading)
            describe = functools.cache(manifest.describe)
            for clip, answer in sorted(answers(rows), key=lambda pair: (pair[0].row, pair[0].window)):
                times = _times(manifest, clip) if with_times else {}
                record = describe(clip.row) | times | answer
                if names_clash:
                    record["file"] = str(manifest.root / record["file"])
                results.rows.append(record)
            results.skipped.extend(rows.skipped)
    return results


def _names_clash(manifests: list[Manifest]) -> bool:
    """Whether one name stands for two files, as each folder and each manifest names its own from itself."""
    if len(manifests) == 1:
        return False
    paths = {(name, manifest.root / name) for manifest in manifests for name in manifest.sources.unique().to_pylist()}
    return len({name for name, _path in paths}) < len(paths)


def _times(manifest: Manifest, clip: ClipInfo) -> Record:
    """In the source video, for prepared shards too."""
    start, end = (round(manifest.source_time(clip.row, time), TIME_DIGITS) for time in clip.window)
    return {"start": start, "end": end}
