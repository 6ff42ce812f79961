"""A loader worker's job: one window from each of a micro-batch's rows."""

import dataclasses
from typing import Self

import numpy as np

from ...batch import Batch
from ...errors import DataError, MediaError
from ...media import dali
from ...media.speech import speech_spans
from .batching import stack_clips
from .decoders import DaliCodecs
from .row_decoder import Decoded, RowDecoder
from .sampling import Job, partner_position, position_random

ROWS_AHEAD = 16  # that a worker asks object storage for while it decodes
BURST = 8  # rows asked for at once: the client library takes half the time while its code is in the cache
MAX_SUBSTITUTES = 200  # other rows tried for one position before the data is declared unreadable


@dataclasses.dataclass(frozen=True)
class JobResult:
    job: Job
    batch: Batch
    packed: dict[int, dali.Packed]  # the rows that the batch's video leaves out, as they have yet to be decoded
    unfit: set[str]  # why others were decoded here all the same

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, batch=self.batch.pin_memory())


def run_job(decoder: RowDecoder, seed: int, job: Job, for_dali: DaliCodecs | None = None) -> JobResult:
    skipped: list[tuple[str, str]] = []
    decoded = {}
    rows = [*job.rows.items(), *job.upcoming]
    for number, (position, row) in enumerate(job.rows.items()):
        if decoder.manifest.url and number % BURST == 0:
            _prefetch(decoder, seed, rows[number : number + BURST + ROWS_AHEAD])
        is_own = position in job.positions  # a borrowed partner's failures are reported by its own batch
        clip = draw_clip(decoder, position_random(seed, position), row, skipped if is_own else [], for_dali)
        if clip:
            decoded[position] = clip
    places = {position: place for place, position in enumerate(decoded)}  # the job's own clips come first
    total = None if decoder.training else len(decoder.manifest)
    partners = [places.get(partner_position(position, total)) for position in decoded if position in job.positions]
    clips = list(decoded.values())
    batch = stack_clips(clips, partners, decoder.settings, skipped, decoder.headers_only)
    packed = {place: clip.frames for place, clip in enumerate(clips) if isinstance(clip.frames, dali.Packed)}
    return JobResult(job, batch, packed, {clip.unfit for clip in clips if clip.unfit})


def _prefetch(decoder: RowDecoder, seed: int, rows: list[tuple[int, int]]) -> None:
    """Ask for the next rows' headers, and for the windows of the nearer ones, whose headers have come by now."""
    for _position, row in rows:
        decoder.prefetch_header(row)
    for position, row in rows[:ROWS_AHEAD]:
        decoder.prefetch(row, position_random(seed, position).random() if decoder.training else 0.5)  # as in draw_clip


def draw_clip(
    decoder: RowDecoder,
    random: np.random.Generator,
    row: int,
    skipped: list[tuple[str, str]],
    for_dali: DaliCodecs | None = None,
) -> Decoded | None:
    """Decode one window of a row, and add each file that fails to `skipped`.

    In training, the window is random and another row replaces an unreadable one, so batches stay full.
    Otherwise the window is central, and an unreadable row gives None.
    """
    count = len(decoder.manifest)
    rows = [row]
    for attempt, row in enumerate(rows):
        # Drawn first, so that a row which fails uses as much of the generator as one which is banned.
        place = random.random()
        finds_speech = random.random() < decoder.settings.speech_probability
        seed = int(random.integers(2**63))
        try:
            clip = decoder.one_window(row, place if decoder.training else 0.5, seed, for_dali)
            return _with_speech(clip, decoder.settings.sample_rate) if finds_speech else clip
        except MediaError as error:
            skipped.append((error.path, error.reason))
        if not decoder.training:
            return None
        if attempt == 0:
            others = random.choice(count, min(count, MAX_SUBSTITUTES), replace=False)
            rows += [int(other) for other in others if other != row]
    example = ": ".join(skipped[-1])
    raise DataError(f"{decoder.manifest.name}: all {len(rows)} rows tried are unreadable, such as {example}")


def _with_speech(clip: Decoded, sample_rate: int) -> Decoded:
    if clip.waveform is None:
        return clip
    speech = tuple(speech_spans(clip.waveform, sample_rate))
    return dataclasses.replace(clip, info=dataclasses.replace(clip.info, speech=speech))
