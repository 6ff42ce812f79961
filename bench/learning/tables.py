"""The benchmark's tables, and their rows as plain tensors for the baselines."""

import csv
import dataclasses
import functools
import statistics
from pathlib import Path

from torch import Tensor

import tvlt_fast
import tvlt_kernels

Row = dict[str, str]
PATH_COLUMNS = ("video", "image", "audio")


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path

    def rows(self, split: str | None = None) -> list[Row]:
        """Return the rows of one split, or all, with absolute paths."""
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if split in (None, row.get("split"))]
        folder = self.path.absolute().parent
        return [row | {name: str(folder / row[name]) for name in PATH_COLUMNS if name in row} for row in rows]


def write_table(path: Path, rows: list[Row]) -> Table:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return Table(path)


def frames_of(row: Row, count: int = 1) -> Tensor:
    """Return uint8 [count, 3, 224, 224]."""
    return _clip(row.get("video") or row["image"], row.get("start"), row.get("end"), count).frames


def mel_of(row: Row) -> Tensor:
    """Return [frames, 128]."""
    if "audio" in row:
        return _mel_of_file(row["audio"])
    waveform = _clip(row["video"], row.get("start"), row.get("end"), 1).waveform
    return tvlt_kernels.log_mel(waveform[None])[0][0]


@functools.cache
def _mel_of_file(path: str) -> Tensor:
    return tvlt_kernels.log_mel(tvlt_fast.load_waveform(path)[None])[0][0]


def _clip(path: str, start: str | None, end: str | None, frames: int) -> tvlt_fast.Clip:
    return tvlt_fast.load_clip(path, float(start or 0), float(end) if end else None, num_frames=frames)


def labels_of(rows: list[Row]) -> list[str]:
    return [row["label"] for row in rows]


def same_label(rows: list[Row], others: Tensor) -> float:
    """Return the share of the rows whose label is that of the row which `others` names."""
    labels = labels_of(rows)
    return statistics.fmean(labels[other] == label for label, other in zip(labels, others, strict=True))
