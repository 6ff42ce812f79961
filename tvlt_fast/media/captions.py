"""Timed captions from WebVTT and SRT files, and the time of each word."""

import html
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import av

from ..errors import MediaError

FORMATS = {".vtt": "webvtt", ".srt": "srt"}
MAX_BYTES = 2**26
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def beside(video: str) -> str | None:
    """The caption file that has the video's name, as downloaders write it."""
    paths = (Path(video).with_suffix(language + suffix) for language in ("", ".en") for suffix in FORMATS)
    return next((str(path) for path in paths if path.is_file()), None)


def read_cues(path: str) -> list[Cue]:
    try:
        if (suffix := Path(path).suffix.lower()) not in FORMATS or Path(path).stat().st_size > MAX_BYTES:
            raise MediaError(path, f"captions must be a .vtt or .srt file of at most {MAX_BYTES // 2**20} MiB")
        text = Path(path).read_text("utf-8-sig")
        with av.open(io.BytesIO(text.encode()), "r", FORMATS[suffix]) as file:
            packets: list[Any] = [each for each in file.demux() if each.size and each.pts is not None]
            spans = (
                [float(ticks * each.time_base) for ticks in (each.pts, each.pts + each.duration)] for each in packets
            )
            raw = [Cue(start, end, bytes(each).decode()) for (start, end), each in zip(spans, packets, strict=True)]
    except UnicodeError as error:
        raise MediaError(path, "its text is not UTF-8; save it as that") from error
    except (av.FFmpegError, OSError) as error:
        raise MediaError(path, error.strerror or str(error)) from error
    if not raw and text.strip() and ("-->" in text or not text.startswith("WEBVTT")):
        raise MediaError(path, f"no cue in it can be read as {FORMATS[suffix]}")
    # YouTube's automatic captions, which time each word, roll: every line comes again in the cues after it.
    rolls, cues, last = any(re.search(r"<\d[\d:.]+><c>", each.text) for each in raw), [], None
    for cue in raw:
        lines = [line for each in cue.text.splitlines() if (line := html.unescape(_MARKUP.sub("", each)).strip())]
        if fresh := [line for line in lines if not (rolls and line == last)]:
            cues.append(cue._replace(text=" ".join(fresh)))
            last = fresh[-1]
    return cues


def words_within(cues: Iterable[Cue], start: float, end: float) -> tuple[tuple[float, str], ...]:
    """Each word with its time as a share of the window. A cue's words are taken as evenly spread over it."""
    found = []
    for cue in cues:
        if cue.end >= start and cue.start < end:
            words = cue.text.split()
            times = (cue.start + (at + 0.5) / len(words) * (cue.end - cue.start) for at in range(len(words)))
            found += [((time - start) / (end - start), word) for time, word in zip(times, words, strict=True)]
    return tuple(sorted((each for each in found if 0 <= each[0] < 1), key=lambda each: each[0]))
