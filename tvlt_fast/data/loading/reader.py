"""What a loader worker does: decode one job's clips and put them together as a batch."""

import dataclasses
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, ClipInfo, ClipSettings, Needs
from ...errors import DataError, MediaError
from ...media import dali
from ...media.captions import Cue
from ...media.segment import OpenSegment
from ...media.speech import speech_spans
from ..shards.shard_segment import CheckedSegment, IndexedSegment, stored_checksums
from ..sources.manifest import Manifest
from .decoders import Packing, canvas_of
from .sampling import Job, partner_position, position_random
from .text import own_text, with_text
from .workers import SMALL_SHM, Workers

MAX_SUBSTITUTES = 200  # other rows tried for one position before the data is declared unreadable


def open_row(manifest: Manifest, row: int, verify_all: bool = False) -> OpenSegment:
    """A stored row's checksums are verified as it is read, or with `verify_all`, at once."""
    checksums = stored_checksums(manifest, row)
    wanted = manifest.segment(row)
    return OpenSegment(wanted) if checksums is None else CheckedSegment(wanted, checksums, verify_all)


def frame_times_of(segment: OpenSegment, start: float, end: float, settings: ClipSettings) -> list[float]:
    late = settings.middle_frames * (end - start) / settings.num_frames / 2
    return segment.frame_times(start + late, end + late, settings.num_frames)


def check_needs(needs: Needs, has_picture: bool, has_sound: bool, path: str) -> None:
    if not has_picture and needs.frames and (needs.frames_required or not has_sound):
        raise MediaError(path, "it has no video stream")
    if needs.sound_required and not has_sound:
        raise MediaError(path, "it has no sound, and its row names no audio file")


def row_text(manifest: Manifest, info: ClipInfo, needs: Needs, training: bool) -> tuple[str | None, list[Cue] | None]:
    """The row's own text and its captions."""
    cues = manifest.cues(info.row)
    text = own_text(info.cells, needs.text_columns, info.random("text") if training else None)
    if text is None and cues is None and needs.text_required:
        reason = f"it has no captions, and its row no {' or '.join(needs.text_columns)}"
        raise MediaError(manifest.segment(info.row).video, reason)
    return text, cues


@dataclasses.dataclass(frozen=True)
class Read:
    job: Job
    batch: Batch
    packed: dict[int, dali.Packed]  # the rows that the batch's video leaves out, as they have yet to be decoded
    unfit: set[str]  # why others were decoded here all the same

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, batch=self.batch.pin_memory())


@dataclasses.dataclass(frozen=True)
class Decoded:
    info: ClipInfo
    frames: np.ndarray | dali.Packed
    waveform: np.ndarray | None
    unfit: str | None


@dataclasses.dataclass(frozen=True)
class Reader:
    """In training, windows are random and another row stands in for an unreadable one, so batches stay full.
    In evaluation, windows are central and an unreadable row is left out.
    With `headers_only`, a batch has the same clips and lengths, but no pixels and no sound.
    """

    manifest: Manifest
    settings: ClipSettings
    needs: Needs
    seed: int
    training: bool
    workers: Workers
    headers_only: bool = False

    def read(self, job: Job, packing: Packing | None = None) -> Read:
        skipped: list[tuple[str, str]] = []
        decoded = {}
        for position, row in job.rows.items():
            # A borrowed partner's failures are reported by the batch that it belongs to.
            clip = self.read_clip(position, row, packing, skipped if position in job.positions else [])
            if clip:
                decoded[position] = clip
        packed = {at: clip.frames for at, clip in enumerate(decoded.values()) if isinstance(clip.frames, dali.Packed)}
        unfit = {clip.unfit for clip in decoded.values() if clip.unfit}
        return Read(job, self._collate(job, decoded, skipped), packed, unfit)

    def read_clip(
        self, position: int, row: int, packing: Packing | None, skipped: list[tuple[str, str]]
    ) -> Decoded | None:
        """Adds each file that it fails on to `skipped`."""
        random = position_random(self.seed, position)
        count = len(self.manifest)
        rows = [row]
        for attempt, row in enumerate(rows):
            try:
                return self._decode(row, random, packing)
            except MediaError as error:
                skipped.append((error.path, error.reason))
            if not self.training:
                return None
            if attempt == 0:
                others = random.choice(count, min(count, MAX_SUBSTITUTES), replace=False)
                rows += [int(other) for other in others if other != row]
        raise DataError(
            f"{self.manifest.name}: all {len(rows)} rows tried are unreadable, such as {': '.join(skipped[-1])}"
        )

    def _decode(self, row: int, random: np.random.Generator, packing: Packing | None) -> Decoded:
        # Drawn first, so that a row which fails uses as much of the generator as one which is banned.
        place = random.random()
        speech_draw = random.random()
        seed = int(random.integers(2**63))
        settings = self.settings
        video = self.manifest.segment(row).video
        indexed_sound = self.manifest.cell(row, "shard_has_sound") if self.headers_only else None
        with self.workers.reading(row, video), self._open(row, from_index=indexed_sound is not None) as segment:
            start, end = segment.window(settings.window_seconds, place if self.training else 0.5)
            has_sound = self.needs.sound and (segment.sound is not None if indexed_sound is None else indexed_sound)
            check_needs(self.needs, segment.has_picture, has_sound, video)
            samples = max(round((end - start) * settings.sample_rate), 1) if has_sound else 0
            info = self._describe(ClipInfo(row, seed, samples), segment, start, end)
            times = frame_times_of(segment, start, end, settings) if self.needs.frames else []
            if self.headers_only:
                return Decoded(info, np.empty((len(times), 3, 0, 0), np.uint8), None, None)
            packed = unfit = None
            try:
                packed = packing.pack(segment, times, canvas_of(settings)) if packing and times else None
            except dali.Unfit as error:
                unfit = str(error)
            frames: np.ndarray | dali.Packed = np.empty((0, 3, settings.frame_height, settings.frame_width), np.uint8)
            if times:
                frames = packed or segment.frames(times, canvas_of(settings))
            waveform = segment.waveform(start, end, settings.sample_rate) if has_sound else None
        if waveform is not None:
            speech = speech_spans(waveform, settings.sample_rate) if speech_draw < settings.speech_probability else []
            info = dataclasses.replace(info, samples=len(waveform), speech=tuple(speech))
        return Decoded(info, frames, waveform, unfit)

    def _open(self, row: int, from_index: bool) -> OpenSegment:
        return IndexedSegment(self.manifest.segment(row)) if from_index else open_row(self.manifest, row)

    def _describe(self, info: ClipInfo, segment: OpenSegment, start: float, end: float) -> ClipInfo:
        """With the row's cells, and the text of the window from `start` to `end`."""
        row = info.row
        time = 0.0 if segment.is_still else round(self.manifest.source_time(row, start), 3)
        info = dataclasses.replace(info, cells=self.manifest.cells(row), origin=(self.manifest.source(row), time))
        if not self.needs.text_columns:
            return info
        text, cues = row_text(self.manifest, info, self.needs, self.training)
        return with_text(info, text, cues, (segment.start, segment.end), (start, end))

    def _collate(self, job: Job, decoded: dict[int, Decoded], skipped: list[tuple[str, str]]) -> Batch:
        places = {position: place for place, position in enumerate(decoded)}  # the job's own clips come first
        total = None if self.training else len(self.manifest)
        partners = [places.get(partner_position(position, total)) for position in decoded if position in job.positions]
        return stack_clips(list(decoded.values()), partners, self.settings, skipped, self.headers_only)


def stack_clips(
    clips: list[Decoded],
    partners: list[int | None],
    settings: ClipSettings,
    skipped: list[tuple[str, str]],
    headers_only: bool = False,
) -> Batch:
    """`partners` has the place of each clip's partner. Any further `clips` only lend their frames."""
    own = clips[: len(partners)]
    infos = []
    for clip, place in zip(own, partners, strict=True):
        if place is None or clips[place].info.origin[0] == clip.info.origin[0]:
            infos.append(clip.info)
        else:
            infos.append(dataclasses.replace(clip.info, partner=place, partner_seed=clips[place].info.seed))

    frame_counts = [len(clip.frames) for clip in clips]
    if headers_only:
        return Batch(infos, torch.empty(0), frame_counts, torch.empty(0), skipped, settings.num_frames)
    pictures = [clip.frames for clip in clips if isinstance(clip.frames, np.ndarray)]
    shape = len(pictures), max(frame_counts, default=1), 3, settings.frame_height, settings.frame_width
    video = _zeros(shape, torch.uint8)
    for place, frames in enumerate(pictures):
        video.numpy()[place, : len(frames)] = frames
    waveforms = _zeros((len(own), max((info.samples for info in infos), default=0)), torch.float32)
    for place, clip in enumerate(own):
        if clip.waveform is not None:
            waveforms.numpy()[place, : len(clip.waveform)] = clip.waveform
    return Batch(infos, video, frame_counts, waveforms, skipped, settings.num_frames)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In a worker, made in shared memory from the start, which saves a copy on the way to the trainer."""
    size = int(np.prod(shape)) * dtype.itemsize
    if torch.utils.data.get_worker_info() is None or size == 0:
        return torch.zeros(shape, dtype=dtype)
    try:
        storage = torch.UntypedStorage._new_shared(size)  # new pages are zero
    except RuntimeError as error:
        if "No space left" not in str(error):
            raise
        raise DataError(SMALL_SHM) from error
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
