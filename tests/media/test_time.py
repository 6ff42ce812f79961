"""The frame is the one on screen at its time, or there is an error, however the file's flags and clock mislead."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.media.support import numbers_of, picture, remux, sweep, write_video
from tests.media.test_frames import KINDS
from tvlt_fast import MediaError, load_clip, load_waveform
from tvlt_fast.media import clock, recent
from tvlt_fast.media.container import Container
from tvlt_fast.media.encode import VideoWriter
from tvlt_fast.media.segment import OpenSegment, Segment

JOINABLE = {
    "h264.ts": {"bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "audio": "mp2", "rate": 25, "bf": "2"},
    "mpeg2.ts": {"codec": "mpeg2video", "audio": None, "rate": 25},
}


def write_part(path, first, seconds, **options):
    """Its frames are numbered from `first`, and its sound is the sweep from `first` tenths of a second on."""
    return write_video(
        path, seconds, draw=lambda number: picture(first + number), sound=lambda times: sweep(first / 10 + times),
        **options,
    )  # fmt: skip


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def number_at(path, time):
    return numbers_of(load_clip(path, time, time + 0.01, 1).frames)[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "av1.mp4", "odd_size.webm", "mpeg2.mpg", "mpeg4.avi"])
def test_every_packet_flagged_as_a_key_frame(tmp_path, name, suffix):
    options = KINDS[name] | {"audio": None, "rate": 25, "seconds": 1.6}
    path = remux(write_video(tmp_path / "honest.mp4", **options), tmp_path / f"flagged.{suffix}", all_keys=True)
    assert [number_at(path, number / 25) for number in range(0, 40, 3)] == list(range(0, 40, 3))
    assert numbers_of(load_clip(path, 0.2, 1.6, 7).frames) == list(range(5, 40, 5))


def test_a_recording_that_begins_in_a_gradual_refresh_starts_at_its_first_whole_frame(tmp_path):
    whole = write_video(tmp_path / "a.ts", **KINDS["intra_refresh.mkv"])
    path = remux(whole, tmp_path / "late.ts", keep=lambda packet: packet.dts * packet.time_base > 0.95)
    clip = load_clip(path, 0, 1.5, 3)
    first = numbers_of(clip.frames)[0]
    assert 10 < first <= 20
    assert numbers_of(clip.frames) == [first, first + 5, first + 10]
    torch.testing.assert_close(
        clip.waveform, load_clip(whole, first / 10, first / 10 + 1.5).waveform, atol=0.03, rtol=0
    )


@pytest.fixture(scope="module", params=JOINABLE)
def joined(request, tmp_path_factory):
    """Parts of 2, 3 and 1 s, each with a clock of its own, and their frames' rate."""
    folder = tmp_path_factory.mktemp("joined")
    options = JOINABLE[request.param]
    rate = options.get("rate", 10)
    parts = [
        write_part(folder / f"{start}-{request.param}", start * rate, seconds, **options)
        for start, seconds in [(0, 2), (2, 3), (5, 1)]
    ]
    return join(folder / request.param, *parts), rate


@given(st.integers(0, 59), st.integers(1, 60), st.integers(1, 6))
def test_joined_recordings_play_one_after_the_other(joined, first, tenths, count):
    path, rate = joined
    last = min(first + tenths, 60)
    clip = load_clip(path, first / 10, last / 10, count)
    expected = [(first * count + step * (last - first)) * rate // (10 * count) for step in range(count)]
    assert numbers_of(clip.frames) == expected
    assert load_clip(path).end == pytest.approx(6, abs=0.01)


@pytest.mark.parametrize("jump", [0, 1, 500, 95_000], ids=["restart", "overlap", "forward", "near the wrap"])
def test_sound_stays_with_the_picture_across_a_jump(tmp_path, jump):
    first = remux(write_part(tmp_path / "a.mp4", 0, 2), tmp_path / "a.ts", 1, 1)
    second = remux(write_part(tmp_path / "b.mp4", 20, 2), tmp_path / "b.ts", 1 + jump, 1 + jump)
    path = join(tmp_path / "joined.ts", first, second)
    clip = load_clip(path)
    assert (clip.end, numbers_of(clip.frames)) == (pytest.approx(4), list(range(0, 40, 5)))
    error = np.abs(clip.waveform.numpy() - sweep(np.arange(176_400) / 44_100))
    assert max(error[4410:83_790].mean(), error[92_610:171_990].mean()) < 0.01
    np.testing.assert_allclose(load_waveform(path, 3, 3.5), clip.waveform[132_300:154_350], atol=0.02)


@pytest.mark.parametrize("audio", ["aac", None])
def test_a_picture_that_stands_still_is_no_jump(tmp_path, audio):
    numbers = [0, 1, 2, 15, 16] if audio else [0, 1, 2, 8, 9]
    path = write_video(tmp_path / "a.ts", 17, 1, audio=audio, sample_rate=8000, numbers=numbers, bf="0")
    assert (number_at(path, 7), number_at(path, numbers[3])) == (2, numbers[3])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """100 s, and the 20 s that follow."""
    folder = tmp_path_factory.mktemp("recorded")
    options = {"audio": None, "codec": "mpeg2video", "bf": "2"}
    return write_part(folder / "a.mp4", 0, 100, **options), write_part(folder / "b.mp4", 1000, 20, **options)


def with_a_late_jump(recorded, path, jump):
    options = {"muxrate": "400000"} if path.suffix == ".ts" else {}
    first = remux(recorded[0], path.with_stem("first"), 1, **options)
    return join(path, first, remux(recorded[1], path.with_stem("second"), 101 + jump, **options))


def calls_of(monkeypatch, module, name):
    spy = mock.Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    return spy


@pytest.mark.parametrize("jump", [0, -0.5, -3, 11])
@pytest.mark.parametrize("suffix", ["ts", "m2ts", "vob"])
def test_a_small_late_jump_is_found(recorded, tmp_path, suffix, jump):
    path = with_a_late_jump(recorded, tmp_path / f"long.{suffix}", jump)
    assert [number_at(path, time) for time in (1, 99, 101, 119)] == [10, 990, 1010, 1190]
    assert load_clip(path).end == pytest.approx(120)


def test_a_large_recording_is_scanned_once_for_all_processes_until_it_changes(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "LARGE_FILE", 2**20)
    scans = calls_of(monkeypatch, clock, "find_splices")
    for jump, expected in [(0, 1), (0, 1), (-3, 2), (-3, 3)]:
        if expected > scans.call_count:
            path = with_a_late_jump(recorded, tmp_path / "long.ts", jump)
        recent.notes_on.cache_clear()  # as in another process
        assert (number_at(path, 101), scans.call_count) == (1010, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", {}),
        ("live.mkv", {"muxer": {"live": "1"}}),
        ("a.flac", {"codec": None, "audio": "flac"}),
        ("a.ogg", {"codec": None, "audio": "libopus", "sample_rate": 48_000}),
    ],
)
@pytest.mark.parametrize("seconds", [(1, 3), (3, 1)])
def test_files_that_were_not_made_to_be_joined_are_refused(tmp_path, name, options, seconds):
    parts = [write_part(tmp_path / f"{at}{name}", 100 * at, length, **options) for at, length in enumerate(seconds)]
    with pytest.raises(MediaError, match="its clock starts again"):
        load_waveform(join(tmp_path / name, *parts), 0, 0.5)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.fixture(scope="module")
def unindexed(tmp_path_factory):
    path = tmp_path_factory.mktemp("unindexed") / "live.mkv"
    return write_video(
        path, 120, 5, audio="pcm_s16le", sample_rate=16_000, preset="ultrafast", muxer={"live": "1"}, g="5"
    )


def test_a_file_without_an_index_is_not_read_again_for_each_window(unindexed):
    load_clip(unindexed, 0, 1)
    before = bytes_read()
    assert [number_at(unindexed, time) for time in (110, 50, 119.8)] == [550, 250, 599]
    assert bytes_read() - before < unindexed.stat().st_size


def test_a_file_that_stays_open_gives_the_same_clip_and_is_never_stale(unindexed, tmp_path):
    files_open = len(os.listdir("/proc/self/fd"))
    for number in range(5):
        path = join(tmp_path / f"{number}.mkv", unindexed)
        first = load_clip(path, 70, 72)
        with Container(path) as holder:  # while another reader has it
            assert holder.duration == pytest.approx(120)
            assert torch.equal(load_clip(path, 70, 72).waveform, first.waveform)
        assert torch.equal(load_clip(path, 70, 72).frames, first.frames)
    assert len(os.listdir("/proc/self/fd")) <= files_open + recent.KEPT_DEMUXERS
    write_video(path, 1)
    assert load_clip(path).end == pytest.approx(1)


def test_a_segment_of_days_is_refused_and_a_part_of_it_is_not(tmp_path):
    short = write_video(tmp_path / "a.mp4", 0.3, audio=None, bf="0")

    def spread(packet):
        packet.pts = packet.dts = packet.pts * 3_600_000
        return True

    path = str(remux(short, tmp_path / "days.mkv", keep=spread))
    with pytest.raises(MediaError, match=r"it is 200\.0 hours long; the limit is 24 hours"):
        OpenSegment(Segment(path))
    with OpenSegment(Segment(path, start=400_000, end=400_010)) as segment:
        assert numbers_of(segment.frames([400_000])) == [1]


def test_a_window_of_an_ogg_file_is_on_time_when_the_file_is_first_opened(tmp_path):
    """FFmpeg stamps the page that a seek lands in from the seek's target, once it has read through the file."""
    path = tmp_path / "a.ogg"
    with VideoWriter(path) as writer:
        writer.add_audio("vorbis", layout="stereo", strict="experimental")
        writer.write_sound(np.tile(sweep(np.arange(3 * 44_100) / 44_100), (2, 1)))
    whole = load_waveform(path)
    for first in range(4410, 120_000, 8820):
        recent.notes_on.cache_clear()
        window = load_waveform(path, first / 44_100, (first + 4410) / 44_100)
        torch.testing.assert_close(window, whole[first : first + 4410], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("numbers", [[0], [0, 1, 2]], ids=["a cover", "a short film"])
def test_the_last_picture_stays_while_the_sound_goes_on(tmp_path, name, numbers):
    clip = load_clip(write_video(tmp_path / name, 5, numbers=numbers, bf="0"), num_frames=4)
    assert clip.end == pytest.approx(5, abs=0.05)
    assert numbers_of(clip.frames) == [0, *3 * numbers[-1:]]
    heard = np.arange(4 * 44_100, 4 * 44_100 + 4410)
    assert np.abs(clip.waveform.numpy()[heard]).max() == pytest.approx(0.25, abs=0.03)
