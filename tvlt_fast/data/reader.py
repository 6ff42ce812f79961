"""What a loader worker does: decode one job's clips and put them together as a batch."""

import dataclasses
import os
import signal

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, ClipInfo, ClipSettings
from ..errors import DataError, MediaError
from ..media.picture import SIZE
from ..media.segment import OpenSegment
from ..media.speech import speech_spans
from .manifest import Manifest
from .sampling import Job, partner_position, position_random

MAX_SUBSTITUTES = 200  # other rows tried for one position before the data is declared unreadable
DECODE_SECONDS = 120  # after which a decoder counts as hung


@dataclasses.dataclass(frozen=True)
class _Decoded:
    info: ClipInfo
    frames: np.ndarray
    waveform: np.ndarray | None


class Reader(torch.utils.data.Dataset):
    """In training, windows are random and another row stands in for an unreadable one, so batches stay full.
    In evaluation, windows are central and an unreadable row is left out.
    """

    def __init__(self, manifest: Manifest, settings: ClipSettings, seed: int, training: bool, workers: int) -> None:
        self.manifest, self.settings, self.seed, self.training = manifest, settings, seed, training
        self.banned: set[int] = set()  # rows that crash or hang the decoder
        self.busy_with = torch.full((workers, 2), -1).share_memory_()  # each worker's process id and row

    def __getitem__(self, job: Job) -> Batch | DataError:
        """The error is returned, not raised, as the DataLoader would wrap its message in a traceback."""
        skipped: list[tuple[str, str]] = []
        try:
            # A borrowed partner's failures are reported by the batch that it belongs to.
            decoded = {
                position: clip
                for position, row in job.rows.items()
                if (clip := self._fill(position, row, skipped if position in job.positions else []))
            }
        except DataError as error:
            return error
        return self._collate(job, decoded, skipped)

    def _fill(self, position: int, row: int, skipped: list[tuple[str, str]]) -> _Decoded | None:
        random, count = position_random(self.seed, position), len(self.manifest)
        rows = [row]
        for attempt, row in enumerate(rows):
            try:
                return self._decode_watched(row, random)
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

    def _decode_watched(self, row: int, random: np.random.Generator) -> _Decoded:
        """A worker says which row it has in hand and sets an alarm, so that a crash or a hang can be blamed."""
        # Drawn first, so that a row which fails uses as much of the generator as one which is banned.
        place, speech_draw, seed = random.random(), random.random(), int(random.integers(2**63))
        if row in self.banned:
            raise MediaError(self.manifest.segment(row).video, "it crashes or hangs the decoder")
        if (worker := torch.utils.data.get_worker_info()) is None:
            return self._decode(row, place, speech_draw, seed)
        self.busy_with[worker.id] = torch.tensor([os.getpid(), row])
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the default ends the process, even inside C code
        signal.alarm(DECODE_SECONDS)
        try:
            return self._decode(row, place, speech_draw, seed)
        finally:
            signal.alarm(0)
            self.busy_with[worker.id] = -1

    def _decode(self, row: int, place: float, speech_draw: float, seed: int) -> _Decoded:
        with OpenSegment(self.manifest.segment(row)) as segment:
            start, end = segment.window(self.settings.window_seconds, place if self.training else 0.5)
            frames, waveform = segment.frames(start, end, self.settings.num_frames), segment.waveform(start, end)
        if waveform is None:
            return _Decoded(ClipInfo(row, seed, 0), frames, None)
        speech = speech_spans(waveform) if speech_draw < self.settings.speech_probability else []
        return _Decoded(ClipInfo(row, seed, len(waveform), speech=tuple(speech)), frames, waveform)

    def _collate(self, job: Job, decoded: dict[int, _Decoded], skipped: list[tuple[str, str]]) -> Batch:
        places = {position: place for place, position in enumerate(decoded)}  # the job's own clips come first
        sources = {position: self.manifest.source(clip.info.row) for position, clip in decoded.items()}
        own = {position: clip for position, clip in decoded.items() if position in job.positions}
        infos = []
        for position, clip in own.items():
            partner = partner_position(position, None if self.training else len(self.manifest))
            is_other_video = sources.get(partner, sources[position]) != sources[position]
            infos.append(dataclasses.replace(clip.info, partner=places[partner] if is_other_video else None))

        frame_counts = [len(clip.frames) for clip in decoded.values()]
        video = _zeros((len(decoded), max(frame_counts, default=1), 3, SIZE, SIZE), torch.uint8)
        waveforms = _zeros((len(own), max((info.samples for info in infos), default=0)), torch.float32)
        for place, clip in enumerate(decoded.values()):
            video.numpy()[place, : len(clip.frames)] = clip.frames
            if place < len(own) and clip.waveform is not None:
                waveforms.numpy()[place, : len(clip.waveform)] = clip.waveform
        return Batch(infos, video, frame_counts, waveforms, skipped)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In a worker, made in shared memory from the start, which saves a copy on the way to the trainer."""
    size = int(np.prod(shape)) * dtype.itemsize
    if torch.utils.data.get_worker_info() is None or size == 0:
        return torch.zeros(shape, dtype=dtype)
    return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_shared(size)).view(shape)  # new pages are zero
