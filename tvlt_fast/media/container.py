"""An open media file: its streams, its clock, how much of it is really there, and seeking that is checked."""

import bisect
import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import av
from av.stream import Disposition

from ..errors import MediaError
from ..remote import blocks, store
from . import audio_decoder, clock, demuxing, headers, images, recent

MAX_VIDEO_PIXELS = 8_192**2
MAX_CHANNELS = 64
SAMPLE_RATES = range(1_000, 768_001)
MAX_REFRESH_FRAMES = 1024  # how long the picture may take to build up at the start of a file
MAX_OVERHANG = 1.0  # seconds of sound after the last frame that are taken for an encoder's padding, and dropped
KEEP_OPEN_SECONDS = 60  # a file without an index that is longer than this stays open for its next window

# FFmpeg's names of formats.
SPLICED = ("mpegts", "mpeg")  # made to be joined, so each part says how it is decoded
PROBED = (*SPLICED, "ogg", "flac")  # sought by bisection, which a second clock leads astray
STAMPED = ("matroska,webm", "flv")  # every packet has a time of its own, and the index is optional
COUNTED = ("mp3", "aac", "ac3", "eac3")  # a packet's time is known by counting all before it
# These stamp blocks or pages, not packets. In so many from where a seek lands, FFmpeg's stamps can be a second off.
MISSTAMPED_BLOCKS = {"mpeg": 2, "ogg": 1}

ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore transparency
# PyAV 18 raises on tags that are not UTF-8 unless it is told not to; 19 neither raises nor takes the argument.
LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_NUMBERED_SERIES = re.compile(r".*%\d*d.*")  # FFmpeg would read 1%d.jpg as 10.jpg, 11.jpg and so on


class Container:
    """An open media file. Times are seconds on one clock for all streams, from the first displayed frame."""

    def __init__(
        self, path: str | os.PathLike, byte_range: tuple[int, int] | None = None, name: str = "", is_ours: bool = False
    ) -> None:
        """`byte_range`, as (offset, size), names a file stored inside another, such as a shard.

        A file that `prepare` wrote `is_ours`. Its header says all, so its first frame, which lies far off, is not read.
        """
        self._is_ours = is_ours
        self.name = name or os.fspath(path) + (f" at byte {byte_range[0]}" if byte_range else "")
        self._source = path, byte_range
        with self.reporting():
            if store.is_url(path):
                converted = self._open_remote(str(path), byte_range)
            else:
                converted = self._open_local(Path(path).absolute(), byte_range)
        self.format = self.av.format.name
        videos = [stream for stream in self.av.streams.video if not stream.disposition & Disposition.attached_pic]
        self.video = demuxing.preferred(videos)
        self.audio = demuxing.preferred(self.av.streams.audio)
        self._audio_decoder: Any = self.audio.codec_context if self.audio else None
        self.is_still = self.video is not None and (self.format == "image2" or self.format.endswith("_pipe"))
        self._is_converted = converted is not None
        if converted:
            self.is_still = converted.is_still
        self.lost_sound: list[tuple[float, float]] = []  # the time and length of each packet that did not decode
        self._demuxer = recent.demuxers.take(self._identity) or self.av  # the decoders are always this file's own
        self._is_worth_keeping = self._demuxer is not self.av

    def _open_local(self, path: Path, byte_range: tuple[int, int] | None) -> images.Converted | None:
        status = path.stat()
        if not path.is_file():
            raise self.error("it is not a file")
        offset, self.size = byte_range or (0, status.st_size)
        if 0 in (status.st_size, self.size):
            raise self.error("the file is empty")
        if offset + self.size > status.st_size:
            raise self.error("the file has been cut short")
        self._identity: tuple = path, byte_range, status.st_ino, status.st_size, status.st_ctime_ns
        # An explicit protocol keeps a colon in a name literal, and a playlist from reaching the network.
        url = f"file:{path}"
        options = {"protocol_whitelist": "file"}
        if byte_range:
            url = f"subfile,,start,{offset},end,{offset + self.size},,:{url}"
            return self._open(url, {"protocol_whitelist": "file,subfile"}, None)
        if _NUMBERED_SERIES.fullmatch(url):
            options["pattern_type"] = "none"
        with path.open("rb") as file:
            return self._open(url, options, images.convert(file, self.name))

    def _open_remote(self, url: str, byte_range: tuple[int, int] | None) -> images.Converted | None:
        file: Any = blocks.RemoteFile(url, byte_range)
        self.size = file.size
        if not file.read(1):
            raise self.error("the file is empty")
        self._identity = url, byte_range, blocks.cache.generation
        file.seek(0)
        converted = None if byte_range else images.convert(file, self.name)
        file.seek(0)
        return self._open(file, {"protocol_whitelist": "none"}, converted)  # so a playlist can open nothing

    def _open(self, source: Any, options: dict[str, str], converted: images.Converted | None) -> Any:
        if self._is_ours:
            options = options | {"probesize": "32"}  # the least
        try:
            self.av: Any = av.open(converted.video if converted else source, "r", container_options=options, **LENIENT)
        except (av.InvalidDataError, EOFError) as error:
            raise self.error("it is not a media file, or its header or index is missing") from error
        return converted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._demuxer is not self.av:
            self.av.close()
        if self._is_worth_keeping:
            recent.demuxers.keep(self._identity, self._demuxer)
        else:
            self.av.close()
        if isinstance(error, av.FFmpegError | OSError):
            raise self._translated(error) from error

    def reopened(self) -> "Container":
        """Open the file again, for a reader with its own position in it."""
        return Container(*self._source, self.name, self._is_ours)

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
    def has_display_times(self) -> bool:
        """False for AVI, which stores only the order of decoding."""
        return self.format != "avi"

    def decoder(self, stream: Any) -> Any:
        if stream.codec_context is None:
            raise self.error(f"FFmpeg has no decoder for its {stream.type} stream")
        decoder = self._video_decoder if stream.type == "video" else self._audio_decoder
        if not decoder.is_open:
            self._check_limits(stream.codec_context)
            decoder.thread_count = 1  # loaders run a process a core, and FFmpeg's threads can deadlock after a fork
            if self.is_still and decoder.name == "mjpeg":
                decoder.options = {"err_detect": "explode"}  # or half a JPEG would be padded out
        return decoder

    def fresh_audio_decoder(self) -> Any:
        """Return a decoder that gives the very samples that it would if the file had just been opened."""
        self._audio_decoder = audio_decoder.renewed(self.decoder(self.audio), self.audio.time_base)
        return self.decoder(self.audio)

    @functools.cached_property
    def _video_decoder(self) -> Any:
        decoder = self.video.codec_context
        if decoder.name in ALPHA_DECODERS and ("alpha_mode", "1") in demuxing.tags(self.video):
            return av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        return decoder

    @functools.cached_property
    def crop(self) -> headers.Crop:
        return headers.container_crop(self.av, self.video)

    def _check_limits(self, decoder: Any) -> None:
        if decoder.type == "video":
            limit = images.MAX_PIXELS if self.is_still else MAX_VIDEO_PIXELS
            if not decoder.width * decoder.height:
                raise self.error("its picture does not decode")
            if decoder.width * decoder.height > limit:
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
        if self._is_ours:
            return 0.0
        stream = self._main
        if stream.type == "audio":
            return float((stream.start_time or 0) * stream.time_base)
        packets = demuxing.demux(self.av, stream)
        first = next((packet for packet in packets if packet.is_keyframe), None)
        if first is None:
            raise self.error("its video stream has no frames")
        if first.pts is None and first.dts is None:
            raise self.error("its frames have no timestamps; remux it, for example into MP4")
        if not self.has_display_times:
            return float(first.dts * stream.time_base)
        # An edit list hides frames before start_time; a recording that begins mid-stream cannot show them.
        shown = first.dts if first.pts is None else first.pts
        if stream.codec_context and stream.codec_context.name == "h264" and not headers.has_idr(first, "h264"):
            shown = max(shown, self._first_whole_frame(itertools.chain([first], packets)) or shown)
        return float(max(shown, shown if stream.start_time is None else stream.start_time) * stream.time_base)

    def _first_whole_frame(self, packets: Iterator[Any]) -> int | None:
        """Its timestamp. The H.264 decoder gives no frame until a gradual refresh is complete."""
        decoder = self.decoder(self.video)
        for packet in itertools.islice(packets, MAX_REFRESH_FRAMES):
            with contextlib.suppress(av.InvalidDataError):
                for frame in decoder.decode(packet):
                    return frame.pts
        return None

    def seconds(self, stream: Any, stamp: int) -> float:
        numerator, denominator = self._time_bases[stream.index]
        return stamp * numerator / denominator - self.origin

    @functools.cached_property
    def _streams(self) -> list[Any]:
        return [stream for stream in (self.video, self.audio) if stream]

    @functools.cached_property
    def _time_bases(self) -> dict[int, tuple[int, int]]:
        """PyAV makes a new fraction at each access, which for every packet adds up."""
        return {stream.index: (stream.time_base.numerator, stream.time_base.denominator) for stream in self._streams}

    @functools.cached_property
    def _splices(self) -> clock.Splices | None:
        if self.format not in PROBED:
            return None
        notes = recent.notes_on(self._identity)
        if not notes.is_probed:
            notes.splices = self._find_splices()
            notes.is_probed = True
        if notes.splices and self.format not in SPLICED:
            raise self._restart_error()
        return notes.splices

    def _find_splices(self) -> clock.Splices | None:
        _ = self.origin  # read before the demuxer moves
        demuxing.read_only(self.av, self._streams)
        if self.format not in SPLICED:
            is_steady = clock.never_restarts(self.av, self._main, self.size)
            return None if is_steady else clock.find_splices(self.av, self._streams, may_jump=False)
        if recent.is_marked_steady(self._identity, self.size):
            return None
        splices = clock.find_splices(self.av, self._streams, may_jump=True)
        if splices is None:
            recent.mark_steady(self._identity, self.size)
        return splices

    def _restart_error(self) -> MediaError:
        return self.error("its clock starts again part of the way through; join its parts with ffmpeg's concat demuxer")

    @functools.cached_property
    def _lacks_index(self) -> bool:
        """Each seek then reads all that lies before its target."""
        if self._is_worth_keeping or self.format in COUNTED:
            return True
        if self.format not in STAMPED:
            return False
        with contextlib.suppress(av.FFmpegError):
            self._seek(0.0)  # Matroska's index is loaded by the first seek
        entries = self._main.index_entries
        return not len(entries) or entries[len(entries) - 1].pos < self.size / 2

    @functools.cached_property
    def duration(self) -> float:
        """The length of the part that is really there, whatever the header says. 0 for a still image."""
        if self.is_still:
            return 0.0
        ends = [end for end in map(self._cut_off_at, self._streams) if end is not None]
        duration = min(ends) if ends else self._end_of_playback()
        if duration <= 0:
            raise self.error("it ends before its first frame")
        return duration

    def _end_of_playback(self) -> float:
        """Where the picture ends, unless the sound goes on well beyond it. The last frame then stays on screen."""
        end = self._stream_end(self._main)
        claimed = (self.av.duration or math.inf) / av.time_base  # saves most files a seek
        may_go_on = self.video and self.audio and claimed > end + MAX_OVERHANG
        return self.sound_duration if may_go_on and self.sound_duration > end + MAX_OVERHANG else end

    @property
    def sound_duration(self) -> float:
        return self._stream_end(self.audio) if self.audio else 0.0

    @property
    def truncation(self) -> str | None:
        promised = self._promised_duration()
        if promised > self.duration:
            return f"it is truncated: its data ends at {self.duration:.2f} s of {promised:.2f} s"
        return None

    def _promised_duration(self) -> float:
        """What the header says, if that is over a second more than there is; otherwise `duration`."""
        stream = self._main
        if self._splices:
            return self.duration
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
        if "mp4" not in self.format or not stream.frames or self._is_converted:
            return None
        entries = stream.index_entries
        whole = bisect.bisect(range(len(entries)), self.size, key=lambda at: entries[at].pos + entries[at].size)
        return None if whole == len(entries) else self.seconds(stream, entries[whole].timestamp)

    def _stream_end(self, stream: Any) -> float:
        if not self._lacks_index:
            return self._read_end(stream)
        ends = recent.notes_on(self._identity).ends
        if stream.index not in ends:
            ends[stream.index] = self._read_end(stream)
        self._is_worth_keeping |= ends[stream.index] > KEEP_OPEN_SECONDS
        return ends[stream.index]

    def _read_end(self, stream: Any) -> float:
        """From the last packets. Headers err both ways: FFmpeg's own understate variable-rate video."""
        if self._splices:
            claimed = self._splices.end - self.origin
        elif self.format in STAMPED and self._lacks_index:
            claimed = 0  # it is all read in any case, and this way a second clock is noticed
        else:
            claimed = (self.av.duration or 0) / av.time_base
        rate = getattr(stream, "guessed_rate", None)
        usual_length = float(1 / rate) if rate else 0.0
        tick = float(stream.time_base)
        end = 0.0
        for packet in self.packets_from(stream, max(claimed - 1, 0)):
            stamp = self.stamp(packet)
            if stamp is not None and not (packet.is_corrupt or packet.is_discard):
                end = max(end, self.seconds(stream, stamp) + ((packet.duration or 0) * tick or usual_length))
        return end

    def stamp(self, packet: Any) -> int | None:
        return packet.pts if packet.pts is not None and self.has_display_times else packet.dts

    def packets_from(self, stream: Any, time: float) -> Iterator[Any]:
        """Yield the stream's packets from a key frame at or before `time`, or from its very start.

        Some containers land after the time asked for, so the landing is checked and the seek repeated earlier.
        """
        for earlier in demuxing.ever_earlier(time):
            at_start = earlier < demuxing.BEFORE_START
            try:
                self._seek(earlier)
            except av.FFmpegError:
                if not at_start:
                    continue
                self._seek(earlier, backward=False)  # nothing lies before: take the first after
            packets = demuxing.demux(self._demuxer, stream)
            if self._splices:
                packets = self._splices.restamped(stream, packets)
            if self.format in MISSTAMPED_BLOCKS and not at_start:
                packets = demuxing.after_first_blocks(packets, MISSTAMPED_BLOCKS[self.format])
            packets = itertools.dropwhile(lambda packet: not packet.is_keyframe or self.stamp(packet) is None, packets)
            if stream is self._main and not stream.frames:  # a table of all frames has one clock by its nature
                packets = self._on_one_clock(stream, packets)
            first = next(packets, None)
            if first is None:
                if at_start:
                    return packets
            elif at_start or self.seconds(stream, self.stamp(first) or 0) <= time + 1e-6:
                return itertools.chain([first], packets)
        raise AssertionError("unreachable")

    def _seek(self, time: float, backward: bool = True) -> None:
        main = self._main
        time += self.origin
        splices = self._splices
        demuxing.read_only(self._demuxer, self._demuxer.streams)
        if splices:
            self._demuxer.seek(splices.byte_before(time), unsupported_byte_offset=True)
        else:
            self._demuxer.seek(round(time / float(main.time_base)), stream=main, backward=backward)

    def _on_one_clock(self, stream: Any, packets: Iterator[Any]) -> Iterator[Any]:
        allowed = clock.MAX_STEP_BACK / float(stream.time_base)
        last = None
        for packet in packets:
            if packet.dts is not None and not packet.is_discard:
                if last is not None and packet.dts < last - allowed and packet.is_keyframe:
                    raise self._restart_error()
                last = packet.dts
            yield packet
