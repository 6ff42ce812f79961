"""Whether DALI or PyAV decodes a run's frames: a short probe on the run's own files decides."""

import dataclasses
import logging
import time

import numpy as np
import torch

from ..batch import ClipSettings
from ..errors import MediaError
from ..media import dali
from ..media.segment import OpenSegment
from .manifest import Manifest
from .reader import Packing, canvas_of
from .workers import Workers

PROBED_ROWS = 8
MAX_DIFFERENCE = 3.0  # the mean over a clip, in levels of 255; the two resize and upsample colour differently

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class _Sample:
    codec: str
    packed: dali.Packed
    by_pyav: np.ndarray
    pyav_seconds: float


def choose_decoder(
    asked: str, manifest: Manifest, settings: ClipSettings, device: torch.device, workers: int
) -> tuple[dali.DaliDecoder, Packing] | None:
    """None means PyAV, and the reason is logged. "dali" is "auto" without the race, and with BT.709 video too."""
    if asked == "pyav" or manifest.is_prepared or (asked == "auto" and device.type != "cuda"):
        return None
    try:
        decoder = dali.DaliDecoder(device, canvas_of(settings))
        offered = Packing(dali.GPU_CODECS if device.type == "cuda" else dali.CPU_CODECS, bt709=asked == "dali")
        samples = _matching(decoder, _samples(manifest, settings, offered, workers))
        began = time.perf_counter()
        decoder.frames([sample.packed for sample in samples])
        speed = sum(each.pyav_seconds for each in samples) / max(workers, 1) / (time.perf_counter() - began)
        if asked == "auto" and speed <= 1:
            raise dali.Unfit(f"DALI runs at {speed:.2f} times the speed of {workers} PyAV workers")
    except (ImportError, RuntimeError, dali.Unfit) as error:
        logger.warning("Decoding with PyAV: %s", reason_of(error))
        return None
    packing = dataclasses.replace(offered, codecs=tuple(sorted({sample.codec for sample in samples})))
    logger.info("Decoding %s with DALI, at %.2f times PyAV's speed", " and ".join(packing.codecs), speed)
    return decoder, packing


def reason_of(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "DALI is not installed (see docs/data.md)"
    if isinstance(error, dali.Unfit):
        return str(error)
    # DALI's messages name the operator and quote its source before they come to the cause.
    cause = str(error).partition("encountered:")[2] or str(error)
    return f"DALI failed: {' '.join(cause.partition('Stacktrace')[0].split())[:300]}"


def _samples(manifest: Manifest, settings: ClipSettings, offered: Packing, count: int) -> list[_Sample]:
    workers = Workers(min(count, PROBED_ROWS))

    def sample(row: int) -> _Sample | str:
        try:
            with workers.reading(row, manifest.segment(row).video), OpenSegment(manifest.segment(row)) as segment:
                times = segment.frame_times(*segment.window(settings.window_seconds, 0.5), settings.num_frames)
                packed, began = offered.pack(segment, times, settings), time.perf_counter()
                frames = segment.frames(times, canvas_of(settings))
                return _Sample(segment.picture.video.codec.canonical_name, packed, frames, time.perf_counter() - began)
        except (MediaError, dali.Unfit) as error:
            return str(error)

    rows = np.random.default_rng(0).choice(len(manifest), min(len(manifest), PROBED_ROWS), replace=False)
    outcomes = list(workers.map(sample, rows.tolist()))
    if not (samples := [each for each in outcomes if isinstance(each, _Sample)]):
        raise dali.Unfit(outcomes[0])
    return samples


def _matching(decoder: dali.DaliDecoder, samples: list[_Sample]) -> list[_Sample]:
    """The samples of each codec that DALI decodes as PyAV does. A card may have H.264 and lack AV1."""
    faults: dict[str, Exception] = {}
    for sample in samples:
        try:
            (frames,) = decoder.frames([sample.packed])
            if (difference := np.abs(frames.astype(np.int16) - sample.by_pyav).mean()) > MAX_DIFFERENCE:
                faults[sample.codec] = dali.Unfit(f"DALI's {sample.codec} frames differ by {difference:.1f} levels")
        except RuntimeError as error:
            faults[sample.codec] = error
    if not (matching := [sample for sample in samples if sample.codec not in faults]):
        raise faults[samples[0].codec]
    for codec, fault in faults.items():
        logger.warning("Decoding %s with PyAV: %s", codec, reason_of(fault))
    return matching
