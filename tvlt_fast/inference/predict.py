"""A trained task's answers for new files, whole or window by window."""

import heapq
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ..batch import ClipInfo
from ..data.sources.source import open_inputs
from ..errors import SettingError, TvltError
from ..outputs import check_output
from .loading import Source, Weights, load
from .result_files import input_files, write_results
from .results import Job, Record, Report, Results, window_reading
from .rows import Progress, Rows

TOP_CLASSES = 3


def predict(
    run: Weights,
    files: Source | Sequence[Source],
    audio: Source | None = None,
    text: str | None = None,
    choices: Sequence[str] = (),
    *,
    windows: bool = False,
    stride: float | None = None,
    top: int = TOP_CLASSES,
    out: Source | None = None,
    overwrite: bool = False,
    report: Report | None = None,
    progress: Progress | None = None,
    **overrides: Any,
) -> Results:
    """Answer for each of `files`, as `tvlt-fast predict` does.

    `audio`, `text` and `choices` go with every file, as a question does. With `windows`, each window has a row, with
    its `start` and `end`. A classifier's rows list their `top` classes. The rows are returned, unless they go as they
    come to `out`, a .jsonl file that resumes, or else to `report`, a function that takes a list of them.
    """
    if top < 1:
        raise SettingError(f"top must be 1 or more, not {top}")
    reading = window_reading(windows, stride, progress)
    path = out and check_output(out, (".jsonl",), overwrite, input_files(run, files))
    loaded = load(run, overrides)
    if choices and loaded.recipe.task_name != "choice":
        raise SettingError(f"{loaded.name} was not trained for multiple choice, so it takes no --choice")
    needs = loaded.task.needs
    if text is not None and needs.sound and not (needs.text_columns or choices):
        raise TvltError("this model listens and does not read: give --audio, not --text")
    cells = {
        "audio": audio and os.path.abspath(audio),
        "text": None if choices else text,
        "question": text,
        "choices": list(choices),
    }
    manifests = open_inputs(files, {name: value for name, value in cells.items() if value})

    def answers(rows: Rows) -> Iterator[tuple[ClipInfo, Record]]:
        for clip, answer in loaded.task.predict(rows):
            yield clip, _with_top_classes(answer, top)

    job = Job(loaded, manifests, answers, reading, with_times=windows)
    return write_results(job, ["predict", top], path, overwrite) if path else job.collect(report)


def _with_top_classes(answer: Record, count: int) -> Record:
    """Keep the likeliest classes in place of all the probabilities, of which there may be thousands."""
    answer = dict(answer)
    probabilities = answer.pop("probabilities", None)
    if probabilities is not None:
        best = heapq.nlargest(count, probabilities, key=probabilities.get)
        answer["top"] = [{"label": label, "probability": probabilities[label]} for label in best]
    return answer
