"""Windows that are read in one pass are those that `load_clip` gives one at a time."""

import itertools
from unittest import mock

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.media.support import numbers_of, write_video
from tests.media.test_sound import with_damaged_sound
from tvlt_fast import MediaError, load_clip
from tvlt_fast.batch import SOUND, ClipSettings
from tvlt_fast.data.source import open_inputs
from tvlt_fast.data.windows import WindowReader
from tvlt_fast.media import container, windows
from tvlt_fast.media.segment import consecutive_windows

SETTINGS = ClipSettings(num_frames=2, window_samples=44_100)


def read(paths, batch_size=4, stride=None, workers=0):
    (manifest,) = open_inputs(paths)
    reader = WindowReader(manifest, SETTINGS, SOUND, batch_size, stride)
    return list(reader.batches(range(len(manifest)), workers))


def rumble(times):
    """Noise, which matches itself at no other lag."""
    return np.interp(times, np.arange(12_000) / 2000, np.random.default_rng(0).uniform(-0.3, 0.3, 12_000))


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


@pytest.mark.parametrize("stride", [None, 0.35, 1.7])
@pytest.mark.parametrize(("name", "rate"), [("a.mp4", 44_100), ("a.mkv", 48_000), ("a.ts", 48_000)])
def test_each_window_is_what_load_clip_gives(name, rate, stride, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "STRETCH", 2.5)
    path = write_video(tmp_path / name, 5.5, sample_rate=rate, sound=rumble)
    seen = []
    for batch in (read.batch for read in read(path, stride=stride)):
        for clip, frames, waveform in zip(batch.clips, batch.video, batch.waveforms, strict=True):
            alone = load_clip(path, *clip.window, num_frames=2)
            assert torch.equal(frames, alone.frames)
            assert clip.samples == len(alone.waveform)
            fit = scipy.signal.correlate(waveform[: clip.samples], alone.waveform) / float(alone.waveform.norm() ** 2)
            lag = fit.argmax() - (clip.samples - 1)
            assert abs(lag) <= {"a.mp4": 0, "a.ts": 1, "a.mkv": 45}[name]  # samples; Matroska counts in milliseconds
            assert fit.max() == pytest.approx(1, abs=0.03)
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


def test_damaged_sound_costs_the_windows_that_it_would_cost_alone(tmp_path):
    """Over the whole file the loss is under a twentieth, which one long window would put up with."""
    path = with_damaged_sound(write_video(tmp_path / "a.mp4", 12), 5.3, 5.7)
    (whole,) = read(path, batch_size=12)
    assert [failure.window for failure in whole.failures] == [(5, 6)]
    assert len(whole.batch.clips) == 11
    with pytest.raises(MediaError, match=whole.failures[0].reason):
        load_clip(path, 5, 6)
