"""Decoding, resizing and cropping with NVIDIA DALI: on NVDEC for a GPU, and on DALI's own FFmpeg for a CPU.

Frames are chosen by frames.py, as for PyAV. A worker then copies just the packets that those frames need into a
small Matroska file, so DALI never parses a user's container and is only ever asked for frames by their number.
"""

import contextlib
import dataclasses
import io
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import av
import numpy as np
import torch

from .container import Container
from .frames import Run, plan_runs, stretches
from .picture import Canvas, Orientation, scaled_size

GPU_CODECS, CPU_CODECS = ("h264", "hevc", "vp9", "vp8", "av1"), ("vp9", "vp8")
BATCH = 64  # runs of packets decoded at once
_BT709, _BT601 = (1,), (2, 5, 6)  # FFmpeg's numbers for colour matrices; 2 is untagged


@dataclasses.dataclass(frozen=True)
class Packed:
    """The wanted frames of one clip, still encoded."""

    runs: list[tuple[bytes, list[int]]]  # a Matroska file, and the numbers of its wanted frames
    size: tuple[int, int]  # to resize to, before the crop
    orientation: Orientation
    is_bt709: bool

    def __len__(self) -> int:
        return sum(len(numbers) for _, numbers in self.runs)


class Unfit(Exception):
    """Why a video is left to PyAV."""


def pack(file: Container, times: Sequence[float], canvas: Canvas, codecs: Collection[str], bt709: bool) -> Packed:
    if canvas.letterbox or canvas.height != canvas.width:
        raise Unfit("only square crops are made with DALI")
    decoder = file.decoder(file.video)
    if (codec := decoder.codec.canonical_name) not in codecs:
        raise Unfit(f"DALI does not decode {codec} here")
    plans = [plan_runs(file, stretch) for stretch in stretches(times)]
    runs = [run for plan in plans for run in plan or []]
    if not all(plans) or not all(map(_stands_alone, runs)):
        raise Unfit("frames cannot be told by their numbers, as in an open group of pictures")
    # Only a decoded frame tells its orientation and colour for certain.
    decoder.flush_buffers()
    decoder.skip_frame = "DEFAULT"
    key = next(iter([*decoder.decode(runs[0].packets[0]), *decoder.decode(None)]), None)
    decoder.flush_buffers()
    if key is None or key.is_corrupt or key.interlaced_frame:
        raise Unfit("the key frame is damaged or interlaced")
    if key.format.name not in ("yuv420p", "yuvj420p") or key.width % 2 or key.height % 2:
        raise Unfit(f"DALI is given 8-bit 4:2:0 of an even size only, not {key.format.name} {key.width} x {key.height}")
    if key.colorspace not in _BT601 + _BT709 * bt709:
        raise Unfit("DALI knows the BT.601 colour matrix only")
    orientation = Orientation.of(key)
    size = scaled_size(file, key, canvas, orientation)
    return Packed([_remux(file, run) for run in runs], size, orientation, key.colorspace in _BT709)


def _stands_alone(run: Run) -> bool:
    """Every packet then decodes to one frame, and they are shown in the order of their timestamps."""
    stamps = [packet.pts for packet in run.packets]
    return min(stamps) == stamps[0] and len(set(stamps)) == len(stamps) and not any(p.is_corrupt for p in run.packets)


def _remux(file: Container, run: Run) -> tuple[bytes, list[int]]:
    numbers = {stamp: number for number, stamp in enumerate(sorted(packet.pts for packet in run.packets))}
    delay = max(at - numbers[packet.pts] for at, packet in enumerate(run.packets))
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as writer:
        stream = writer.add_stream_from_template(file.video, opaque=True)
        ticks = max(round(0.04 / file.video.time_base), 1)  # any steady rate will do
        for at, source in enumerate(run.packets):
            packet = av.Packet(source)  # the demuxer's own packet may be decoded by PyAV later
            packet.stream, packet.time_base, packet.is_keyframe = stream, file.video.time_base, source.is_keyframe
            packet.pts, packet.dts, packet.duration = numbers[source.pts] * ticks, (at - delay) * ticks, ticks
            writer.mux(packet)
    return buffer.getvalue(), [numbers[stamp] for stamp in run.shown]


class DaliDecoder:
    """Raises ImportError without DALI, and RuntimeError for whatever DALI or the hardware refuses."""

    def __init__(self, device: torch.device, canvas: Canvas) -> None:
        self._device, self._side = device, canvas.height
        self._pipeline: Any = self._build()

    def frames(self, clips: Sequence[Packed]) -> list[np.ndarray]:
        """For each clip, uint8 [frames, 3, side, side] on the host."""
        runs = [(clip, *run) for clip in clips for run in clip.runs]
        decoded = (frames for at in range(0, len(runs), BATCH) for frames in self._decode(runs[at : at + BATCH]))
        return [clip.orientation.apply(np.concatenate([next(decoded) for _ in clip.runs])) for clip in clips]

    def _decode(self, runs: Sequence[tuple[Packed, bytes, list[int]]]) -> list[np.ndarray]:
        pipeline, self._pipeline = self._pipeline or self._build(), None  # one that has failed cannot run again
        distinct = [np.unique(np.array(numbers, np.int32), return_inverse=True) for *_, numbers in runs]
        with _refusals():
            (frames,) = pipeline.run(
                encoded=[np.frombuffer(data, np.uint8) for _, data, _ in runs],
                numbers=[numbers for numbers, _ in distinct],
                size=[np.array(clip.size, np.float32) for clip, *_ in runs],
                colour=[_TO_BT709 if clip.is_bt709 else np.eye(3, dtype=np.float32) for clip, *_ in runs],
            )
        self._pipeline, frames = pipeline, frames.as_cpu()
        return [np.array(frames[at])[repeats] for at, (_, repeats) in enumerate(distinct)]

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types  # optional, and slow to import

        on_gpu = self._device.type == "cuda"
        pipeline = Pipeline(BATCH, 4 if on_gpu else 1, self._device.index if on_gpu else None, prefetch_queue_depth=1)
        with pipeline:
            names = "encoded", "numbers", "size", "colour"
            encoded, numbers, size, colour = (fn.external_source(name=name) for name in names)
            place = {"device": "mixed", "affine": False} if on_gpu else {"device": "cpu"}
            frames = fn.decoders.video(encoded, frames=numbers, pad_mode="none", **place)
            frames = fn.resize(frames, size=size, interp_type=types.INTERP_CUBIC, antialias=True)
            frames = fn.crop(frames, crop=(self._side, self._side))
            frames = fn.coord_transform(frames, M=colour, dtype=types.UINT8)
            pipeline.set_outputs(fn.transpose(frames, perm=(0, 3, 1, 2)))
        with _refusals():
            pipeline.build()
        return pipeline


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, KeyError, TypeError, MemoryError) as error:  # DALI's C++ errors come as these too
        raise RuntimeError(str(error)) from error


def _rgb_to_yuv(red: float, blue: float) -> np.ndarray:
    luma, primaries = np.array([red, 1 - red - blue, blue]), np.eye(3)
    return np.stack([luma, (primaries[2] - luma) / (1 - blue), (primaries[0] - luma) / (1 - red)])


# DALI converts all video with BT.601's matrix. This undoes that and applies BT.709's, but cannot restore what
# DALI has clipped, so the most saturated colours stay slightly off.
_TO_BT709 = (np.linalg.inv(_rgb_to_yuv(0.2126, 0.0722)) @ _rgb_to_yuv(0.299, 0.114)).astype(np.float32)
