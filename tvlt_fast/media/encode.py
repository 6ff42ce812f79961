"""Writing a video file from frames and a waveform, piece by piece."""

import fractions
from os import PathLike
from pathlib import Path
from typing import Any, Self

import av
import numpy as np

from .sound import SAMPLE_RATE


class VideoWriter:
    """Add the streams with `add_video` and `add_audio`, then write to them in any order."""

    def __init__(self, path: str | PathLike, container: str | None = None, **options: str) -> None:
        self._file = av.open(f"file:{Path(path).absolute()}", "w", container, container_options=options)
        self._frames = self._samples = 0
        self.video: Any = None
        self.audio: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_details: object) -> None:
        with self._file:
            for stream in (self.video, self.audio):
                if stream is not None and kind is None:
                    self._file.mux(stream.encode(None))

    def add_video(
        self, codec: str, size: tuple[int, int], rate: fractions.Fraction | int, pixels: str = "yuv420p", **options: str
    ) -> None:
        width, height = size
        self.video = self._file.add_stream(codec, rate, options, width=width, height=height, pix_fmt=pixels)
        self.video.codec_context.thread_count = 1

    def add_audio(self, codec: str, rate: int = SAMPLE_RATE, layout: str = "mono", **options: str) -> None:
        self.audio = self._file.add_stream(codec, rate, options, layout=layout)

    def write_frame(self, rgb: np.ndarray, number: int | None = None) -> None:
        """`rgb` is uint8 [height, width, 3]. A `number` beyond the next leaves the last frame on screen till then."""
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
        frame.pts = self._frames if number is None else number
        self._frames = frame.pts + 1
        self._file.mux(self.video.encode(frame))

    def write_sound(self, samples: np.ndarray, at: int | None = None) -> None:
        """`samples` is float [samples] or [channels, samples], at the stream's rate, from sample `at` on."""
        planes = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
        encoder = self.audio.codec_context
        frame = av.AudioFrame.from_ndarray(planes, "fltp", encoder.layout.name)
        frame.sample_rate = encoder.sample_rate
        frame.pts = self._samples if at is None else at
        self._samples = frame.pts + frame.samples
        self._file.mux(self.audio.encode(frame))
