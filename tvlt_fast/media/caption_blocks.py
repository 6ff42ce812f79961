"""The blocks of a WebVTT or SRT file. As the WebVTT specification has it, a bad block costs only itself.

FFmpeg's readers stop at the first bad one, without a word.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

TIME = r"(?:\d{1,9}:)?[0-5]?\d:[0-5]?\d(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({TIME})\s*-->\s*({TIME})(?:\s.*)?")
_MEANT_AS_TIMING = re.compile(r"\s*-?\d+:\d[\d:.,\s]*[-\u2013\u2014]+\s?>")
_NOT_A_CUE = re.compile(r"\ufeff?(WEBVTT|NOTE|STYLE|REGION)(\s|$)")


class Block(NamedTuple):
    start: float
    end: float
    text: str  # with its markup and line breaks


class _Lines(NamedTuple):
    number: int  # of the first, from 1
    timing: str | None
    text: list[str]


def seconds_of(time: str) -> float:
    parts = time.replace(",", ".").split(":")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))


def parse_blocks(text: str) -> tuple[list[Block], list[int]]:
    """Return the cues, and the line at which each block that cannot be read begins."""
    blocks: list[Block] = []
    bad_lines = []
    awaits_text = False
    for lines in _split(text):
        timing = _TIMING.fullmatch(lines.timing or "")
        words = "\n".join(lines.text)
        block = Block(seconds_of(timing[1]), seconds_of(timing[2]), words) if timing else None
        if block and block.start <= block.end:
            blocks.append(block)
            awaits_text = not words
            continue
        if lines.timing is not None or not (awaits_text or _NOT_A_CUE.match(words)):
            bad_lines.append(lines.number)
        elif not _NOT_A_CUE.match(words):  # the text of a rolling cue whose first line is blank
            blocks[-1] = blocks[-1]._replace(text=words)
        awaits_text = False
    return blocks, bad_lines


def _split(text: str) -> Iterator[_Lines]:
    """A block ends at a blank line, or at the next timing if that line is missing. Cues' names are dropped."""
    numbered = enumerate(text.split("\n"), 1)
    for is_filled, group in itertools.groupby(numbered, lambda line: bool(line[1].strip())):
        if not is_filled:
            continue
        paragraph = list(group)
        block = _Lines(paragraph[0][0], None, [])
        for number, line in paragraph:
            if not _MEANT_AS_TIMING.match(line):
                block.text.append(line)
                continue
            is_first = block.timing is None
            if block.text and (is_first or block.text[-1].strip().isdecimal()):
                block.text.pop()
            if block.text or not is_first:
                yield block
            block = _Lines(number, line, [])
        yield block
