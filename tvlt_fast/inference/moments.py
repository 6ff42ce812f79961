"""From scored windows to the moments that `search` lists."""

import collections
from collections.abc import Iterable

from .results import Record

TOUCHING = 1e-3  # seconds by which two moments may overlap through rounding


def best_moments(windows: Iterable[Record], top: int, per_file: int) -> list[Record]:
    """Non-maximum suppression: a window that overlaps a better one of its file shows the same moment."""
    moments: list[Record] = []
    by_file: dict[str, list[Record]] = collections.defaultdict(list)
    for window in sorted(windows, key=lambda window: -window["score"]):
        better = by_file[window["file"]]
        if len(better) < per_file and not any(_overlap(window, moment) for moment in better):
            better.append(window)
            moments.append(window)
            if len(moments) == top:
                break
    return moments


def _overlap(one: Record, other: Record) -> bool:
    is_same = (one["start"], one["end"]) == (other["start"], other["end"])  # as two rows of one image are
    return is_same or min(one["end"], other["end"]) - max(one["start"], other["start"]) > TOUCHING


def without(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}
