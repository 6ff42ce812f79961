"""Pictures of results, as matplotlib figures. No window opens, and matplotlib's own settings stay as they are."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator
from torch import Tensor

from .. import outputs
from ..errors import DataError
from ..tasks.supervised.class_metrics import MAX_DENSE_CLASSES
from .evaluate import Scores
from .fonts import Lettering
from .results import Record

MAX_FILES = 16
MAX_HITS = 100
HITS_IN_A_ROW = 5
MAX_LANES = 12  # classes in a file's timeline
MAX_NAMED_CLASSES = 60  # beyond which a confusion matrix has numbers on its axes
MAX_COUNTED_CLASSES = 20  # beyond which its cells are too small for their counts
MAX_NAME = 40  # characters
TICK_SECONDS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10_800)


def save_figure(figure: Figure, path: Path, overwrite: bool) -> None:
    with outputs.writing(path, overwrite) as file:
        figure.savefig(file, format="png", dpi=100)


def draw_hits(rows: Sequence[Record], frames: Sequence[Tensor | None]) -> Figure:
    """Draw the first rows of `search` in order, each as a frame over its file, its times and its score."""
    rows = rows[:MAX_HITS]
    columns = min(len(rows), HITS_IN_A_ROW)
    lines = math.ceil(len(rows) / columns)
    figure = Figure((2.5 * columns, 2.4 * lines), layout="constrained")
    names = [shortened(row["file"], 28) for row in rows]
    lettering = Lettering(names)
    for place, (row, name, frame) in enumerate(zip(rows, names, frames, strict=False), 1):
        axes = figure.add_subplot(lines, columns, place, xticks=[], yticks=[])
        if frame is None:
            axes.text(0.5, 0.5, "no picture", ha="center", va="center", color="grey")
        else:
            axes.imshow(frame.permute(1, 2, 0).numpy())
        score = "no score" if row["score"] is None else f"score {row['score']:.3f}"
        caption = f"{place}. {lettering.shown(name)}\n{clock(row['start'])} to {clock(row['end'])}, {score}"
        axes.set_xlabel(caption, fontsize="small", **lettering.style)
    return figure


def draw_timeline(rows: Sequence[Record]) -> Figure:
    """Draw the rows of `predict(..., windows=True)`: a panel for each file, and a lane for each class or score."""
    by_file: dict[str, list[Record]] = {}
    for row in rows:
        if row.get("end") is not None and row["end"] > row["start"]:  # an image has no time
            by_file.setdefault(row["file"], []).append(row)
    if not by_file:
        raise DataError("a timeline needs the windows of a video, and there are none")
    check_timeline_holds(len(by_file))
    panels = {file: _lanes(windows) for file, windows in by_file.items()}
    heights = [0.8 + 0.3 * len(lanes) for lanes in panels.values()]  # inches
    figure = Figure((9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    titles = [shortened(file, 2 * MAX_NAME) for file in panels]
    lettering = Lettering([*titles, *(shortened(name) for lanes in panels.values() for name in lanes)])
    for axes, title, (file, lanes) in zip(grid[:, 0], titles, panels.items(), strict=True):
        _draw_lanes(axes, by_file[file], lanes, lettering)
        axes.set_title(lettering.shown(title), loc="left", fontsize="medium", **lettering.style)
    return figure


def check_timeline_holds(files: int) -> None:
    if files > MAX_FILES:
        raise DataError(f"a timeline holds up to {MAX_FILES} files, not {files}")


def _lanes(windows: list[Record]) -> dict[str, np.ndarray]:
    """Pick the classes that peak highest, or else every number in the rows, each with its value in each window."""
    values = [_values(window) for window in windows]
    names = sorted({name for known in values for name in known})
    lanes = {name: np.array([known.get(name, 0.0) for known in values]) for name in names}
    kept = sorted(names, key=lambda name: -lanes[name].max())[:MAX_LANES]
    return {name: lanes[name] for name in names if name in kept}


def _values(window: Record) -> dict[str, float]:
    if "top" in window:
        return {entry["label"]: entry["probability"] for entry in window["top"]}
    if "answer" in window:
        return {window["answer"]: window["probability" if "probability" in window else "score"]}
    return {name: value for name, value in window.items() if isinstance(value, float) and name not in ("start", "end")}


def _draw_lanes(axes: Axes, windows: list[Record], lanes: dict[str, np.ndarray], lettering: Lettering) -> None:
    """Draw lanes that are full at 1. One with values outside 0 to 1 has its range beside its name."""
    order = np.argsort([window["start"] for window in windows], kind="stable")
    edges = _shown_spans([windows[place] for place in order]).ravel()
    is_wide = np.diff(edges) > 1e-5
    steps = np.append(edges[:-1][is_wide], edges[-1])
    names = []
    for lane, (name, values) in enumerate(lanes.items()):
        low = min(values.min(), 0)
        high = max(values.max(), 1)
        extent = "" if (low, high) == (0, 1) else f" ({low:.1f} to {high:.1f})"
        names.append(lettering.shown(shortened(name)) + extent)
        zero = lane + 0.5 + 0.9 * low / (high - low)  # the axis points down
        tops = np.full(len(edges) - 1, zero)  # between one window and the next there is nothing
        tops[::2] -= 0.9 * values[order] / (high - low)
        # With an outline, a second of an hour still shows.
        axes.stairs(tops[is_wide], steps, baseline=zero, fill=True, facecolor="C0", edgecolor="C0", linewidth=0.7)
    axes.set_yticks(range(len(lanes)), names, **lettering.style)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(len(lanes) - 0.5, -0.5))
    step = next((step for step in TICK_SECONDS if edges[-1] - edges[0] <= 10 * step), TICK_SECONDS[-1])
    axes.xaxis.set_major_locator(MultipleLocator(step))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _place: clock(seconds)))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def _shown_spans(windows: list[Record]) -> np.ndarray:
    """Return each window's drawn start and end. Two that overlap meet in the middle of what they share."""
    spans = np.array([(window["start"], window["end"]) for window in windows])
    for earlier, later in itertools.pairwise(spans):
        if later[0] < earlier[1]:
            earlier[1] = later[0] = (later[0] + min(earlier[1], later[1])) / 2
    return spans


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds, 2), 60)
    hours, minutes = divmod(int(minutes), 60)
    text = f"{seconds:05.2f}".rstrip("0").rstrip(".")
    return f"{hours}:{minutes:02}:{text}" if hours else f"{minutes}:{text}"


def shortened(name: str, limit: int = MAX_NAME) -> str:
    name = " ".join(name.split()).encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


def draw_confusion(scores: Scores) -> Figure:
    """Draw a classifier's confusion matrix from `evaluate`. A cell is shaded by its share of its true class."""
    if scores.confusion is None:
        raise DataError("only a classify run with one label a clip has a confusion matrix")
    labels = [row["label"] for row in scores.per_class]
    if scores.confusion.is_sparse:  # too many classes to draw them all
        occurring = scores.confusion.indices().unique()
        if len(occurring) > MAX_DENSE_CLASSES:
            raise DataError(f"a confusion matrix shows up to {MAX_DENSE_CLASSES} classes, not {len(occurring)}")
        labels = [labels[place] for place in occurring.tolist()]
        counts = scores.confusion.index_select(0, occurring).index_select(1, occurring).to_dense().numpy()
    else:
        counts = scores.confusion.numpy()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    inches = min(3 + 0.3 * len(labels), 14)
    figure = Figure((inches, inches), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(labels) <= MAX_NAMED_CLASSES:
        lettering = Lettering(map(shortened, labels))
        names = [lettering.shown(shortened(label)) for label in labels]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", **lettering.style)
        axes.set_yticks(range(len(names)), names, **lettering.style)
    if len(labels) <= MAX_COUNTED_CLASSES:
        for true, predicted in np.argwhere(counts):
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            axes.text(predicted, true, str(counts[true, predicted]), color=colour, ha="center", va="center")
    return figure
