"""Windows that are read in one pass are those that `load_clip` gives one at a time."""

import contextlib
import gc
import itertools
import os
from unittest import mock

import av
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.media.support import numbers_of, picture, remux, write_video
from tests.media.test_frames import KINDS
from tests.media.test_sound import with_damaged_sound
from tests.train.support import cli
from tvlt_fast import MediaError, load_clip
from tvlt_fast.batch import SOUND, ClipSettings
from tvlt_fast.data.loading.row_decoder import open_row
from tvlt_fast.data.loading.windows import WindowReader
from tvlt_fast.data.sources.source import open_inputs
from tvlt_fast.media import container, frames, sound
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


def without_noise_substitution(writer):
    writer.audio.codec_context.options = {"aac_pns": "0"}


def assert_as_load_clip(path, stride, tolerance=0):
    seen = []
    for batch in (read.batch for read in read(path, batch_size=3, stride=stride)):
        for clip, pictures, waveform in zip(batch.clips, batch.video, batch.waveforms, strict=True):
            start, end = clip.window
            alone = load_clip(path, start, end, num_frames=2)
            assert torch.equal(pictures, alone.frames)
            if alone.waveform is not None:
                torch.testing.assert_close(waveform[: clip.samples], alone.waveform, atol=tolerance, rtol=0)
            seen.append(clip.window)
    assert seen == consecutive_windows(0, load_clip(path).end, 1, stride)


@pytest.mark.parametrize("stride", [None, 1.7])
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
def test_windows_that_do_not_overlap_are_exactly_what_load_clip_gives(name, options, stride, tmp_path):
    path = write_video(tmp_path / name, 4.5, sound=hiss, **options)
    if name == "a.mp4":  # its edit list then cuts into a frame of sound, as Apple's do
        path = remux(path, tmp_path / "edited.mp4", audio_shift=-0.01)
    assert_as_load_clip(path, stride)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("a.mp4", {"sound": hiss, "prepare": without_noise_substitution}, 0),
        ("a.mkv", {"sound": hiss, "prepare": without_noise_substitution, "sample_rate": 48_000}, 0),
        ("mp3.mkv", {"sound": hiss, "audio": "mp3"}, 0),
        ("flac.mkv", {"sound": hiss, "audio": "flac", "sample_rate": 8000}, 0),
        ("a.avi", {"sound": hiss, "audio": "mp3", "codec": "mpeg4", "bf": "2"}, 0),
        ("a.webm", {"sound": hiss, "audio": "libopus", "sample_rate": 48_000, "codec": "libvpx"}, 1e-4),
        ("aac.ts", {}, 1e-3),
        ("ac3.ts", {"audio": "ac3", "sample_rate": 48_000}, 1e-3),
    ],
)
def test_windows_that_overlap_differ_from_load_clip_only_by_a_decoders_own_noise(name, options, tolerance, tmp_path):
    assert_as_load_clip(write_video(tmp_path / name, 4.5, **options), 0.3, tolerance)


@pytest.mark.parametrize("name", KINDS)
def test_a_pass_gives_load_clips_frames_from_one_stretch_to_the_next(name, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "STRETCH", 0.7)
    assert_as_load_clip(write_video(tmp_path / name, **KINDS[name] | {"audio": None}), 0.4)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("key_interval", ["10", "1000"])
def test_a_worker_decodes_each_packet_once_and_in_order(workers, key_interval, tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 8, g=key_interval, sc_threshold="0")
    decode_run = frames._decode_run
    decode_packet = sound._decode_packet

    def note(packets):
        with (tmp_path / f"{os.getpid()}-{packets[0].stream.type}.log").open("a") as log:
            log.writelines(f"{packet.dts}\n" for packet in packets)

    monkeypatch.setattr(frames, "STRETCH", 1.5)
    monkeypatch.setattr(frames, "_decode_run", lambda file, run: note(run.packets) or decode_run(file, run))
    monkeypatch.setattr(sound, "_decode_packet", lambda *given: note([given[1]]) or decode_packet(*given))
    reads = read(path, batch_size=3, stride=0.25, workers=workers)
    assert sum(len(read.batch.clips) for read in reads) == 29
    logs = [np.loadtxt(log) for log in tmp_path.glob("*.log")]
    assert len(logs) == 2 * max(workers, 1)
    assert all((np.diff(stamps) > 0).all() for stamps in logs)


def test_a_pass_holds_no_more_for_a_longer_file(tmp_path):
    def held_half_way(seconds):
        path = write_video(tmp_path / f"{seconds}.mp4", seconds, preset="ultrafast", sample_rate=8000)
        reader = WindowReader(open_inputs(path)[0], SETTINGS, SOUND, batch_size=4, stride=0.5)
        kinds = av.AudioFrame, np.ndarray
        with contextlib.closing(reader.batches(range(1), workers=0)) as reads:
            next(itertools.islice(reads, seconds // 4, None))
            return sum(type(found) in kinds for found in gc.get_referents(*gc.get_objects()))

    assert held_half_way(40) < held_half_way(8) + 20


def test_batches_run_across_files_whatever_the_workers_and_a_file_stays_open(tmp_path):
    lengths = [1, 5, 2, 11, 1]
    paths = [write_video(tmp_path / f"{row}.mp4", seconds) for row, seconds in enumerate(lengths)]
    with mock.patch.object(container.av, "open", wraps=container.av.open) as opened:
        reads = read(paths, batch_size=5)
    assert [[row for row, _ in batch] for batch in places(reads)] == [[0, 2, 2, 4], [1] * 5, [3] * 5, [3] * 5, [3]]
    # Once to learn a long file's length, and then for the frames and for the sound of all its windows.
    assert [sum(str(path) in call.args[0] for call in opened.call_args_list) for path in paths] == [1, 3, 2, 3, 1]
    assert numbers_of(reads[2].batch.video[:, 0]) == [0, 10, 20, 30, 40]
    assert sorted(places(read(paths, batch_size=3, workers=2))) == sorted(places(read(paths, batch_size=3)))
    assert [row for row, _ in places(read(paths, batch_size=4))[3]] == [1, 3, 3, 3]


def test_a_worker_that_dies_in_a_long_file_costs_no_window(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 12)
    waveform = sound._waveform

    def dying_once(file, packets, start, end, rate):
        if start == 4 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return waveform(file, packets, start, end, rate)

    monkeypatch.setattr(sound, "_waveform", dying_once)
    batches = [read.batch for read in read(path, batch_size=2, workers=2) if read.batch.clips]
    assert (tmp_path / "died").exists()
    starts = [clip.window[0] for batch in batches for clip in batch.clips]
    assert sorted(starts) == list(range(12))
    assert numbers_of(torch.cat([batch.video[:, 0] for batch in batches])) == [10 * start for start in starts]


def test_overlapping_windows_of_shards_and_of_frame_folders_are_as_if_read_alone(tmp_path):
    path = write_video(tmp_path / "a.mp4", 3, sound=hiss)
    cli("prepare", path, "--out", tmp_path / "shards", "--workers", 0, "--num-frames", 2, "--window-samples", 44_100)
    (tmp_path / "frames").mkdir()
    for number in range(30):
        PIL.Image.fromarray(picture(number)).save(tmp_path / f"frames/{number}.png")
    (tmp_path / "frames.csv").write_text("video,folder_frame_rate\nframes,10\n")
    for source in (tmp_path / "shards", tmp_path / "frames.csv"):
        (whole,) = read(source, batch_size=8, stride=0.3)
        assert len(whole.batch.clips) == 8
        with open_row(open_inputs(source)[0], 0) as segment:
            for clip, pictures, waveform in zip(
                whole.batch.clips, whole.batch.video, whole.batch.waveforms, strict=True
            ):
                assert np.array_equal(pictures, segment.frames(segment.frame_times(*clip.window, 2)))
                if segment.sound:
                    assert np.array_equal(waveform[: clip.samples], segment.waveform(*clip.window))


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


@pytest.mark.parametrize(("stride", "lost"), [(None, [(5, 6)]), (0.5, [(4.5, 5.5), (5, 6), (5.5, 6.5)])])
def test_damaged_sound_costs_the_windows_that_it_would_cost_alone(stride, lost, tmp_path):
    """Over the whole file the loss is under a twentieth, which one long window would put up with."""
    path = with_damaged_sound(write_video(tmp_path / "a.mp4", 12), 5.3, 5.7)
    (whole,) = read(path, batch_size=24, stride=stride)
    assert [failure.window for failure in whole.failures] == lost
    assert len(whole.batch.clips) + len(lost) == len(consecutive_windows(0, 12, 1, stride))
    for failure in whole.failures:
        with pytest.raises(MediaError, match=failure.reason):
            load_clip(path, *failure.window)


def with_a_hole(path, first, last):
    data = bytearray(path.read_bytes())
    data[int(first * len(data)) : int(last * len(data))] = bytes(int(last * len(data)) - int(first * len(data)))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("damaged", ["picture", "sound"])
def test_the_windows_after_damage_do_not_each_decode_from_the_key_frame(tmp_path, monkeypatch, damaged):
    options = {"g": "300", "sc_threshold": "0", "preset": "ultrafast", "muxer": {"movflags": "faststart"}}
    path = write_video(tmp_path / "a.mp4", 40, audio=None if damaged == "picture" else "aac", **options)
    path = with_a_hole(path, 0.25, 0.26) if damaged == "picture" else with_damaged_sound(path, 10.3, 29.7)
    runs = mock.Mock(wraps=frames._decode_run)
    monkeypatch.setattr(frames, "_decode_run", runs)
    (whole,) = read(path, batch_size=40)
    lost = [round(failure.window[0]) for failure in whole.failures]
    assert lost == list(range(lost[0], 30))  # up to the next key frame
    assert 5 < lost[0] < 15
    assert numbers_of(whole.batch.video[:, 0]) == [10 * start for start in range(40) if start not in lost]
    assert runs.call_count <= 8
    with pytest.raises(MediaError):
        load_clip(path, 29, 30, num_frames=2)


def test_each_row_is_finished_once_with_its_last_window(tmp_path):
    paths = [write_video(tmp_path / f"{row}.mp4", seconds, audio=None) for row, seconds in enumerate([1, 5, 2])]
    reads = read([*paths, tmp_path / "absent.mp4"], batch_size=2)
    assert [read.finished for read in reads] == [[0], [2, 3], [], [], [1]]
