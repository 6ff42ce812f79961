"""What `predict`, `embed` and `search` share: going through new files, and saying which clip each answer is about."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..batch import ClipInfo
from ..data.sources.manifest import Manifest
from ..errors import SettingError
from ..ranks import Ranks
from .loading import Loaded, inferring
from .rows import Progress, Reading, Rows, Skip
from .speed import SlowJobHint

MIN_STRIDE = 0.01  # seconds
TIME_DIGITS = 6  # finer than a sample

Record = dict[str, Any]
Report = Callable[[list[Record]], None]


@dataclasses.dataclass(frozen=True)
class Results:
    rows: list[Record]  # each starts with its file; empty if they went to `out` or to `report`
    skipped: list[Skip]  # each row or window that could not be read: its file, and why
    out: Path | None = None  # the file that was written


@dataclasses.dataclass(frozen=True)
class Finished:
    """All that came of one row of the inputs."""

    place: int  # counted through all the manifests
    rows: list[Record]  # in order of time
    is_whole: bool  # nothing of it was skipped


def window_reading(windows: bool, stride: float | None, progress: Progress | None) -> Reading:
    if stride is not None and not windows:
        raise SettingError("a stride is the step between windows, so it needs --windows")
    if stride is not None and not MIN_STRIDE <= stride < math.inf:
        raise SettingError(f"stride must be {MIN_STRIDE} seconds or more, not {stride}")
    return Reading(each_window=windows, stride=stride, new_files=True, progress=progress)


@dataclasses.dataclass
class Job:
    """A model's answers for every row of some manifests."""

    loaded: Loaded
    manifests: list[Manifest]
    answers: Callable[[Rows], Iterable[tuple[ClipInfo, Record]]]
    reading: Reading
    with_times: bool  # give each answer the `start` and `end` of what it is about

    def __post_init__(self) -> None:
        self._names_clash = _names_clash(self.manifests)
        self._hint = SlowJobHint(self.loaded.task.model, self.loaded.recipe.training.precision, self.loaded.device)

    def describe(self, manifest: Manifest, row: int) -> Record:
        record = manifest.describe(row)
        if self._names_clash:
            record["file"] = manifest.path_of(record["file"])
        return record

    def run(self, take: Callable[[list[Finished]], None], done: Container[int] = ()) -> list[Skip]:
        """Answer for all but the `done` places. After each batch, `take` gets the rows that it has finished."""
        skipped = []
        first = 0
        with inferring(self.loaded.task.model, self.loaded.recipe, self.loaded.device):
            for manifest in self.manifests:
                places = np.arange(first, first + len(manifest))
                first += len(manifest)
                is_wanted = np.array([place not in done for place in places.tolist()])
                if is_wanted.any():
                    skipped += self._run_manifest(manifest.select(is_wanted), places[is_wanted].tolist(), take)
        return skipped

    def _run_manifest(
        self, manifest: Manifest, places: list[int], take: Callable[[list[Finished]], None]
    ) -> list[Skip]:
        answered: dict[int, list[tuple[ClipInfo, Record]]] = collections.defaultdict(list)
        failures_seen = 0

        def hand_over() -> None:
            nonlocal failures_seen
            failed = list(itertools.islice(reversed(rows.failures), len(rows.failures) - failures_seen))
            failures_seen = len(rows.failures)
            finished = [
                Finished(places[row], self._records(manifest, row, answered[row]), row not in rows.failures)
                for row in sorted({*answered, *failed})
            ]
            answered.clear()
            take(finished)

        def after_batch(done: int, remaining: int) -> None:
            hand_over()
            self._hint.check()
            if self.reading.progress:
                self.reading.progress(done, remaining)

        reading = dataclasses.replace(self.reading, progress=after_batch)
        rows = Rows(self.loaded.task, self.loaded.recipe, manifest, Ranks(self.loaded.device), reading)
        for clip, answer in self.answers(rows):
            answered[clip.row].append((clip, answer))
        hand_over()
        return rows.skipped

    def _records(self, manifest: Manifest, row: int, answers: list[tuple[ClipInfo, Record]]) -> list[Record]:
        described = self.describe(manifest, row)
        return [described | (_times(manifest, clip) if self.with_times else {}) | answer for clip, answer in answers]

    def collect(self, report: Report | None = None) -> Results:
        """Give the rows in the order of the inputs: to `report` as they come, or else all together."""
        kept: list[Record] = []
        report = report or kept.extend
        waiting: dict[int, list[Record]] = {}  # for an earlier input, which is longer
        next_place = 0

        def take(finished: list[Finished]) -> None:
            nonlocal next_place
            waiting.update((one.place, one.rows) for one in finished)
            ready = []
            while next_place in waiting:
                ready += waiting.pop(next_place)
                next_place += 1
            report(ready)

        try:
            return Results(kept, self.run(take))
        finally:  # after Ctrl-C too
            report([record for place in sorted(waiting) for record in waiting[place]])


def _names_clash(manifests: list[Manifest]) -> bool:
    """Whether one name stands for two files, as each folder and each manifest names its own from itself."""
    if len(manifests) == 1:
        return False
    paths = {(name, manifest.root / name) for manifest in manifests for name in manifest.sources.unique().to_pylist()}
    return len({name for name, _path in paths}) < len(paths)


def _times(manifest: Manifest, clip: ClipInfo) -> Record:
    """The window's start and end in the source video, for prepared shards too."""
    start, end = (round(manifest.source_time(clip.row, time), TIME_DIGITS) for time in clip.window)
    return {"start": start, "end": end}
