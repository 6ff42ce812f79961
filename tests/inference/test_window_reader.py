"""Windows that are read in one pass are those that `load_clip` gives one at a time."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.media.support import numbers_of, remux, write_video
from tests.media.test_sound import with_damaged_sound
from tvlt_fast import MediaError, load_clip
from tvlt_fast.batch import SOUND, ClipSettings
from tvlt_fast.data.source import open_inputs
from tvlt_fast.data.windows import WindowReader
from tvlt_fast.media import container, windows
from tvlt_fast.media.segment import consecutive_windows

SETTINGS = ClipSettings(num_frames=2, window_samples=44_100)


def read(paths, batch_size=4, stride=None, workers=0, spread=False):
    (manifest,) = open_inputs(paths)
    reader = WindowReader(manifest, SETTINGS, SOUND, batch_size, stride, spread=spread)
    return list(reader.batches(range(len(manifest)), workers))


def hiss(times):
    """Noise, for which some codecs substitute their own."""
    return np.random.default_rng(0).uniform(-0.1, 0.1, len(times))


def places(reads):
    return [[(clip.row, clip.window) for clip in read.batch.clips] for read in reads]


@given(st.floats(0, 100), st.floats(0.001, 100), st.floats(0.1, 20), st.floats(0.1, 30))
@settings(max_examples=200)
def test_windows_step_by_the_stride_and_stop_at_the_end(start, length, seconds, stride):
    end = start + length
    spans = consecutive_windows(start, end, seconds, stride)
    assert spans[0][0] == start
    assert all(first < last <= end and last - first <= seconds + 1e-9 for first, last in spans)
    for earlier, later in itertools.pairwise(spans):
        assert later[0] - earlier[0] == pytest.approx(stride)
        assert earlier[1] < end
    assert end - spans[-1][1] <= max(stride - seconds, 0) + 1.001e-3 * seconds


@pytest.mark.parametrize("stride", [0.2, 1.7])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mkv", {"sample_rate": 48_000}),
        ("a.ts", {"sample_rate": 48_000, "audio": "ac3"}),
        ("adts.ts", {}),
        ("a.webm", {"sample_rate": 48_000, "audio": "libopus", "codec": "libvpx"}),
        ("mp3.mkv", {"audio": "mp3"}),
        ("a.avi", {"audio": "mp3", "codec": "mpeg4"}),
    ],
)
def test_each_window_is_exactly_what_load_clip_gives(name, options, stride, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "STRETCH", 2.5)
    path = write_video(tmp_path / name, 4.5, sound=hiss, **options)
    if name == "a.mp4":  # its edit list then cuts into a frame of sound, as Apple's do
        path = remux(path, tmp_path / "edited.mp4", audio_shift=-0.01)
    seen = []
    for batch in (read.batch for read in read(path, batch_size=8, stride=stride)):
        for clip, frames, waveform in zip(batch.clips, batch.video, batch.waveforms, strict=True):
            start, end = clip.window
            alone = load_clip(path, start, end, num_frames=2)
            assert torch.equal(frames, alone.frames)
            assert torch.equal(waveform[: clip.samples], alone.waveform)
            seen.append(clip.window)
    assert seen == consecutive_windows(0, load_clip(path).end, 1, stride)


def test_batches_run_across_files_whatever_the_workers_and_a_short_file_is_opened_once(tmp_path):
    lengths = [1, 5, 2, 6, 1]
    paths = [write_video(tmp_path / f"{row}.mp4", seconds) for row, seconds in enumerate(lengths)]
    with mock.patch.object(container.av, "open", wraps=container.av.open) as opened:
        reads = read(paths, batch_size=5)
    assert [[row for row, _ in batch] for batch in places(reads)] == [[0, 2, 2, 4], [1] * 5, [3] * 5, [3]]
    assert [sum(str(path) in call.args[0] for call in opened.call_args_list) for path in paths] == [1, 2, 1, 3, 1]
    assert numbers_of(reads[2].batch.video[:, 0]) == [0, 10, 20, 30, 40]
    assert places(read(paths, batch_size=3, workers=2)) == places(read(paths, batch_size=3))
    assert [row for row, _ in places(read(paths, batch_size=4))[3]] == [1, 3, 3, 3]


def test_one_file_is_spread_over_the_workers(tmp_path):
    reads = read(write_video(tmp_path / "a.mp4", 6), batch_size=32, workers=2, spread=True)
    assert [[start for _, (start, _) in batch] for batch in places(reads)] == [[], [0, 1, 2], [3, 4, 5]]


def test_damaged_frames_cost_the_windows_that_they_would_cost_alone(tmp_path):
    path = write_video(tmp_path / "a.mp4", 10, audio=None, muxer={"movflags": "faststart"})
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) * 5 // 8] = bytes(len(data) * 5 // 8 - len(data) // 2)
    path.write_bytes(data)
    (whole,) = read(path, batch_size=10)
    assert 0 < len(whole.failures) == 10 - len(whole.batch.clips) < 4
    for start, end in (failure.window for failure in whole.failures):
        with pytest.raises(MediaError):
            load_clip(path, start, end, num_frames=2)
    assert numbers_of(whole.batch.video[:, 0]) == [10 * clip.window[0] for clip in whole.batch.clips]


def test_damaged_sound_costs_the_windows_that_it_would_cost_alone(tmp_path):
    """Over the whole file the loss is under a twentieth, which one long window would put up with."""
    path = with_damaged_sound(write_video(tmp_path / "a.mp4", 12), 5.3, 5.7)
    (whole,) = read(path, batch_size=12)
    assert [failure.window for failure in whole.failures] == [(5, 6)]
    assert len(whole.batch.clips) == 11
    with pytest.raises(MediaError, match=whole.failures[0].reason):
        load_clip(path, 5, 6)
