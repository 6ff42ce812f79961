"""What each row of a manifest really holds: the part that decodes, or why there is none."""

import dataclasses
import itertools
from collections.abc import Iterator

from ...errors import MediaError
from ...media.captions import read_captions
from ...media.picture import Canvas
from ...media.segment import OpenSegment, consecutive_windows
from ..sources.manifest import Manifest
from .row_decoder import open_row
from .workers import Workers, still_alive

PIECE_SECONDS = 30
THUMBNAIL = Canvas(16, 16)


@dataclasses.dataclass(frozen=True)
class Finding:
    row: int  # counted from 0
    start: float = 0.0
    end: float = 0.0
    has_sound: bool = False
    is_still: bool = False
    shortfall: str | None = None  # how it falls short of what its header or its row promises, though it is usable
    error: MediaError | None = None
    losses: tuple[MediaError, ...] = ()  # what is skipped in a row that is usable
    caption_error: MediaError | None = None  # which makes it unusable only for a model that reads
    has_picture: bool = True


def survey(manifest: Manifest, workers: int, decode: bool, captions: bool = False) -> Iterator[Finding]:
    """Yield a finding for each row. With `decode`, all the sound and two frames a second are decoded;
    without, the first frame only. With `captions`, those are read too.
    """
    pool = Workers(min(workers, len(manifest)))
    group = 1 if decode else min(1 + len(manifest) // (8 * max(workers, 1)), 32)

    def examine(first: int) -> list[Finding]:
        return [
            _examine(manifest, row, pool, decode, captions) for row in range(first, min(first + group, len(manifest)))
        ]

    return itertools.chain.from_iterable(pool.map(examine, range(0, len(manifest), group), in_order=False))


def _examine(manifest: Manifest, row: int, pool: Workers, decode: bool, captions: bool) -> Finding:
    wanted = manifest.segment(row)
    try:
        with pool.reading(row, wanted.video), open_row(manifest, row, verify_all=decode) as segment:
            if not (decode or segment.has_picture):
                segment.waveform(segment.start, min(segment.start + 1, segment.end))
            elif not decode or segment.is_still:
                segment.frames(segment.frame_times(segment.start, segment.end, 1), THUMBNAIL)
            for start, end in consecutive_windows(segment.start, segment.end, PIECE_SECONDS) if decode else []:
                if segment.has_picture and not segment.is_still:
                    segment.frames(segment.frame_times(start, end, 1 + int(2 * (end - start))), THUMBNAIL)
                segment.waveform(start, end)
                still_alive()
            shortfall = None if wanted.stored else _shortfall(segment, wanted.end)
            has_sound = segment.sound is not None
            found = Finding(row, segment.start, segment.end, has_sound, segment.is_still, shortfall)
            found = dataclasses.replace(found, losses=_lost_sound(segment), has_picture=segment.has_picture)
            return _with_captions(found, manifest) if captions else found
    except MediaError as error:
        return Finding(row, error=error)


def _lost_sound(segment: OpenSegment) -> tuple[MediaError, ...]:
    if segment.sound is None or not segment.sound.lost_sound:
        return ()
    lost = dict(segment.sound.lost_sound)
    reason = f"{sum(lost.values()):.2f} s of its sound is damaged and left silent, first at {min(lost):.2f} s"
    return (segment.sound.error(reason),)


def _with_captions(found: Finding, manifest: Manifest) -> Finding:
    try:
        path = manifest.caption_file(found.row)
        if path is None:
            manifest.cues(found.row)
        elif problem := read_captions(path).problem:
            return dataclasses.replace(found, losses=(*found.losses, MediaError(path, problem)))
    except MediaError as error:
        return dataclasses.replace(found, caption_error=error)
    return found


def _shortfall(segment: OpenSegment, wanted_end: float | None) -> str | None:
    if wanted_end is not None and segment.end > wanted_end - 0.5:
        return None
    for file in (None if segment.picture.is_still else segment.picture, segment.sound):
        if file is not None:
            with file.reporting():
                if file.truncation:
                    return file.truncation
    if wanted_end is None or segment.end == 0:
        return None
    return f"it ends at {segment.end:.2f} s, before the row's end at {wanted_end:g} s"
