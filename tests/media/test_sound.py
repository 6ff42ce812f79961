"""Sound is the channel mean at 44.1 kHz, on the same clock as the frames."""

import numpy as np
import pytest
import scipy.signal
import torch

from tests.media.support import remux, sweep, write_video
from tvlt_fast import load_clip, load_waveform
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
