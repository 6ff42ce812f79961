"""What a clip says in writing: its row's text, and its captions' words within its window."""

import dataclasses
import heapq

import numpy as np

from ...batch import Cells, ClipInfo
from ...media.captions import Cue, words_within
from ...media.sound import Span

NEARBY_CAPTIONS = 8


def own_text(cells: Cells, columns: tuple[str, ...], random: np.random.Generator | None = None) -> str | None:
    """Read the first of these columns that is filled. Of several descriptions, take a `random` one, or the first."""
    text = next((cells[name] for name in columns if cells.get(name) not in (None, [])), None)
    if isinstance(text, list):
        text = text[random.integers(len(text)) if random else 0]
    return None if text is None else str(text).strip()


def with_text(clip: ClipInfo, text: str | None, cues: list[Cue] | None, segment: Span, window: Span) -> ClipInfo:
    """Add the words within the window. Without captions, the text is spread evenly over the segment."""
    if window[0] == window[1]:  # an image
        segment = window = 0.0, 1.0
    words = words_within([Cue(*segment, text or "")] if cues is None else cues, *window)
    nearest = heapq.nsmallest(NEARBY_CAPTIONS, cues or [], lambda cue: abs(cue.start + cue.end - sum(window)))
    text = " ".join(word for _, word in words) if text is None else text
    return dataclasses.replace(clip, text=text, words=words, captions=tuple(cue.text for cue in nearest))
