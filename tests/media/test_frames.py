"""Frame i is the one on screen at its time, upright and in the right colours, whatever the file."""

import functools
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
import torch
from av.video.reformatter import ColorRange, Colorspace
from hypothesis import example, given
from hypothesis import strategies as st

from tests.media.support import GREEN, RED, numbers_of, picture, remux, write_video
from tvlt_fast import load_clip

KINDS = {
    "h264.mp4": {"bf": "3"},
    "open_gop.mp4": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "intra_refresh.mp4": {"x264-params": "intra-refresh=1:scenecut=0"},
    "intra_refresh.mkv": {"x264-params": "intra-refresh=1:scenecut=0:bframes=0"},
    "intra_refresh.ts": {"x264-params": "intra-refresh=1:scenecut=0"},
    "intra_refresh.avi": {"x264-params": "intra-refresh=1:scenecut=0", "audio": None},
    "one_key_frame.mp4": {"g": "1000", "sc_threshold": "0"},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "ten_bit.mp4": {"pixels": "yuv420p10le"},
    "full_chroma.mov": {"pixels": "yuv444p"},
    "hevc.mp4": {"codec": "libx265", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "av1.mp4": {"codec": "libsvtav1", "preset": "12", "b": "0"},
    "ntsc.mkv": {"rate": Fraction(30000, 1001)},
    "no_duration.mkv": {"muxer": {"live": "1"}},
    "vp8.webm": {"codec": "libvpx", "audio": None, "auto-alt-ref": "1", "lag-in-frames": "8"},
    "odd_size.webm": {"codec": "libvpx-vp9", "audio": None, "size": (127, 95), "cpu-used": "8"},
    "h264.ts": {"bf": "2"},
    "h264.flv": {},
    "mpeg2.mpg": {"codec": "mpeg2video", "audio": "mp2", "rate": 25, "bf": "2"},
    "mpeg4.avi": {"codec": "mpeg4", "audio": "pcm_s16le"},
    "mpeg4_b_frames.avi": {"codec": "mpeg4", "audio": "pcm_s16le", "bf": "2"},
    "h264_b_frames.avi": {"audio": None, "bf": "3"},
    "wmv2.wmv": {"codec": "wmv2", "audio": None},
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return functools.cache(lambda name: write_video(folder / name, **KINDS[name]))


def assert_colours(frames):
    np.testing.assert_allclose(frames[:, :, 180, 30], [RED] * len(frames), atol=5)
    np.testing.assert_allclose(frames[:, :, 180, 190], [GREEN] * len(frames), atol=5)


@pytest.mark.parametrize("name", KINDS)
@given(st.integers(0, 39), st.integers(1, 40), st.integers(1, 9))
@example(0, 40, 40)
@example(39, 1, 1)
def test_frames_are_those_on_screen(video, name, first, tenths, count):
    start, end, rate = Fraction(first, 10), Fraction(min(first + tenths, 40), 10), KINDS[name].get("rate", 10)
    clip = load_clip(video(name), float(start), float(end), count)
    times = [start + i * (end - start) / count for i in range(count)]
    assert (clip.frames.dtype, clip.frames.shape) == (torch.uint8, (count, 3, 224, 224))
    for number, time in zip(numbers_of(clip.frames), times, strict=True):
        assert number in {int(time * rate), int((time + Fraction(15, 10_000)) * rate)}  # timestamps are rounded
    assert_colours(clip.frames)


@pytest.mark.parametrize("name", KINDS)
def test_the_default_window_is_the_whole_video(video, name):
    assert load_clip(video(name)).end == pytest.approx(4, abs=0.01)


def test_variable_frame_rate_goes_by_time(tmp_path):
    path = write_video(tmp_path / "vfr.mp4", numbers=[*range(21), 25, 30, 39])
    assert numbers_of(load_clip(path, 1.5, 3.9, 8).frames) == [15, 18, 20, 20, 25, 30, 30, 30]


def test_frames_far_apart_are_sought_one_by_one(tmp_path):
    path = write_video(tmp_path / "long.mp4", seconds=400, rate=2, audio=None, preset="ultrafast")
    assert numbers_of(load_clip(path).frames) == list(range(0, 800, 100))
    assert numbers_of(load_clip(path, 0, 400, 80).frames) == list(range(0, 800, 10))


def test_a_video_shorter_than_the_sample_repeats_frames(tmp_path):
    clip = load_clip(write_video(tmp_path / "short.mp4", seconds=0.2), end=10)
    assert (numbers_of(clip.frames), len(clip.waveform)) == ([0] * 4 + [1] * 4, 8820)


@pytest.mark.parametrize(("shift", "first"), [(5.0, 0), (-0.7, 7)], ids=["starts late", "edit list"])
def test_time_counts_from_the_first_displayed_frame(video, tmp_path, shift, first):
    clip = load_clip(remux(video("h264.mp4"), tmp_path / "shifted.mp4", shift, shift), 0, 2, 4)
    assert numbers_of(clip.frames) == [first, first + 5, first + 10, first + 15]


def test_a_recording_that_begins_mid_stream_starts_at_its_first_key_frame(video, tmp_path):
    path = remux(video("h264.mp4"), tmp_path / "late.ts", keep=lambda packet: packet.dts * packet.time_base > 0.25)
    assert numbers_of(load_clip(path, 0, 2, 2).frames) == [10, 20]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_phone_video_is_turned_upright(tmp_path, turns, mirrored):
    def stored(number):
        return np.rot90(picture(number)[:, :: -1 if mirrored else 1], -turns)

    path = write_video(
        tmp_path / "phone.mp4", seconds=1, size=stored(0).shape[1::-1], draw=stored,
        prepare=lambda writer: writer.video.set_display_rotation(90 * turns, hflip=mirrored),
    )  # fmt: skip
    frames = load_clip(path, num_frames=2).frames
    assert numbers_of(frames) == [0, 5]
    assert_colours(frames)


def test_wide_pixels_are_widened_before_the_crop(tmp_path):
    def anamorphic(writer):
        writer.video.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(
        tmp_path / "wide.mp4", 1, size=(64, 96), draw=lambda n: picture(2731)[:, ::2], prepare=anamorphic
    )
    assert numbers_of(load_clip(path, num_frames=1).frames) == [2731]


@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize(("matrix", "tag"), [(Colorspace.ITU601, 6), (Colorspace.ITU709, 1)])
def test_colour_matrix_and_range_are_honoured(tmp_path, matrix, tag, levels):
    with av.open(str(tmp_path / "tagged.mp4"), "w") as file:
        stream = file.add_stream("libx264", 10, width=128, height=96)
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, levels
        frame = av.VideoFrame.from_ndarray(picture(0)).reformat(
            format="yuv420p", dst_colorspace=matrix, dst_color_range=levels
        )
        file.mux([*stream.encode(frame), *stream.encode(None)])
    assert_colours(load_clip(tmp_path / "tagged.mp4").frames)


@pytest.mark.parametrize("name", ["still.png", "100%d.jpg", "still.webp", "still.bmp"])
def test_an_image_is_a_one_frame_video(tmp_path, name):
    PIL.Image.fromarray(picture(77)).save(tmp_path / name, quality=95)
    PIL.Image.fromarray(picture(0)).save(tmp_path / "1001.jpg")  # what %d would stand for
    clip = load_clip(tmp_path / name)
    assert (numbers_of(clip.frames), clip.waveform) == ([77], None)
    assert_colours(clip.frames)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    PIL.Image.fromarray(np.rot90(picture(77))).save(tmp_path / "photo.jpg", exif=exif, quality=95)
    assert numbers_of(load_clip(tmp_path / "photo.jpg").frames) == [77]


def test_resizing_is_antialiased_bicubic_on_the_centre_square(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(672, 1008, 1), dtype=np.uint8).repeat(3, 2)
    PIL.Image.fromarray(noise).save(tmp_path / "noise.png")
    expected = PIL.Image.fromarray(noise).resize((224, 224), PIL.Image.BICUBIC, box=(168, 0, 840, 672))
    difference = load_clip(tmp_path / "noise.png").frames[0].permute(1, 2, 0).numpy() - np.asarray(expected, float)
    assert np.abs(difference).mean() < 1.5  # without antialiasing it is over 50
