"""Test videos in which every frame and every moment of sound says when it is."""

import contextlib
import os
from fractions import Fraction

import av
import numpy as np

from tvlt_fast.media.encode import VideoWriter

RED, GREEN = (200, 60, 60), (60, 180, 80)


def picture(number, width=128, height=96):
    """Frame `number` in binary along the top of the centre square; red below on the left, green on the right."""
    rgb = np.zeros((height, width, 3), np.uint8)
    rgb[height // 2 :, : width // 2], rgb[height // 2 :, width // 2 :] = RED, GREEN
    side = min(width, height)
    bits = np.clip((np.arange(width) - (width - side) // 2) * 12 // side, 0, 11)
    rgb[: height // 2] = (40 + 180 * (number >> bits & 1))[:, None]
    return rgb


def numbers_of(frames):
    bits = np.asarray(frames)[:, 1, 50, ((np.arange(12) + 0.5) * 224 / 12).astype(int)] > 130
    return (bits << np.arange(12)).sum(1).tolist()


def sweep(times):
    """A rising tone, so that sound which is early or late by even a millisecond does not match."""
    return 0.25 * np.sin(2 * np.pi * (600 * times + 20 * times**2))


@contextlib.contextmanager
def keeping_scheduling_policy():
    """Run by root, the SVT-AV1 encoder gives the calling thread real-time priority, and never takes it back."""
    policy = os.sched_getscheduler(0)
    priority = os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, priority)


def write_video(
    path, seconds=4, rate=10, codec="libx264", audio="aac", sample_rate=44_100, layout="mono", *,
    size=(128, 96), pixels="yuv420p", numbers=None, draw=None, sound=sweep, prepare=None, muxer=None, **options,
):  # fmt: skip
    numbers = range(round(seconds * rate)) if numbers is None else numbers
    with keeping_scheduling_policy(), VideoWriter(path, **muxer or {}) as writer:
        if codec:
            writer.add_video(codec, size, Fraction(rate), pixels, **{"g": "10", "b": "1000000"} | options)
        if audio:
            writer.add_audio(audio, sample_rate, layout)
        if prepare:
            prepare(writer)
        for second in range(int(np.ceil(seconds))):  # interleaved, as in real files
            for number in (each for each in numbers if second <= each / rate < second + 1 and codec):
                writer.write_frame(draw(number) if draw else picture(number, *size), number)
            if audio:
                samples = np.arange(second * sample_rate, round(min(second + 1, seconds) * sample_rate))
                writer.write_sound(sound(samples / sample_rate))
    return path


def remux(source, target, video_shift=0.0, audio_shift=0.0, keep=lambda packet: True, all_keys=False, **options):
    with av.open(str(source)) as reader, av.open(str(target), "w", container_options=options) as writer:
        streams = {each.index: writer.add_stream_from_template(each, opaque=True) for each in reader.streams}
        for packet in reader.demux():
            if packet.size and keep(packet):
                shift = round((video_shift if packet.stream.type == "video" else audio_shift) / packet.time_base)
                packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                packet.is_keyframe |= all_keys
                packet.stream = streams[packet.stream.index]
                writer.mux(packet)
    return target


def cut_short(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    return path
