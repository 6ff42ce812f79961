"""An open media file: its streams, its clock, how much of it is really there, and seeking that is checked."""

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import av
from av.stream import Discard, Disposition

from ..errors import MediaError

MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS = 16_384**2, 8_192**2
MAX_CHANNELS = 64
SAMPLE_RATES = range(1_000, 768_001)


class Container:
    """Times are seconds on one clock for all streams, counted from the first frame that is displayed."""

    def __init__(self, path: str | os.PathLike, byte_range: tuple[int, int] | None = None) -> None:
        """`byte_range`, as (offset, size), names a file stored inside another, such as a shard."""
        self.name, path = os.fspath(path), Path(path).absolute()
        if byte_range:
            self.name += f" at byte {byte_range[0]}"
        with self.reporting():
            size = path.stat().st_size
            if not path.is_file():
                raise self.error("it is not a file")
            offset, self.size = byte_range or (0, size)
            if size == 0 or offset + self.size > size:
                raise self.error("the file is empty" if size == 0 else "the file has been cut short")
            # An explicit protocol keeps a colon in a name literal, and a playlist from reaching the network.
            url = f"subfile,,start,{offset},end,{offset + self.size},,:file:{path}" if byte_range else f"file:{path}"
            options = {"protocol_whitelist": "file,subfile" if byte_range else "file", "pattern_type": "none"}
            try:
                self.av = av.open(url, container_options=options, metadata_errors="ignore")
            except (av.InvalidDataError, EOFError) as error:
                raise self.error("it is not a media file, or its header or index is missing") from error
        videos = [each for each in self.av.streams.video if not each.disposition & Disposition.attached_pic]
        self.video, self.audio = _preferred(videos), _preferred(self.av.streams.audio)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.av.close()
        if isinstance(error, av.FFmpegError | OSError):
            raise self._translated(error) from error

    def error(self, reason: str) -> MediaError:
        return MediaError(self.name, reason)

    def _translated(self, error: Any) -> MediaError:
        return self.error(error.strerror or str(error))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise self._translated(error) from error

    @property
    def is_still(self) -> bool:
        name = self.av.format.name
        return self.video is not None and (name == "image2" or name.endswith("_pipe"))

    @property
    def has_display_times(self) -> bool:
        """AVI stores the order of decoding only; when a frame is shown is known once it is decoded."""
        return self.av.format.name != "avi"

    def decoder(self, stream: Any) -> Any:
        decoder = stream.codec_context
        if decoder is None:
            raise self.error(f"FFmpeg has no decoder for its {stream.type} stream")
        if not decoder.is_open:
            self._check_limits(decoder)
            decoder.thread_count = 1  # loaders run a process a core, and FFmpeg's threads can deadlock after a fork
        return decoder

    def _check_limits(self, decoder: Any) -> None:
        if decoder.type == "video":
            limit = MAX_IMAGE_PIXELS if self.is_still else MAX_VIDEO_PIXELS
            if not 0 < decoder.width * decoder.height <= limit:
                raise self.error(f"its frames are {decoder.width} x {decoder.height}; the limit is {limit:,} pixels")
        elif decoder.channels > MAX_CHANNELS:
            raise self.error(f"its sound has {decoder.channels} channels; the limit is {MAX_CHANNELS}")
        elif decoder.sample_rate not in SAMPLE_RATES:
            limits = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} Hz"
            raise self.error(f"its sound is sampled at {decoder.sample_rate:,} Hz; the limits are {limits}")

    @functools.cached_property
    def _main(self) -> Any:
        if self.video is None and self.audio is None:
            raise self.error("it has neither a video nor an audio stream")
        return self.video or self.audio

    @functools.cached_property
    def origin(self) -> float:
        """The container's own time of our time zero. Read before any seek."""
        stream = self._main
        if stream.type == "audio":
            return float((stream.start_time or 0) * stream.time_base)
        first = next((packet for packet in self._demux(stream) if packet.is_keyframe), None)
        if first is None:
            raise self.error("its video stream has no frames")
        if first.pts is None and first.dts is None:
            raise self.error("its frames have no timestamps; remux it, for example into MP4")
        if not self.has_display_times:
            return float(first.dts * stream.time_base)
        # An edit list hides frames before start_time; a recording that begins mid-stream cannot show them.
        shown = first.dts if first.pts is None else first.pts
        return float(max(shown, shown if stream.start_time is None else stream.start_time) * stream.time_base)

    def seconds(self, stream: Any, stamp: int) -> float:
        numerator, denominator = self._time_bases[stream.index]
        return stamp * numerator / denominator - self.origin

    @functools.cached_property
    def _time_bases(self) -> dict[int, tuple[int, int]]:
        """PyAV makes a new Fraction at each access, which for every packet adds up."""
        return {each.index: each.time_base.as_integer_ratio() for each in (self.video, self.audio) if each}

    @functools.cached_property
    def duration(self) -> float:
        """The length of the part that is really there, whatever the header says. 0 for a still image."""
        if self.is_still:
            return 0.0
        ends = [end for each in (self.video, self.audio) if each and (end := self._cut_off_at(each)) is not None]
        duration = min(ends) if ends else self._stream_end(self._main)
        if duration <= 0:
            raise self.error("it ends before its first frame")
        return duration

    @property
    def sound_duration(self) -> float:
        return self._stream_end(self.audio) if self.audio else 0.0

    @property
    def truncation(self) -> str | None:
        if (promised := self._promised_duration()) > self.duration:
            return f"it is truncated: its data ends at {self.duration:.2f} s of {promised:.2f} s"
        return None

    def _promised_duration(self) -> float:
        """What the header says, if that is over a second more than there is; otherwise `duration`."""
        stream = self._main
        if stream.frames and stream.duration:
            ticks = stream.duration if self.has_display_times else stream.frames  # FFmpeg corrects an AVI's duration
            promised = float(ticks * stream.time_base)
            return promised if self._cut_off_at(stream) is not None or promised > self.duration + 1 else self.duration
        if self.av.duration and self._ends_everywhere() + 1 < self.av.duration / av.time_base:
            return self.av.duration / av.time_base
        return self.duration

    def _ends_everywhere(self) -> float:
        """On the container's own clock, as Matroska's duration is, and counting sound that outlasts the picture."""
        return self.origin + max(self.duration, self.sound_duration)

    def _cut_off_at(self, stream: Any) -> float | None:
        """When the first packet that the index places beyond the end of the file is due, if there is one."""
        if "mp4" not in self.av.format.name or not stream.frames:
            return None
        entries = stream.index_entries
        whole = bisect.bisect(range(len(entries)), self.size, key=lambda at: entries[at].pos + entries[at].size)
        return None if whole == len(entries) else self.seconds(stream, entries[whole].timestamp)

    def _stream_end(self, stream: Any) -> float:
        """From the last packets. Headers err both ways: FFmpeg's own understate variable-rate video."""
        claimed = (self.av.duration or 0) / av.time_base
        rate = getattr(stream, "guessed_rate", None)
        end, usual = 0.0, float(1 / rate) if rate else 0.0
        for packet in self.packets_from(stream, max(claimed - 1, 0)):
            if (stamp := self.stamp(packet)) is not None and not (packet.is_corrupt or packet.is_discard):
                end = max(
                    end, self.seconds(stream, stamp) + (float((packet.duration or 0) * stream.time_base) or usual)
                )
        return end

    def stamp(self, packet: Any) -> int | None:
        return packet.pts if packet.pts is not None and self.has_display_times else packet.dts

    def _demux(self, stream: Any) -> Iterator[Any]:
        for each in self.av.streams:  # the other streams' data is then not even read
            each.discard = Discard.default if each.index == stream.index else Discard.all
        return (packet for packet in self.av.demux(stream) if packet.size)

    def packets_from(self, stream: Any, time: float) -> Iterator[Any]:
        """The stream's packets from a key frame at or before `time`, or from its very start.

        Some containers land after the time asked for, so the landing is checked and the seek repeated earlier.
        """
        main, origin = self._main, self.origin
        for back in itertools.chain([0], (4**power for power in itertools.count())):
            at_start = time - back < -1
            stamp = round((origin + time - back) / main.time_base)
            for each in self.av.streams:
                each.discard = Discard.default
            try:
                self.av.seek(stamp, stream=main)
            except av.FFmpegError:
                if not at_start:
                    continue
                self.av.seek(stamp, stream=main, backward=False)  # nothing lies before: take the first after
            packets = self._demux(stream)
            if self.av.format.name == "mpeg" and not at_start:
                packets = _after_first_blocks(packets)
            packets = itertools.dropwhile(lambda each: not each.is_keyframe or self.stamp(each) is None, packets)
            if (first := next(packets, None)) is None:
                if at_start:
                    return packets
            elif at_start or self.seconds(stream, self.stamp(first) or 0) <= time + 1e-6:
                return itertools.chain([first], packets)
        raise AssertionError("unreachable")


def _preferred(streams: Any) -> Any:
    """The stream that a player would pick: the one flagged as default, else the first."""
    return min(streams, key=lambda each: not each.disposition & Disposition.default, default=None)


def _after_first_blocks(packets: Iterator[Any]) -> Iterator[Any]:
    """An MPEG program stream stamps blocks, not frames. In the block that a seek lands in, the stamps are off."""
    blocks = set()
    for packet in packets:
        blocks.add(packet.pos)
        if len(blocks - {None}) > 2:
            return itertools.chain([packet], packets)
    return packets
