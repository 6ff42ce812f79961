import gc
import itertools
import multiprocessing
import multiprocessing.resource_sharer
import os
import signal
import socket
import time
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import batches, contents
from tests.media.support import cut_short, numbers_of, picture, sweep, write_video
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading import row_decoder, workers
from tvlt_fast.data.loading.sampling import make_jobs, share_out
from tvlt_fast.data.loading.workers import Workers
from tvlt_fast.errors import DataError


@given(st.integers(1, 40), st.integers(1, 30), st.integers(1, 4), st.integers(1, 7))
def test_each_row_comes_once_an_epoch_however_the_steps_are_shared(rows, batch, ranks, micro_batch):
    steps = (range(step * batch, (step + 1) * batch) for step in range(3 * rows))
    spans = [span for step in steps for rank in range(ranks) for span in share_out(step, rank, ranks, micro_batch)]
    order = [job.rows[position] for job in make_jobs(spans, rows, seed=1) for position in job.positions]
    assert len(order) == 3 * rows * batch
    assert all(sorted(order[at : at + rows]) == list(range(rows)) for at in range(0, len(order), rows))


def test_clips_depend_on_the_seed_and_position_alone(folder):
    expected = contents(batches(folder, 14))
    assert contents(batches(folder, 14, 3, workers=2)) == expected
    assert contents(batches(folder, 14, 1)) == expected
    assert contents(batches(folder, 14, seed=1)) != expected


def test_windows_are_fresh_and_sound_and_frames_share_them(folder):
    starts = set()
    for batch in batches(folder, 24):
        assert (batch.video.dtype, batch.waveforms.shape) == (torch.uint8, (4, 44_100))
        for frames, waveform in zip(batch.video, batch.waveforms, strict=True):
            first, second = (number % 100 for number in numbers_of(frames))
            expected = sweep(first / 10 + np.arange(48_510) / 44_100)  # from the first frame, for 1.1 s
            assert scipy.signal.correlate(expected, waveform.numpy(), "valid").max() > 0.99 * waveform.square().sum()
            assert second - first == 5
            starts.add(first)
    assert len(starts) > 10


def test_a_partner_is_never_from_the_same_video(folder, tmp_path):
    (tmp_path / "twin.mkv").symlink_to(folder / "0.mkv")
    (tmp_path / "m.csv").write_text(f"video,start\n{folder}/0.mkv,0\n{folder}/0.mkv,2\ntwin.mkv,1\n{folder}/1.mkv,0\n")
    videos = [
        (own[0] // 100, partner and partner[0] // 100)
        for *_, own, partner, _ in contents(batches(tmp_path / "m.csv", 24))
    ]
    assert set(videos) == {(0, None), (0, 1), (1, 0)}


def test_an_unreadable_file_is_counted_and_replaced_in_training(folder):
    loaded = list(batches(folder, 12))
    assert [len(batch.clips) for batch in loaded] == [4, 4, 4]
    assert {each for batch in loaded for each in batch.skipped} == {(str(folder / "bad.mp4"), "the file is empty")}
    assert all(row == frames[0] // 100 for row, _, _, frames, _, _ in contents(loaded))


def test_evaluation_reads_each_row_once_from_its_middle(folder):
    loaded = list(batches(folder, 6, 3, training=False))
    assert sorted(frames for _, _, _, frames, _, _ in contents(loaded)) == [
        [100 * v + 15, 100 * v + 20] for v in range(5)
    ]
    assert sum(len(batch.skipped) for batch in loaded) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_data_with_no_readable_file_is_refused(tmp_path, workers):
    (tmp_path / "a.mp4").touch()
    with pytest.raises(DataError, match=r"all 1 rows tried are unreadable, such as .*a\.mp4: the file is empty$"):
        list(batches(tmp_path, 4, workers=workers))


def test_windows_come_from_the_part_of_a_truncated_file_that_decodes(tmp_path):
    cut_short(write_video(tmp_path / "cut.mp4", seconds=20, muxer={"movflags": "faststart"}), 0.3)
    for batch in batches(tmp_path, 32):
        assert batch.skipped == []
        assert all(numbers_of(frames)[1] - numbers_of(frames)[0] == 5 for frames in batch.video)
        assert batch.waveforms[:, -300:].std(1).min() > 0.1


def test_images_separate_sound_and_no_sound_share_a_batch(tmp_path):
    PIL.Image.fromarray(picture(9)).save(tmp_path / "still.png")
    write_video(tmp_path / "mute.mp4", audio=None)
    write_video(tmp_path / "sound.wav", 0.5, codec=None, audio="pcm_s16le", sample_rate=16_000)
    (tmp_path / "m.csv").write_text(
        "video,audio\nstill.png,sound.wav\nmute.mp4,sound.wav\nmute.mp4,\nmute.mp4,absent.wav\n"
    )
    (batch,) = batches(tmp_path / "m.csv", 4, training=False, settings=ClipSettings(2, 44_100, speech_probability=1))
    found = {
        clip.row: (count, clip.samples, clip.speech)
        for clip, count in zip(batch.clips, batch.frame_counts, strict=True)
    }
    assert found == {0: (1, 22_050, ((0, 0.5),)), 1: (2, 22_050, ((0, 0.5),)), 2: (2, 0, ())}
    assert batch.skipped == [(str(tmp_path / "absent.wav"), "No such file or directory")]


def test_workers_do_not_collect_the_parents_garbage(folder, tmp_path, monkeypatch):
    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    open_segment = row_decoder.OpenSegment
    monkeypatch.setattr(row_decoder, "OpenSegment", lambda segment: (gc.collect(), open_segment(segment))[1])
    garbage = Garbage()
    garbage.cycle = garbage
    gc.collect()  # it is now old, so that only a full collection finds it
    del garbage
    list(batches(folder, 2, workers=1))
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_a_killed_worker_is_replaced_and_no_clip_changes(folder):
    stream = batches(folder, 40, workers=2)
    loaded = list(itertools.islice(stream, 2))
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    assert contents([*loaded, *stream]) == contents(batches(folder, 40))
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    "fault", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(600)], ids=["crash", "hang"]
)
def test_a_file_that_crashes_or_hangs_the_decoder_is_named_and_skipped(folder, monkeypatch, fault):
    open_segment = row_decoder.OpenSegment
    monkeypatch.setattr(
        row_decoder,
        "OpenSegment",
        lambda segment: fault() if segment.video.endswith("3.mkv") else open_segment(segment),
    )
    monkeypatch.setattr(workers, "DECODE_SECONDS", 2)
    loaded = list(batches(folder, 12, workers=1))
    assert sum(len(batch.clips) for batch in loaded) == 12
    assert (str(folder / "3.mkv"), "it crashes or hangs the decoder") in [
        each for batch in loaded for each in batch.skipped
    ]


def test_a_parent_that_hangs_up_on_a_worker_causes_no_traceback(capfd):
    def offer_a_descriptor(_job):
        return multiprocessing.resource_sharer.DupFd(0), multiprocessing.resource_sharer.DupFd(0)

    answers = Workers(1).map(offer_a_descriptor, [0])
    abandoned, fetched = next(answers)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(abandoned._id[0])
    os.close(fetched.detach())  # which the worker serves only after the other
    answers.close()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("window", "cache_bytes", "opened"),
    [(200_000, 2**31, 5), (200_000, 2**20, 20), (44_100, 2**31, 20)],
    ids=["short rows", "too many rows", "rows of several windows"],
)
def test_short_rows_are_decoded_once_and_give_the_same_clips(
    folder, tmp_path, monkeypatch, window, cache_bytes, opened
):
    (table := tmp_path / "m.csv").write_text("video\n" + "".join(f"{folder}/{row}.mkv\n" for row in range(5)))
    settings = ClipSettings(num_frames=1, window_samples=window)
    expected = contents(batches(table, 20, settings=settings, cache_bytes=0))
    opening = mock.Mock(wraps=row_decoder.OpenSegment)
    monkeypatch.setattr(row_decoder, "OpenSegment", opening)
    assert contents(batches(table, 20, settings=settings, cache_bytes=cache_bytes)) == expected
    assert opening.call_count == opened
