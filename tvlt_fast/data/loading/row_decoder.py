"""The one place where a row of a manifest becomes clips: frames, sound and text for some of its windows."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence

import numpy as np

from ...batch import ClipInfo, ClipSettings, Needs
from ...errors import MediaError
from ...media import dali
from ...media.segment import OpenSegment
from ...media.sound import Span
from ...media.windows import WindowDecoder
from ...remote import blocks, store
from ..shards import read_ahead
from ..shards.shard_segment import CheckedSegment, IndexedSegment, stored_checksums
from ..sources.manifest import Manifest
from .decoders import DaliCodecs, canvas_of
from .text import own_text, with_text
from .workers import Workers

ENTRY_BYTES = 2048  # about what a cached clip takes beside its frames and its sound


@dataclasses.dataclass(frozen=True)
class Decoded:
    info: ClipInfo
    frames: np.ndarray | dali.Packed  # still encoded, if they are left for DALI
    waveform: np.ndarray | None
    unfit: str | None = None  # why DALI cannot have the frames


def open_row(manifest: Manifest, row: int, verify_all: bool = False) -> OpenSegment:
    """Open a row's files. A shard's checksums are verified as it is read, or with `verify_all`, at once."""
    checksums = stored_checksums(manifest, row)
    segment = manifest.segment(row)
    return OpenSegment(segment) if checksums is None else CheckedSegment(segment, checksums, verify_all)


@dataclasses.dataclass(frozen=True)
class RowDecoder:
    """Decodes rows. It raises MediaError for one that cannot be read, or lacks what `needs` requires."""

    manifest: Manifest
    settings: ClipSettings
    needs: Needs
    workers: Workers
    training: bool = False  # of several descriptions, a clip then gets a random one
    headers_only: bool = False  # clips then have their lengths and text, but no pixels and no sound
    cache_bytes: int = 0  # for rows that fit in one window, which decode the same in every epoch
    _cache: dict[int, Decoded] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _opened: dict[tuple[int, float], OpenSegment] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def guarded(self, row: int) -> contextlib.AbstractContextManager[None]:
        """Blame this row for any crash or hang of the decoder."""
        return self.workers.reading(row, self.manifest.segment(row).video)

    def prefetch_header(self, row: int) -> None:
        """Start fetching from object storage what `prefetch` needs to know of a stored row."""
        segment = self.manifest.segment(row)
        if self._will_read(row) and segment.stored and store.is_url(segment.video):
            read_ahead.request_header(segment)

    def prefetch(self, row: int, place: float) -> None:
        """Start fetching from object storage what `one_window` will read. A wrong guess costs only time."""
        if not self._will_read(row) or (row, place) in self._opened:
            return
        segment = self.manifest.segment(row)
        if not segment.stored:
            for holder, byte_range in map(segment.place_of, filter(None, (segment.video, segment.audio))):
                if store.is_url(holder):
                    blocks.prefetch(holder, byte_range, place)
        elif store.is_url(segment.video) and not read_ahead.is_fetched_whole(segment):
            with contextlib.suppress(MediaError), self.guarded(row):  # `one_window` will meet it too, and report it
                opened = self._opened[row, place] = open_row(self.manifest, row)
                window = opened.window(self.settings.window_seconds, place)
                read_ahead.request_window(segment, opened, window, self.needs)

    def _will_read(self, row: int) -> bool:
        return row not in self._cache and not (self.headers_only and self.manifest.is_prepared)

    def one_window(self, row: int, place: float, seed: int, for_dali: DaliCodecs | None = None) -> Decoded:
        """Decode the window at `place`, which slides from 0, the row's start, to 1, its end."""
        opened = self._opened.pop((row, place), None)
        if cached := self._cache.get(row):
            with self.guarded(row):
                return self._finished(cached, seed, cached.info.window)
        with self.guarded(row), opened or self._open(row) as segment:
            whole = segment.start, segment.end
            window = segment.window(self.settings.window_seconds, place)
            if self.headers_only:
                clip = self._from_headers(row, segment, window)
            else:
                clip = self._decode_one(row, segment, window, for_dali)
            if window == whole and self._fits_cache(clip):
                self._cache[row] = clip
            return self._finished(clip, seed, whole)

    def windows(
        self, row: int, segment: OpenSegment, windows: Sequence[Span]
    ) -> Generator[Decoded | MediaError, None, None]:
        """Decode windows in rising order, in one pass. Each has the whole of the row's own text."""
        with contextlib.closing(self._decode(row, segment, windows, self.needs.frames)) as clips:
            for clip in clips:
                yield clip if isinstance(clip, MediaError) else self._finished(clip, row, clip.info.window)

    def _decode(
        self, row: int, segment: OpenSegment, windows: Sequence[Span], with_frames: bool
    ) -> Generator[Decoded | MediaError, None, None]:
        decoder = WindowDecoder(
            segment,
            functools.partial(self._frame_times, segment) if with_frames else lambda _window: [],
            canvas_of(self.settings),
            self.settings.sample_rate if self._check_needs(row, segment) else None,
        )
        with contextlib.closing(decoder.decode(windows)) as contents:
            for window, content in zip(windows, contents, strict=True):
                if isinstance(content, MediaError):
                    yield content
                else:
                    frames, waveform = content
                    samples = 0 if waveform is None else len(waveform)
                    yield Decoded(self._info(row, segment, window, samples), frames, waveform)

    def _decode_one(self, row: int, segment: OpenSegment, window: Span, for_dali: DaliCodecs | None) -> Decoded:
        packed = unfit = None
        if for_dali and (times := self._frame_times(segment, window)):
            try:
                packed = for_dali.pack(segment, times, canvas_of(self.settings))
            except dali.Unfit as error:
                unfit = str(error)
        (clip,) = self._decode(row, segment, [window], with_frames=packed is None)
        if isinstance(clip, MediaError):
            raise clip
        return dataclasses.replace(clip, frames=packed or clip.frames, unfit=unfit)

    def _open(self, row: int) -> OpenSegment:
        is_indexed = self.headers_only and self.manifest.cell(row, "shard_has_sound") is not None
        return IndexedSegment(self.manifest, row) if is_indexed else open_row(self.manifest, row)

    def _from_headers(self, row: int, segment: OpenSegment, window: Span) -> Decoded:
        start, end = window
        samples = max(round((end - start) * self.settings.sample_rate), 1) if self._check_needs(row, segment) else 0
        frames = np.empty((len(self._frame_times(segment, window)), 3, 0, 0), np.uint8)
        return Decoded(self._info(row, segment, window, samples), frames, None)

    def _check_needs(self, row: int, segment: OpenSegment) -> bool:
        """Refuse a row that lacks what is required, and tell whether its sound is read."""
        reads_sound = self.needs.sound and segment.has_sound
        if not segment.has_picture and self.needs.frames and (self.needs.frames_required or not reads_sound):
            raise MediaError(self.manifest.segment(row).video, "it has no video stream")
        if self.needs.sound_required and not reads_sound:
            raise MediaError(self.manifest.segment(row).video, "it has no sound, and its row names no audio file")
        return reads_sound

    def _frame_times(self, segment: OpenSegment, window: Span) -> list[float]:
        start, end = window
        count = self.settings.num_frames
        late = (end - start) / count / 2 if self.settings.middle_frames else 0.0
        return segment.frame_times(start + late, end + late, count) if self.needs.frames else []

    def _info(self, row: int, segment: OpenSegment, window: Span, samples: int) -> ClipInfo:
        time = 0.0 if segment.is_still else round(self.manifest.source_time(row, window[0]), 3)
        origin = self.manifest.source(row), time
        return ClipInfo(row, 0, samples, cells=self.manifest.cells(row), origin=origin, window=window)

    def _finished(self, clip: Decoded, seed: int, spoken: Span) -> Decoded:
        """Add the seed and the text. Without captions, the row's own text is spread evenly over `spoken`."""
        info = dataclasses.replace(clip.info, seed=seed)
        if columns := self.needs.text_columns:
            cues = self.manifest.cues(info.row)
            text = own_text(info.cells, columns, info.random("text") if self.training else None)
            if text is None and cues is None and self.needs.text_required:
                reason = f"it has no captions, and its row no {' or '.join(columns)}"
                raise MediaError(self.manifest.segment(info.row).video, reason)
            info = with_text(info, text, cues, spoken, info.window)
        return dataclasses.replace(clip, info=info)

    def _fits_cache(self, clip: Decoded) -> bool:
        """Each row has an equal share, so a large dataset, whose rows would seldom be met again, keeps none."""
        if not isinstance(clip.frames, np.ndarray):
            return False
        size = ENTRY_BYTES + clip.frames.nbytes + (0 if clip.waveform is None else clip.waveform.nbytes)
        return size * len(self.manifest) <= self.cache_bytes
