"""DALI at work: beside a trainer's step, and in the workers that prepare shards. What it refuses goes to PyAV."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, ClipSettings
from ...media import dali
from ...media.segment import OpenSegment
from ..sources.manifest import Manifest
from .decoders import DaliCodecs, canvas_of, choose_decoder, reason_of
from .jobs import JobResult, run_job
from .row_decoder import RowDecoder
from .workers import Workers

AHEAD = 4  # micro-batches that are decoded, or waiting to be, while the trainer has the one before
TOLERATED_REFUSALS = 5, 0.05  # so many, plus this share of all; each costs a second decode

logger = logging.getLogger("tvlt_fast")


class _Attempts:
    """Says once why files go to PyAV, and gives DALI up if it refuses too many."""

    def __init__(self, for_dali: DaliCodecs) -> None:
        self.for_dali = for_dali
        self._count = 0
        self._refusals = 0
        self._warn_once = functools.cache(logger.warning)

    def _unfit(self, reason: str) -> None:
        self._warn_once("Decoding some files with PyAV: %s", reason)

    def _refused(self, error: Exception) -> None:
        self._refusals += 1
        if self._refusals == 1:
            self._unfit(reason_of(error))
        if self._refusals > TOLERATED_REFUSALS[0] + TOLERATED_REFUSALS[1] * self._count:
            self.for_dali = DaliCodecs()
            self._warn_once("Decoding with PyAV from now on: DALI has refused too many files")


class DaliPrefetcher(_Attempts):
    """Decodes what the workers left encoded, on a thread and a CUDA stream of its own."""

    def __init__(self, for_dali: DaliCodecs, rows: RowDecoder, seed: int, device: torch.device) -> None:
        super().__init__(for_dali)
        self._rows = rows
        self._seed = seed
        self._device = device
        try:
            self._decoder = dali.DaliDecoder(device, canvas_of(rows.settings))
        except (ImportError, RuntimeError) as error:  # the choice may have been made on another machine
            logger.warning("Decoding with PyAV: %s", reason_of(error))
            self.for_dali = DaliCodecs()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batches(self, reads: Iterator[JobResult]) -> Iterator[Batch]:
        """Yield the batches with their frames on the device."""
        thread = concurrent.futures.ThreadPoolExecutor(1, "dali")
        started = ((read, thread.submit(self._video, read)) for read in reads)
        try:
            waiting = collections.deque(itertools.islice(started, AHEAD))
            while waiting:
                read, video = waiting.popleft()
                waiting.extend(itertools.islice(started, 1))
                yield self._finished(read, video)
        finally:
            thread.shutdown(cancel_futures=True)

    def _video(self, read: JobResult) -> Tensor:
        host = read.batch.video
        if not read.packed:
            return host
        rows = len(read.batch.frame_counts)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            video = torch.zeros((rows, *host.shape[1:]), dtype=torch.uint8, device=self._device)
            for place, frames in zip([row for row in range(rows) if row not in read.packed], host, strict=True):
                video[place].copy_(frames, non_blocking=True)
            for place, frames in zip(read.packed, self._decoder.frames(list(read.packed.values())), strict=True):
                video[place, : len(frames)] = frames
        if self._stream:
            self._stream.synchronize()
        return video

    def _finished(self, read: JobResult, decoding: concurrent.futures.Future[Tensor]) -> Batch:
        self._count += 1
        for reason in read.unfit:
            self._unfit(reason)
        try:
            video = decoding.result()
        except RuntimeError as error:
            self._refused(error)
            spare = dataclasses.replace(self._rows, workers=Workers(min(self._rows.workers.count, 1)))
            (read,) = spare.workers.map(functools.partial(run_job, spare, self._seed), [read.job])
            return read.batch
        if video.is_cuda:  # or its memory could be handed out again while the step still reads it
            video.record_stream(torch.cuda.current_stream(self._device))
        return dataclasses.replace(read.batch, video=video)


class ShardDecoder(_Attempts):
    """Decodes frames for `prepare`. Each worker makes its own DALI decoder, and they share out the GPUs."""

    def __init__(self, asked: str, manifest: Manifest, settings: ClipSettings, workers: int) -> None:
        # Unlike is_available(), this does not start CUDA, which a forked worker could then not use.
        self._gpus = 0 if asked == "pyav" else torch.cuda.device_count()
        self._canvas = canvas_of(settings)
        super().__init__(choose_decoder(asked, manifest, settings, self._device(0), workers, forked=True))

    def frames(self, segment: OpenSegment, times: list[float]) -> np.ndarray:
        if self.for_dali:
            self._count += 1
            try:
                packed = self.for_dali.pack(segment, times, self._canvas)
                return self._decoder.frames([packed])[0].numpy()
            except dali.Unfit as error:
                self._unfit(str(error))
            except RuntimeError as error:
                self._refused(error)
        return segment.frames(times, self._canvas)

    def _device(self, worker: int) -> torch.device:
        return torch.device("cuda", worker % self._gpus) if self._gpus else torch.device("cpu")

    @functools.cached_property
    def _decoder(self) -> dali.DaliDecoder:
        worker = torch.utils.data.get_worker_info()
        return dali.DaliDecoder(self._device(worker.id if worker else 0), self._canvas, to_host=True)
