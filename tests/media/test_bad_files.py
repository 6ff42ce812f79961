import os
import pickle
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.media.support import cut_short, numbers_of, picture, write_video
from tvlt_fast import MediaError, load_clip, load_waveform

INDEX_FIRST = {"movflags": "faststart"}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "not a file"),
        (os.mkfifo, "not a file"),
        (lambda path: path.write_text("This is not a video."), "not a media file"),
        (lambda path: cut_short(write_video(path), 0.6), "index is missing"),
        (lambda path: write_video(path, codec=None), "no video stream"),
        (lambda path: write_video(path, audio=None, muxer={"container": "h264"}), "no timestamps"),
        (lambda path: write_video(path, size=(2048, 16), seconds=0.2), "aspect of 64 to 1"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, make, reason):
    make(tmp_path / "bad.mp4")
    with pytest.raises(MediaError, match=rf"bad\.mp4: .*{reason}") as caught:
        load_clip(tmp_path / "bad.mp4")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(("name", "muxer"), [("cut.mp4", INDEX_FIRST), ("cut.mkv", None), ("cut.avi", None)])
def test_an_interrupted_download_gives_what_it_has_and_no_more(tmp_path, name, muxer):
    path = cut_short(write_video(tmp_path / name, seconds=10, muxer=muxer, codec="mpeg4", audio="pcm_s16le"), 0.5)
    clip = load_clip(path)
    assert 3 < clip.end < 6
    assert numbers_of(clip.frames) == [int(i * clip.end / 0.8 + 1e-6) for i in range(8)]
    for window in ((2, 8), (7, 9), (7, None)):
        with pytest.raises(MediaError, match=r"cut\.\w+: it is truncated: its data ends at [345]\.\d\d s of 10"):
            load_clip(path, *window)


def test_damage_in_the_middle_is_an_error_there_only(tmp_path):
    path = write_video(tmp_path / "hole.mp4", seconds=10, muxer=INDEX_FIRST)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) * 3 // 4] = bytes(len(data) * 3 // 4 - len(data) // 2)
    path.write_bytes(data)
    assert numbers_of(load_clip(path, 0, 2, 2).frames) == [0, 10]
    with pytest.raises(MediaError, match=r"hole\.mp4"):
        load_clip(path, 5, 7)


def textured(number):
    return (
        np.roll(np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8), 2 * number, 1) // 2 + number
    )


def with_damaged_frame(path, number, first=0.5, last=1.0):
    """That share of the frame's packet is zeros."""
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        packet = bytes(list(file.demux(video=0))[number])
    start, end = (data.index(packet) + int(share * len(packet)) for share in (first, last))
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "mpeg4"), ("a.avi", "mpeg4"), ("a.avi", "libx264")]
)
def test_a_frame_that_is_built_on_a_damaged_one_is_damaged_too(tmp_path, name, codec):
    path = write_video(
        tmp_path / name,
        3,
        codec=codec,
        audio=None,
        draw=textured,
        bf="0",
        sc_threshold="1000000000" if codec == "mpeg4" else "0",
    )
    clean = load_clip(path, 0, 3, 30).frames
    with_damaged_frame(path, 12)
    with pytest.raises(MediaError, match="a frame is damaged"):
        load_clip(path, 1.7, 1.8, 1)
    for number in (11, 20):
        assert torch.equal(load_clip(path, number / 10, 3, 1).frames[0], clean[number])


@pytest.fixture(scope="module", params=["a.mp4", "a.mkv", "a.ts"])
def whole(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("whole") / request.param, seconds=2)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_random_damage_gives_a_clip_or_a_media_error(whole, seed):
    random, data = np.random.default_rng(seed), np.frombuffer(whole.read_bytes(), np.uint8).copy()
    data[random.integers(len(data), size=40)] = random.integers(256, size=40)
    damaged = whole.with_stem("damaged")
    damaged.write_bytes(data)
    try:
        outcome = load_clip(damaged, 0, 2).frames.shape
    except MediaError as error:
        outcome = error.path
    assert outcome in {(8, 3, 224, 224), str(damaged)}


def test_windows_that_make_no_sense_are_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", audio=None)
    for window in ((-1, 2), (2, 2), (3, 1), (float("nan"), 1)):
        with pytest.raises(ValueError, match="0 <= start < end"):
            load_clip(path, *window)
    with pytest.raises(ValueError, match="num_frames must be from 1"):
        load_clip(path, num_frames=0)
    with pytest.raises(MediaError, match=r"starts at 5 s, and the file ends at 4\.00 s"):
        load_clip(path, 5)
    with pytest.raises(MediaError, match="no audio stream"):
        load_waveform(path)
    with pytest.raises(MediaError, match="the limit is 3600 s"):
        load_clip(write_video(tmp_path / "long.mp4", 4000, Fraction(1, 100), audio=None))


def test_a_name_that_looks_like_a_protocol_and_tags_that_are_not_utf8(tmp_path, monkeypatch):
    path = write_video(tmp_path / "take:2 vidéo 日本語.avi", codec="mpeg4", audio=None)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9\xe8\xff\xfe"))
    monkeypatch.chdir(tmp_path)
    assert numbers_of(load_clip(path.name, num_frames=2).frames) == [0, 20]


def test_cover_art_is_not_the_video(tmp_path):
    def add_cover(writer):
        cover = writer._file.add_stream("mjpeg", width=128, height=96, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        writer._file.mux(cover.encode(av.VideoFrame.from_ndarray(picture(999))))

    path = write_video(tmp_path / "cover.mp4", 1, codec=None, prepare=add_cover)
    with av.open(str(path)) as file:
        assert len(file.streams.video) == 1
    with pytest.raises(MediaError, match="no video stream"):
        load_clip(path)


@pytest.mark.parametrize(
    ("rate", "channels", "reason"),
    [(10, 1, "sampled at 10 Hz; the limits are"), (10**8, 1, "sampled at 100,000,000 Hz"), (8000, 65, "65 channels")],
)
def test_sound_past_the_limits_is_refused(tmp_path, rate, channels, reason):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(2 * channels * 4000))
    with pytest.raises(MediaError, match=reason):
        load_waveform(tmp_path / "a.wav")


def test_frames_past_the_limit_are_refused_from_the_header(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W12000 H9000 F25:1 Ip C420jpeg\nFRAME\n")
    with pytest.raises(MediaError, match="12000 x 9000; the limit is 67,108,864 pixels"):
        load_clip(tmp_path / "a.y4m")
