"""TVQA as it is downloaded: questions, subtitles, a folder of frames for each clip, and perhaps its sound."""

import functools
import math
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import MediaError
from ...media.frame_folder import FrameFolder
from ..sources.listing import AUDIO_SUFFIXES, files_below
from .common import json_lines, table_of

SPLITS = ("train", "val")  # the test split's answers are not published
TABLES = {f"{place}tvqa_{split}.jsonl": split for split in SPLITS for place in ("", "tvqa_qa_release/")}
FRAME_RATE = 3
WINDOW_SECONDS = 98 / FRAME_RATE  # seven segments of 14 frames, as RESERVE's authors take
CHOICES = 5


def read(folder: Path) -> pa.Table:
    frames = _unpacked(folder, "frames_hq")
    if frames is None:
        raise ValueError("it has no folder frames_hq")
    clips = {path.name: path for path in frames.glob("*_frames/*")}
    sounds = _sounds(folder)
    has_subtitles = (folder / "tvqa_subtitles").is_dir()
    duration_of = functools.cache(_duration)
    tables = {split: folder / name for name, split in TABLES.items() if (folder / name).is_file()}
    rows = []
    for split, path in tables.items():
        for entry in json_lines(path):
            name = entry["vid_name"]
            clip = clips.get(name, frames / name)  # one that is missing is reported when it is read
            row = {"video": str(clip.relative_to(folder)), "folder_frame_rate": FRAME_RATE, "split": split}
            row |= {"audio": sounds.get(name)} if sounds else {}
            row |= {"captions": f"tvqa_subtitles/{name}.srt"} if has_subtitles else {}
            rows.append(row | _question(entry, duration_of(clip)))
    return table_of(rows)


def _unpacked(folder: Path, name: str) -> Path | None:
    """At the top, or in the folder that its archive was unpacked into."""
    return next(filter(Path.is_dir, [folder / name, *sorted(folder.glob(f"*/{name}"))]), None)


def _sounds(folder: Path) -> dict[str, str]:
    audios = _unpacked(folder, "audios")
    if audios is None:
        return {}
    below = audios.relative_to(folder)
    return {Path(path).stem: f"{below}/{path}" for path in sorted(files_below(audios, AUDIO_SUFFIXES))}


def _duration(clip: Path) -> float:
    try:
        return FrameFolder(str(clip), FRAME_RATE).duration
    except MediaError:
        return WINDOW_SECONDS


def _question(entry: dict[str, Any], duration: float) -> dict[str, Any]:
    """The window lies around the moment that is asked about, and the question opens with where in it that is."""
    moment = [float(time) for time in entry["ts"].split("-")]
    first, last = (0.0, duration) if any(map(math.isnan, moment)) else sorted(min(time, duration) for time in moment)
    start = min((first + last - WINDOW_SECONDS) / 2, duration - WINDOW_SECONDS)
    start = max(round(start * FRAME_RATE), 0) / FRAME_RATE
    end = min(start + WINDOW_SECONDS, duration)
    percents = [min(max(round(100 * (time - start) / (end - start)), 0), 100) for time in (first, last)]
    choices = [entry[f"a{place}"].strip() for place in range(CHOICES)]
    return {
        "start": start,
        "end": end,
        "question_id": entry["qid"],
        "question": f"{percents[0]} to {percents[1]}: {entry['q'].strip()}",
        "choices": choices,
        "answer": choices[int(entry["answer_idx"])],  # not its place, as choices may be numbers themselves
    }
