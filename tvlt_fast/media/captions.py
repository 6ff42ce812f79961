"""Timed captions from WebVTT and SRT files, and the time of each word."""

import collections
import functools
import html
import io
import itertools
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import MediaError
from ..remote import store
from ..remote.blocks import cache, open_binary, size_of
from .caption_blocks import TIME, Block, parse_blocks, seconds_of

SUFFIXES = (".vtt", ".srt")
MAX_BYTES = 2**26
MAX_ROLLING_GAP = 0.5  # seconds between a cue and one that repeats it
FLASH = 0.05  # seconds; a cue this short is not there to be read
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|ruby|rt)(?:[ .][^<>]*)?>|\{\\[^{}]*\}", re.IGNORECASE)
_STAMP = re.compile(rf"<({TIME})>")
_LANGUAGE = re.compile(r"([a-z]{2}|eng)([-_][\w-]+)?")

logger = logging.getLogger("tvlt_fast")


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    word_offsets: tuple[float, ...] = ()  # each word's time from `start`, where the file gives those

    def shifted(self, seconds: float) -> Self:
        return self._replace(start=self.start + seconds, end=self.end + seconds)

    def timed_words(self) -> list[tuple[float, str]]:
        """Give each word a time. Those without their own are spread evenly over the cue."""
        words = self.text.split()
        if len(self.word_offsets) == len(words):
            return [(self.start + offset, word) for offset, word in zip(self.word_offsets, words, strict=True)]
        return [(self.start + (at + 0.5) / len(words) * (self.end - self.start), word) for at, word in enumerate(words)]


class Captions(NamedTuple):
    cues: list[Cue]
    problem: str | None  # which blocks were skipped


def beside(video: str) -> str | None:
    """Find the caption file with the video's name: one with no language, else English, else the only one."""
    path = Path(video)
    folder = os.path.dirname(video)
    for suffix in () if store.is_url(video) else SUFFIXES:  # the usual case needs no listing
        if path.with_suffix(suffix).is_file():
            return str(path.with_suffix(suffix))
    try:
        listed = _caption_files(folder, cache.generation if store.is_url(video) else path.parent.stat().st_mtime_ns)
    except OSError:
        return None
    found = sorted(listed.get(path.stem, []) + listed.get(path.name, []), key=_preference)
    if not found:
        return None
    language, name = found[0]
    if not _is_default(language) and len({other for other, _ in found}) > 1:
        names = ", ".join(other for _, other in found)
        raise MediaError(video, f"it has captions in several languages ({names}); name one in a captions column")
    return os.path.join(folder, name)


def _is_default(language: str) -> bool:
    return re.split("[-_]", language)[0] in ("", "en", "eng")


def _preference(caption_file: tuple[str, str]) -> tuple:
    language, name = caption_file
    return not _is_default(language), language, not name.lower().endswith(".vtt"), name


@functools.lru_cache(maxsize=1024)
def _caption_files(folder: str, _version: object) -> dict[str, list[tuple[str, str]]]:
    """The language and name of each, by the name of the video that it may belong to."""
    found = collections.defaultdict(list)
    for name in store.names_in(folder) if store.is_url(folder) else os.listdir(folder or "."):
        if name.lower().endswith(SUFFIXES):
            stem = name.rpartition(".")[0]
            found[stem].append(("", name))
            video, _, language = stem.rpartition(".")
            if _LANGUAGE.fullmatch(language.lower()):
                found[video].append((language.lower(), name))
    return dict(found)


def read_cues(path: str) -> list[Cue]:
    captions = read_captions(path)
    if captions.problem:
        _warn_once(f"{path}: {captions.problem}")
    return captions.cues


@functools.lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def read_captions(path: str) -> Captions:
    try:
        if Path(path).suffix.lower() not in SUFFIXES or size_of(path) > MAX_BYTES:
            raise MediaError(path, f"captions must be a .vtt or .srt file of at most {MAX_BYTES // 2**20} MiB")
        with io.TextIOWrapper(open_binary(path), "utf-8-sig") as file:
            text = file.read()
    except UnicodeError as error:
        raise MediaError(path, "its text is not UTF-8; save it as that") from error
    except OSError as error:
        raise MediaError(path, error.strerror or str(error)) from error
    blocks, bad_lines = parse_blocks(text)
    if bad_lines and not blocks:
        raise MediaError(path, f"no cue in it can be read, from line {bad_lines[0]} on")
    problem = None
    if bad_lines:
        others = f", as were {len(bad_lines) - 1} more" if len(bad_lines) > 1 else ""
        problem = f"the block at line {bad_lines[0]} is not a cue and was skipped{others}"
    return Captions(_as_cues(blocks), problem)


class _Shown(NamedTuple):
    """A cue as it is on screen, before its repeated words are dropped."""

    cue: Cue
    lines: list[list[str]]
    starts_anew: bool  # its first line has word timings, so it is no repeat


def _as_cues(blocks: list[Block]) -> list[Cue]:
    shown = [_shown(block) for block in sorted(dict.fromkeys(blocks), key=lambda block: block.start)]
    shown = [screen for screen in shown if screen.lines]
    repeats = [0] + [_repeated_words(before, screen) for before, screen in itertools.pairwise(shown)]
    if not _rolls(shown, repeats):
        return [screen.cue for screen in shown]
    cues = []
    for screen, count in zip(shown, repeats, strict=False):
        fresh = screen.cue.text.split()[count:]
        if fresh:
            cues.append(screen.cue._replace(text=" ".join(fresh), word_offsets=screen.cue.word_offsets[count:]))
    return cues


def _shown(block: Block) -> _Shown:
    """Words before the first stamp count from the cue's start, and words that share a stamp are spread to the next."""
    pieces = _STAMP.split(_MARKUP.sub("", block.text))
    texts = [html.unescape(piece) for piece in pieces[::2]]
    lines = [line.split() for line in "".join(texts).split("\n") if line.strip()]
    length = block.end - block.start
    stamps = [0.0, *(min(max(seconds_of(stamp) - block.start, 0), length) for stamp in pieces[1::2]), length]
    offsets: list[float] = []
    is_inside_word = False  # karaoke stamps each syllable
    for text, (first, last) in zip(texts, itertools.pairwise(stamps), strict=True):
        earlier_lines, _, line = text.rpartition("\n") if not offsets else ("", "", text)
        offsets += [first] * len(earlier_lines.split())
        count = len(line.split()) - (is_inside_word and bool(text[:1].strip()))
        offsets += [first + at / count * (last - first) for at in range(count)]
        is_inside_word = bool(text[-1].strip()) if text else is_inside_word
    is_stamped = len(texts) > 1
    words = " ".join(itertools.chain.from_iterable(lines))
    cue = Cue(block.start, block.end, words, tuple(offsets) if is_stamped else ())
    return _Shown(cue, lines, is_stamped and "\n" not in texts[0].lstrip())


def _repeated_words(before: _Shown, screen: _Shown) -> int:
    """How many of the first words are the last lines of the cue before."""
    if screen.starts_anew or screen.cue.start - before.cue.end > MAX_ROLLING_GAP:
        return 0
    words = screen.cue.text.split()
    endings = [list(itertools.chain.from_iterable(before.lines[at:])) for at in range(-min(len(before.lines), 4), 0)]
    matches = [len(ending) for ending in endings if words[: len(ending)] == ending]
    # Someone who says a line twice fills both lines with it; the second is still new.
    return max((count for count in matches if count < len(words)), default=max(matches, default=0))


def _rolls(shown: list[_Shown], repeats: list[int]) -> bool:
    """Automatic captions show each line again with the next. A song may repeat a line too, but only by itself."""
    signs = [
        screen
        for screen, count in zip(shown, repeats, strict=False)
        if count and (count < len(screen.cue.text.split()) or screen.cue.end - screen.cue.start < FLASH)
    ]
    if any(screen.cue.word_offsets for screen in signs):
        return True
    is_chance = len(signs) < 2 and all(len(screen.lines) == 1 for screen in signs)
    return not is_chance and 2 * len(signs) >= len(shown) - 1


def words_within(cues: Iterable[Cue], start: float, end: float) -> tuple[tuple[float, str], ...]:
    """List the window's words, each with its time as a share of the window."""
    found = [
        ((time - start) / (end - start), word)
        for cue in cues
        if cue.end >= start and cue.start < end
        for time, word in cue.timed_words()
    ]
    return tuple(sorted((timed for timed in found if 0 <= timed[0] < 1), key=lambda timed: timed[0]))
