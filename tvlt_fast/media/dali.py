"""Decoding, resizing and cropping with NVIDIA DALI: on NVDEC for a GPU, and on DALI's own FFmpeg for a CPU.

Frames are chosen by frames.py, as for PyAV. A worker then copies just the packets that a clip needs into one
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
from torch import Tensor

from . import headers
from .container import Container
from .frames import Run, is_clean_start, plan_runs, stretches
from .picture import Canvas, Orientation, is_plain, scaled_size

GPU_CODECS, CPU_CODECS = ("h264", "hevc", "vp9", "vp8", "av1"), ("vp9", "vp8")
BATCH = 64  # clips decoded at once
_BT709, _BT601 = (1,), (2, 5, 6)  # FFmpeg's numbers for colour matrices; 2 is untagged


@dataclasses.dataclass(frozen=True)
class Packed:
    """The wanted frames of one clip, still encoded."""

    video: bytes  # a Matroska file
    numbers: list[int]  # of its wanted frames
    size: tuple[int, int]  # to resize to, before the crop
    orientation: Orientation
    is_bt709: bool

    def __len__(self) -> int:
        return len(self.numbers)


class Unfit(Exception):
    """Why a video is left to PyAV."""


def pack(file: Container, times: Sequence[float], canvas: Canvas, codecs: Collection[str], bt709: bool) -> Packed:
    if canvas.letterbox or canvas.height != canvas.width:
        raise Unfit("only square crops are made with DALI")
    decoder = file.decoder(file.video)
    codec = decoder.codec.canonical_name
    if codec not in codecs:
        raise Unfit(f"DALI does not decode {codec} here")
    plans = [plan_runs(file, stretch) for stretch in stretches(file, times)]
    runs = [run for plan in plans for run in plan or []]
    if not all(plans) or not all(map(_stands_alone, runs)):
        raise Unfit("frames cannot be told by their numbers, as in an open group of pictures")
    if codec in headers.IDR_CODECS and not all(headers.has_idr(run.packets[0], codec) for run in runs):
        raise Unfit("a key frame is not a clean start")
    if codec in headers.IDR_CODECS and not all(headers.looks_whole(packet) for run in runs for packet in run.packets):
        raise Unfit("a frame looks damaged, which NVDEC would conceal")
    # Only a decoded frame tells its orientation and colour for certain, and in the other codecs, that it is a start.
    key_frames = [_key_frame(decoder, run) for run in (runs[:1] if codec in headers.IDR_CODECS else runs)]
    key = key_frames[0]
    if not is_plain(file, key):
        raise Unfit("DALI does not map HDR, crop as a container asks, or show transparency")
    if key.format.name not in ("yuv420p", "yuvj420p") or key.width % 2 or key.height % 2:
        raise Unfit(f"DALI is given 8-bit 4:2:0 of an even size only, not {key.format.name} {key.width} x {key.height}")
    if key.colorspace not in _BT601 + _BT709 * bt709:
        raise Unfit("DALI knows the BT.601 colour matrix only")
    orientation = Orientation.of(key)
    size = scaled_size(file, key, canvas, orientation)
    video, numbers = _remux(file, runs)
    return Packed(video, numbers, size, orientation, key.colorspace in _BT709)


def _key_frame(decoder: Any, run: Run) -> Any:
    decoder.flush_buffers()
    decoder.skip_frame = "DEFAULT"
    frames = decoder.decode(run.packets[0]) + decoder.decode(None)
    key = frames[0] if frames else None
    decoder.flush_buffers()
    if key is None or key.is_corrupt or key.interlaced_frame or not is_clean_start(decoder, key):
        raise Unfit("a key frame is damaged, interlaced or not a clean start")
    return key


def _stands_alone(run: Run) -> bool:
    """Every packet then decodes to one frame, and they are shown in the order of their timestamps."""
    stamps = [packet.pts for packet in run.packets]
    return min(stamps) == stamps[0] and len(set(stamps)) == len(stamps) and not any(p.is_corrupt for p in run.packets)


def _remux(file: Container, runs: list[Run]) -> tuple[bytes, list[int]]:
    """One file for all the runs, as DALI makes a new decoder for each file. Its frames are numbered from 0."""
    numbered: list[tuple[int, Any]] = []
    wanted = []
    for run in runs:
        stamps = sorted(packet.pts for packet in run.packets)
        numbers = {stamp: number for number, stamp in enumerate(stamps, len(numbered))}
        numbered += [(numbers[packet.pts], packet) for packet in run.packets]
        wanted += [numbers[stamp] for stamp in run.shown]
    delay = max(at - number for at, (number, _) in enumerate(numbered))
    ticks = max(round(0.04 / float(file.video.time_base)), 1)  # any steady rate will do
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as writer:
        stream = writer.add_stream_from_template(file.video, opaque=True)
        for at, (number, source) in enumerate(numbered):
            packet = av.Packet(source)  # the demuxer's own packet may be decoded by PyAV later
            packet.stream = stream
            packet.time_base = file.video.time_base
            packet.is_keyframe = source.is_keyframe
            packet.pts = number * ticks
            packet.dts = (at - delay) * ticks
            packet.duration = ticks
            writer.mux(packet)
    return buffer.getvalue(), wanted


class DaliDecoder:
    """Decodes packed clips. It raises ImportError without DALI, and RuntimeError for what DALI refuses."""

    def __init__(self, device: torch.device, canvas: Canvas, to_host: bool = False) -> None:
        self._device = device
        self._side = canvas.height
        self._to_host = to_host
        self._pipeline: Any = self._build()

    def frames(self, clips: Sequence[Packed]) -> list[Tensor]:
        """Decode each clip to uint8 [frames, 3, side, side], on the device unless `to_host`."""
        return [frames for at in range(0, len(clips), BATCH) for frames in self._decode(clips[at : at + BATCH])]

    def _decode(self, clips: Sequence[Packed]) -> list[Tensor]:
        pipeline = self._pipeline or self._build()
        self._pipeline = None  # one that has failed cannot run again
        distinct = [np.unique(np.array(clip.numbers, np.int32), return_inverse=True) for clip in clips]
        with _refusals():
            (outputs,) = pipeline.run(
                encoded=[np.frombuffer(clip.video, np.uint8) for clip in clips],
                numbers=[numbers for numbers, _ in distinct],
                size=[np.array(clip.size, np.float32) for clip in clips],
                colour=[_TO_BT709 if clip.is_bt709 else np.eye(3, dtype=np.float32) for clip in clips],
            )
            outputs = outputs.as_cpu() if self._to_host else outputs
            decoded = []
            for at, (clip, (_, repeats)) in enumerate(zip(clips, distinct, strict=True)):
                frames = torch.from_dlpack(outputs[at])[repeats.tolist()]  # a copy, as DALI reuses its buffers
                frames = frames.transpose(-1, -2) if clip.orientation.transposed else frames
                decoded.append(frames.flip(clip.orientation.flipped_axes))
        if decoded[0].is_cuda:
            torch.cuda.current_stream(self._device).synchronize()  # the copies, before DALI has its buffers back
        self._pipeline = pipeline
        return decoded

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
    luma = np.array([red, 1 - red - blue, blue])
    primaries = np.eye(3)
    return np.stack([luma, (primaries[2] - luma) / (1 - blue), (primaries[0] - luma) / (1 - red)])


# DALI converts all video with BT.601's matrix. This undoes that and applies BT.709's, but cannot restore what
# DALI has clipped, so the most saturated colours stay slightly off.
_TO_BT709 = (np.linalg.inv(_rgb_to_yuv(0.2126, 0.0722)) @ _rgb_to_yuv(0.299, 0.114)).astype(np.float32)
