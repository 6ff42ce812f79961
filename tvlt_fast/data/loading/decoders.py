"""Whether DALI or PyAV decodes the frames: a short probe on the data's own files decides."""

import dataclasses
import logging
import time

import av
import numpy as np
import torch

from ...batch import ClipSettings
from ...errors import MediaError
from ...media import dali
from ...media.picture import Canvas
from ...media.segment import OpenSegment
from ..sources.manifest import Manifest
from .workers import Workers

PROBED_ROWS = 8
MAX_DIFFERENCE = 3.0  # the mean over a clip, in levels of 255; the two resize and upsample colour differently

logger = logging.getLogger("tvlt_fast")


def canvas_of(settings: ClipSettings) -> Canvas:
    return Canvas(settings.frame_height, settings.frame_width, settings.letterbox)


@dataclasses.dataclass(frozen=True)
class DaliCodecs:
    """Which videos are left encoded, for DALI. With no codecs, PyAV decodes them all."""

    codecs: tuple[str, ...] = ()
    bt709: bool = False

    def __bool__(self) -> bool:
        return bool(self.codecs)

    def pack(self, segment: OpenSegment, times: list[float], canvas: Canvas) -> dali.Packed:
        if not segment.has_picture:
            raise dali.Unfit("sound files are not given to DALI")
        if segment.is_still or segment.folder:
            raise dali.Unfit("images are not given to DALI")
        if segment.regions:
            raise dali.Unfit("DALI does not paint boxes")
        try:
            return dali.pack(segment.picture, times, canvas, self.codecs, self.bt709)
        except av.FFmpegError as error:
            raise dali.Unfit(f"the packets cannot be copied: {error.strerror}") from error


@dataclasses.dataclass(frozen=True)
class _Sample:
    codec: str
    packed: dali.Packed
    by_pyav: np.ndarray
    pyav_seconds: float


def choose_decoder(
    asked: str, manifest: Manifest, settings: ClipSettings, device: torch.device, workers: int, forked: bool = False
) -> DaliCodecs:
    """Choose what DALI decodes, and log why if nothing. "dali" is "auto" with no race, and with BT.709 too.

    With `forked`, this process never touches the GPU, so that those which it forks later still can.
    """
    if asked == "pyav" or manifest.is_prepared or (asked == "auto" and device.type != "cuda"):
        return DaliCodecs()
    offered = DaliCodecs(dali.GPU_CODECS if device.type == "cuda" else dali.CPU_CODECS, bt709=asked == "dali")
    outcomes = _samples(manifest, settings, offered, workers)

    def compare(_job: None) -> DaliCodecs:
        try:
            decoder = dali.DaliDecoder(device, canvas_of(settings), to_host=forked)
            samples = _matching(decoder, outcomes)
            began = time.perf_counter()
            decoder.frames([sample.packed for sample in samples])
            seconds = time.perf_counter() - began
            speed = sum(sample.pyav_seconds for sample in samples) / max(workers, 1) / seconds
            if asked == "auto" and speed <= 1:
                raise dali.Unfit(f"DALI runs at {speed:.2f} times the speed of {workers} PyAV workers")
        except (ImportError, RuntimeError, dali.Unfit) as error:
            logger.warning("Decoding with PyAV: %s", reason_of(error))
            return DaliCodecs()
        codecs = tuple(sorted({sample.codec for sample in samples}))
        logger.info("Decoding %s with DALI, at %.2f times PyAV's speed", " and ".join(codecs), speed)
        return dataclasses.replace(offered, codecs=codecs)

    (for_dali,) = Workers(1 if forked and workers else 0).map(compare, [None])
    return for_dali


def reason_of(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "DALI is not installed (see docs/data.md)"
    if isinstance(error, dali.Unfit):
        return str(error)
    # DALI's messages name the operator and quote its source before they come to the cause.
    cause = str(error).partition("encountered:")[2] or str(error)
    return f"DALI failed: {' '.join(cause.partition('Stacktrace')[0].split())[:300]}"


def _samples(manifest: Manifest, settings: ClipSettings, offered: DaliCodecs, count: int) -> list[_Sample | str]:
    """For a few rows: a sample, or why there is none."""
    workers = Workers(min(count, PROBED_ROWS))
    canvas = canvas_of(settings)

    def sample(row: int) -> _Sample | str:
        try:
            with workers.reading(row, manifest.segment(row).video), OpenSegment(manifest.segment(row)) as segment:
                start, end = segment.window(settings.window_seconds, 0.5)
                times = segment.frame_times(start, end, settings.num_frames)
                try:
                    packed = offered.pack(segment, times, canvas)
                except dali.Unfit as error:
                    return str(error)
                began = time.perf_counter()
                frames = segment.frames(times, canvas)
                seconds = time.perf_counter() - began
                return _Sample(segment.picture.video.codec_context.codec.canonical_name, packed, frames, seconds)
        except MediaError as error:
            return str(error)

    rows = np.random.default_rng(0).choice(len(manifest), min(len(manifest), PROBED_ROWS), replace=False)
    return list(workers.map(sample, rows.tolist()))


def _matching(decoder: dali.DaliDecoder, outcomes: list[_Sample | str]) -> list[_Sample]:
    """The samples of each codec that DALI decodes as PyAV does. A GPU may have H.264 and lack AV1."""
    samples = [outcome for outcome in outcomes if isinstance(outcome, _Sample)]
    if not samples:
        raise dali.Unfit(outcomes[0])
    faults: dict[str, Exception] = {}
    for sample in samples:
        try:
            (frames,) = decoder.frames([sample.packed])
        except RuntimeError as error:
            faults[sample.codec] = error
            continue
        difference = np.abs(frames.cpu().numpy().astype(np.int16) - sample.by_pyav).mean()
        if difference > MAX_DIFFERENCE:
            faults[sample.codec] = dali.Unfit(f"DALI's {sample.codec} frames differ by {difference:.1f} levels")
    matching = [sample for sample in samples if sample.codec not in faults]
    if not matching:
        raise faults[samples[0].codec]
    for codec, fault in faults.items():
        logger.warning("Decoding %s with PyAV: %s", codec, reason_of(fault))
    return matching
