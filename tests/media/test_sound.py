"""Sound is the channel mean at 44.1 kHz, on the same clock as the frames."""

import gc

import av
import numpy as np
import pytest
import scipy.signal
import torch

from tests.media.support import remux, sweep, write_video
from tvlt_fast import MediaError, load_clip, load_waveform
from tvlt_fast.media import sound
from tvlt_fast.media.speech import speech_spans


def lag_and_gain(waveform, start):
    """Against the sweep as it should sound from `start` on: the delay in seconds, and the level."""
    waveform, reach = waveform.numpy(), 2205
    expected = sweep(start + np.arange(-reach, len(waveform) + reach) / 44_100)
    fit = scipy.signal.correlate(expected, waveform, "valid") / (0.25**2 / 2 * len(waveform))
    return (reach - fit.argmax()) / 44_100, fit.max()


@pytest.mark.parametrize("start", [0, 0.05, 1.234, 3.0])
@pytest.mark.parametrize(
    ("name", "settings", "allowed_lag"),
    [
        ("aac.mp4", {}, 1e-4),
        ("aac_48k.mp4", {"sample_rate": 48_000}, 1e-4),
        ("aac_8k.mp4", {"sample_rate": 8000}, 1e-4),
        ("pcm.avi", {"codec": "mpeg4", "audio": "pcm_s16le", "sample_rate": 22_050}, 1e-4),
        ("aac.ts", {}, 1e-4),
        ("flac.mkv", {"audio": "flac"}, 1e-3),
        ("opus.mkv", {"audio": "libopus", "sample_rate": 48_000}, 2e-3),
    ],
)
def test_sound_covers_the_same_window_as_the_frames(tmp_path, name, settings, allowed_lag, start):
    waveform = load_clip(write_video(tmp_path / name, **settings), start, start + 1).waveform
    assert (waveform.dtype, waveform.shape) == (torch.float32, (44_100,))
    lag, gain = lag_and_gain(waveform, start)
    assert abs(lag) <= allowed_lag
    assert gain == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_f32le"), ("a.wav", "pcm_u8"), ("a.mp3", "mp3"), ("a.flac", "flac"), ("a.m4a", "aac")],
)
def test_audio_files(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec=None, audio=codec, sample_rate=16_000)
    if codec == "mp3":  # the header must give LAME's delay, 576 samples, and PyAV 19's muxer writes 47
        data = bytearray(path.read_bytes())
        delay = data.index(b"Info") + 141
        data[delay : delay + 2] = (576 << 4 | data[delay + 1] & 15).to_bytes(2)
        path.write_bytes(data)
    assert len(load_waveform(path)) / 44_100 == pytest.approx(4, abs=0.08)
    for start in (0, 2.5):
        assert lag_and_gain(load_waveform(path, start, start + 1), start) == pytest.approx((0, 1), abs=0.06, rel=0)
        assert abs(lag_and_gain(load_waveform(path, start, start + 1), start)[0]) < 1e-4


@pytest.mark.parametrize("sample_rate", [16_000, 48_000])
def test_a_waveform_comes_at_the_rate_asked_for(tmp_path, sample_rate):
    path = write_video(tmp_path / "a.wav", codec=None, audio="pcm_f32le")
    expected = sweep(1 + np.arange(sample_rate) / sample_rate)
    np.testing.assert_allclose(load_waveform(path, 1, 2, sample_rate=sample_rate), expected, atol=0.03)
    with pytest.raises(ValueError, match="sample_rate must be from 1,000"):
        load_waveform(path, sample_rate=16)


def test_a_window_is_a_slice_of_the_whole(tmp_path):
    path = write_video(tmp_path / "a.mov", audio="pcm_s16le", sample_rate=48_000)
    torch.testing.assert_close(load_waveform(path, 1, 2), load_waveform(path)[44_100:88_200], atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "gains"), [("stereo", [1, 1]), ("stereo", [1, 0]), ("5.1", [0, 0, 1, 0, 0, 0]), ("7.1", [1] * 8)]
)
def test_channels_are_averaged(tmp_path, layout, gains):
    path = write_video(
        tmp_path / "a.mkv", audio="flac", layout=layout, sound=lambda times: np.outer(gains, sweep(times))
    )
    assert lag_and_gain(load_clip(path, 1, 2).waveform, 1)[1] == pytest.approx(np.mean(gains), abs=0.01)


@pytest.mark.parametrize(
    ("audio", "layout", "gains", "level"),
    [
        ("aac", "stereo", [1, -1], 1),
        ("flac", "stereo", [0.9, -1], 0.95),
        ("flac", "5.1", [1, -1, 0, 0, 1, -1], 4 / 6),
        ("flac", "stereo", [1, -0.3], 0.35),  # wide, and not cancelled: the plain mean
    ],
)
def test_channels_that_cancel_are_still_heard(tmp_path, audio, layout, gains, level):
    path = write_video(
        tmp_path / "a.mp4", audio=audio, layout=layout, sound=lambda times: np.outer(gains, sweep(times))
    )
    lag, gain = lag_and_gain(load_clip(path).waveform, 0)
    assert (lag, gain) == (0, pytest.approx(level, abs=0.03))


def with_junk(path, junk):
    with av.open(str(path)) as file:
        places = [packet.pos for packet in file.demux() if packet.size]
    data = path.read_bytes()
    middle = places[len(places) // 2]
    path.with_stem("junk").write_bytes(data[:middle] + junk + data[middle:])
    return path.with_stem("junk")


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "mp3"), ("a.mp2", "mp2"), ("a.aac", "aac"), ("a.ac3", "ac3")])
@pytest.mark.parametrize(
    "junk",
    [b"ID3\4\0\0\0\0\0\x20" + bytes(32), b"TAG" + b" " * 125, np.random.default_rng(0).bytes(3000)],
    ids=["ID3v2", "ID3v1", "noise"],
)
def test_junk_between_frames_costs_no_sound(tmp_path, name, codec, junk):
    clean = write_video(tmp_path / name, codec=None, audio=codec)
    difference = load_waveform(with_junk(clean, junk), 0, 3.9) - load_waveform(clean, 0, 3.9)
    assert (difference.abs() > 1e-3).sum() <= (256 if codec == "ac3" else 0)  # AC-3 overlaps a frame with itself once


def with_damaged_sound(path, first, last):
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        for packet in file.demux(audio=0):
            if packet.size and first <= packet.pts * packet.time_base < last:
                data[packet.pos : packet.pos + packet.size] = b"\x40" * packet.size
    path.write_bytes(data)
    return path


def test_a_damaged_frame_costs_only_itself_and_a_damaged_second_is_an_error(tmp_path):
    waveform = load_clip(with_damaged_sound(write_video(tmp_path / "a.mp4"), 1, 1.02)).waveform
    assert lag_and_gain(waveform[48_510:], 1.1) == (0, pytest.approx(1, abs=0.03))
    assert lag_and_gain(waveform[:44_100], 0) == (0, pytest.approx(1, abs=0.03))
    path = with_damaged_sound(write_video(tmp_path / "b.mp4"), 1, 2)
    with pytest.raises(MediaError, match=r"its sound is damaged from 1\.0\d s on"):
        load_clip(path)
    assert lag_and_gain(load_clip(path, 2.5).waveform, 2.5)[0] == 0


def test_sound_goes_on_after_packets_that_a_broadcast_lost(tmp_path):
    path = write_video(tmp_path / "a.ts", codec=None, audio="mp2")
    data = path.read_bytes()
    middle = len(data) // 188 // 2 * 188
    whole = load_waveform(path, 3, 3.5)
    path.write_bytes(data[:middle] + data[middle + 2 * 188 :])
    torch.testing.assert_close(load_waveform(path)[132_300:154_350], whole, atol=1e-3, rtol=0)


def test_blocks_leave_no_seams_and_no_garbage(tmp_path, monkeypatch):
    path = write_video(
        tmp_path / "a.wav", 5, codec=None, audio="pcm_s16le", sample_rate=48_000, layout="stereo",
        sound=lambda times: np.outer([1, 0.5], sweep(times)),
    )  # fmt: skip
    gc.collect()
    gc.disable()
    try:
        in_blocks = load_waveform(path)
        left = [found for found in gc.get_objects() if type(found) in (av.filter.Graph, av.AudioFrame)]
    finally:
        gc.enable()
    assert left == []
    monkeypatch.setattr(sound, "BLOCK", 2**30)
    torch.testing.assert_close(in_blocks, load_waveform(path), atol=1e-6, rtol=0)


def test_a_late_start_and_a_gap_are_silence(tmp_path):
    def outside_the_gap(packet):
        return packet.stream.type == "video" or not 1 < packet.pts * packet.time_base < 2

    path = remux(write_video(tmp_path / "a.mp4"), tmp_path / "b.mkv", audio_shift=0.5, keep=outside_the_gap)
    waveform = load_clip(path).waveform
    assert not waveform[: int(0.45 * 44_100)].any()
    assert not waveform[int(1.6 * 44_100) : int(2.4 * 44_100)].any()
    assert abs(lag_and_gain(waveform[3 * 44_100 :], 2.5)[0]) < 1e-3


def test_no_sound_differs_from_silence(tmp_path):
    assert load_clip(write_video(tmp_path / "mute.mp4", audio=None)).waveform is None
    silent = load_clip(write_video(tmp_path / "silent.mp4", sound=np.zeros_like)).waveform
    assert (len(silent), silent.any(), speech_spans(silent.numpy())) == (4 * 44_100, False, [])


def test_speech_spans_are_where_the_sound_is():
    times = np.arange(4 * 44_100) / 44_100
    waveform = (sweep(times) * np.where((times > 1) & (times < 2), 1, 0.01) + 0.2).astype(np.float32)
    ((start, end),) = speech_spans(waveform)
    assert (start, end) == pytest.approx((1, 2.3), abs=0.051)  # a span keeps up to 0.3 s of the pause after it
