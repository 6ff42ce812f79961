"""Videos for the loader's benchmarks, shaped like downloads: H.264 with B-frames, 30 frames a second, stereo AAC."""

import itertools
from pathlib import Path

import av
import numpy as np
import scipy.ndimage

from tvlt_fast.media.encode import VideoWriter

RATE, LOOP_SECONDS = 30, 5  # a key frame starts each loop
BITS_A_SECOND = {360: 600_000, 1080: 4_000_000}


def write_loop(path: Path, height: int) -> Path:
    """Two textures that slide over each other, so that the encoder has detail and motion to spend its bits on."""
    random = np.random.default_rng(0)
    width = height * 16 // 9
    fields = (
        scipy.ndimage.gaussian_filter(random.normal(size=(height, width, 3)), (s, s, 0)) for s in (2, height / 30)
    )
    fine, coarse = ((64 + 20 * field / field.std()).clip(0, 127).astype(np.uint8) for field in fields)
    with VideoWriter(path) as writer:
        options = {"b": str(BITS_A_SECOND[height]), "g": str(RATE * LOOP_SECONDS), "sc_threshold": "0"}
        options["x264-params"] = "bframes=3:b-adapt=0"  # left to choose, it would use none for such even motion
        writer.add_video("libx264", (width, height), RATE, preset="faster", **options)
        writer.add_audio("aac", layout="stereo", b="128000")
        for number in range(RATE * LOOP_SECONDS):
            writer.write_frame(np.roll(fine, number, 1) + np.roll(coarse, 3 * number, 0))
        noise = random.normal(size=(2, 44_100 * LOOP_SECONDS))
        writer.write_sound(0.2 * scipy.ndimage.gaussian_filter1d(noise, 3) + 0.005 * noise)
    return path


def repeat(loop: Path, path: Path, seconds: int) -> Path:
    """Any length costs only a copy of the packets."""
    with av.open(loop) as reader, av.open(path, "w", container_options={"movflags": "faststart"}) as writer:
        packets = [
            packet for packet in reader.demux() if packet.size and (packet.stream.type == "video" or packet.pts >= 0)
        ]
        streams = {stream.type: writer.add_stream_from_template(stream) for stream in reader.streams}
        sound_frames = itertools.count()
        for lap in range(seconds // LOOP_SECONDS):
            for source in sorted(packets, key=lambda packet: packet.dts * packet.time_base):
                packet = av.Packet(source)
                shift = round(lap * LOOP_SECONDS / source.time_base)
                packet.stream = streams[source.stream.type]
                packet.time_base = source.time_base
                packet.is_keyframe = source.is_keyframe
                packet.duration = source.duration
                if source.stream.type == "video":
                    packet.pts = source.pts + shift
                    packet.dts = source.dts + shift
                else:
                    packet.pts = packet.dts = 1024 * next(sound_frames)
                writer.mux(packet)
    return path
