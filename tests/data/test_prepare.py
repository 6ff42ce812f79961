import json
import os
import shutil
import signal
import tarfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import tvlt_kernels as ops
from tests.data.support import SETTINGS, batches, contents
from tests.media.support import numbers_of, picture, sweep, write_video
from tests.train.support import Forked, cli, flags, losses, train_arguments
from tvlt_fast import load_clip
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.shards import prepare as preparing
from tvlt_fast.data.shards import transcode
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError

STORED = Path(__file__).parents[1] / "stored/shards-1"


@pytest.fixture(scope="module")
def shards(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    outcome = prepare(open_source(folder), out, SETTINGS, workers=2, shard_bytes=200_000)
    assert outcome.rows == 5
    assert outcome.skipped == [{"row": 6, "file": str(folder / "bad.mp4"), "reason": "the file is empty"}]
    return out


def test_windows_from_shards_are_fresh_and_sound_and_frames_share_them(shards):
    starts = set()
    for batch in batches(shards, 40):
        for clip, frames, waveform in zip(batch.clips, batch.video, batch.waveforms, strict=True):
            first, second = (number - 100 * clip.row for number in numbers_of(frames))
            begins = np.ceil(first / 2.5) / 4  # frames were kept every quarter of a second
            np.testing.assert_allclose(waveform, sweep(begins + np.arange(44_100) / 44_100), atol=1e-4)
            assert second - first == 5
            starts.add(begins)
    assert len(starts) > 10


def test_shards_are_plain_tar_files_of_videos_and_records(shards, tmp_path):
    assert sorted(path.name for path in shards.glob("[!.]*") if path.suffix != ".tar") == [
        "index.parquet", "shards.json", "skipped.jsonl"
    ]  # fmt: skip
    tars = list(shards.glob("*.tar"))
    assert len(tars) > 1
    for path in tars:
        with tarfile.open(path) as tar:
            tar.extractall(tmp_path, filter="data")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"{row:09}.{suffix}" for row in range(5) for suffix in ("json", "mp4")
    ]
    assert numbers_of(load_clip(tmp_path / "000000002.mp4", num_frames=4).frames) == [200, 210, 220, 230]


@pytest.mark.parametrize("loudness", [0.01, 1, 30])
def test_a_short_clip_is_the_same_from_shards_as_from_its_file(tmp_path, loudness, monkeypatch):
    monkeypatch.setattr(transcode, "SOUND_PIECE", 30_000)
    monkeypatch.setattr(transcode, "FRAME_PIECE", 3)
    write_video(tmp_path / "a.mov", audio="pcm_f32le", sound=lambda times: loudness * sweep(times))
    (tmp_path / "m.csv").write_text("video,start,end\na.mov,0.52,3.7\n")
    prepare(open_source(tmp_path / "m.csv"), tmp_path / "out", ClipSettings(), workers=0)
    (raw,), (stored,) = (batches(tmp_path / each, 1, settings=ClipSettings()) for each in ("m.csv", "out"))
    assert numbers_of(stored.video[0]) == numbers_of(raw.video[0])
    assert (stored.video.float() - raw.video).abs().mean() < 2
    torch.testing.assert_close(stored.waveforms, raw.waveforms, atol=2e-5 * max(loudness, 1), rtol=0)
    assert (ops.log_mel(stored.waveforms)[0] - ops.log_mel(raw.waveforms)[0]).abs().mean() < 1e-3


def test_images_separate_sound_columns_and_source_videos_survive(tmp_path):
    PIL.Image.fromarray(picture(9)).save(tmp_path / "still.png")
    write_video(tmp_path / "mute.mp4", audio=None)
    write_video(tmp_path / "sound.wav", 0.5, codec=None, audio="pcm_s16le", sample_rate=16_000)
    rows = ["still.png,sound.wav,a,train", "mute.mp4,sound.wav,b,val", "mute.mp4,,c,val", "still.png,,d,train"]
    (tmp_path / "m.csv").write_text("\n".join(["video,audio,label,split", *rows]))
    prepare(open_source(tmp_path / "m.csv"), tmp_path / "out", SETTINGS, workers=0)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    table = open_source(moved).table
    assert table["label"].to_pylist() == list("abcd")
    assert table["source_video"].to_pylist() == ["still.png", "mute.mp4", "mute.mp4", "still.png"]
    raw, stored = (next(batches(each, 4, training=False)) for each in (tmp_path / "m.csv", moved))
    assert (stored.clips, stored.frame_counts) == (raw.clips, raw.frame_counts)
    assert [numbers_of(each) for each in stored.video] == [numbers_of(each) for each in raw.video]


def test_a_killed_prepare_resumes_and_never_looks_whole(clips, tmp_path):
    arguments = ["prepare", clips, *flags(out=(out := tmp_path / "out"), workers=1)]
    process = Forked(arguments)
    while len(list(out.glob(".work/*.json"))) < 3:
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    with pytest.raises(DataError, match="only partly prepared"):
        open_source(out)
    assert "holds 32 rows; 0 were skipped" in cli(*arguments).output
    cli("prepare", clips, *flags(out=tmp_path / "whole", workers=0))
    assert (out / "shard-000000.tar").read_bytes() == (tmp_path / "whole/shard-000000.tar").read_bytes()
    cli(*train_arguments(out, tmp_path / "run", steps=2))
    assert len(losses(tmp_path / "run")) == 2


def test_a_full_disk_gets_a_message_and_no_row_is_done_twice(folder, shards, tmp_path, monkeypatch):
    done, add = [], tarfile.TarFile.addfile

    def add_until_full(tar, header, content):
        if header.name == "000000003.json" and "failed" not in done:
            done.append("failed")
            raise OSError(28, "No space left on device")
        add(tar, header, content)

    monkeypatch.setattr(tarfile.TarFile, "addfile", add_until_full)
    monkeypatch.setattr(preparing, "transcode", lambda *given: (done.append(given[1]), transcode.transcode(*given))[1])
    with pytest.raises(DataError, match="No space left on device"):
        prepare(open_source(folder), tmp_path, SETTINGS, workers=0, shard_bytes=1)
    assert len(list(tmp_path.glob("*.tar"))) == 3
    prepare(open_source(folder), tmp_path, SETTINGS, workers=0, shard_bytes=1)
    assert len(done) == len(set(done)) == 6
    assert contents(batches(tmp_path, 10)) == contents(batches(shards, 10))


def test_other_peoples_files_and_other_shards_are_left_alone(folder, shards, clips, tmp_path):
    (tmp_path / "index.parquet").write_text("mine")
    assert "holds other files" in cli("prepare", folder, "--out", tmp_path, status=1).output
    assert [path.name for path in tmp_path.iterdir()] == ["index.parquet"]
    before = {path: path.stat().st_mtime_ns for path in shards.glob("[!.]*")}
    assert "holds other shards: window_samples was" in cli("prepare", folder, "--out", shards, status=1).output
    with pytest.raises(DataError, match=r"other shards: 5 of its rows, such as that of \d.mkv, are not in"):
        prepare(open_source(clips), shards, SETTINGS, workers=0)
    assert prepare(open_source(folder), shards, SETTINGS, workers=0).rows == 5
    assert {path: path.stat().st_mtime_ns for path in shards.glob("[!.]*")} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ClipSettings(5, 88_200), "keeps 4 frames a window, not 5"),
        (ClipSettings(2, 11_025), "a frame every 0.25 s, not every 0.125 s"),
        (ClipSettings(2, 44_100, frame_width=320), "has frame_width 224, not 320"),
    ],
)
def test_clips_that_need_frames_which_were_not_kept_are_refused(shards, settings, message):
    with pytest.raises(DataError, match=message):
        next(batches(shards, 1, settings=settings))


def test_a_shard_that_was_cut_short_is_named_and_a_newer_format_is_refused(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    os.truncate(copy / "shard-000000.tar", 1000)
    (batch,) = batches(copy, 5, 5, training=False)
    assert (f"{copy}/shard-000000.tar at byte 512", "the file has been cut short") in batch.skipped
    (copy / "shards.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(DataError, match="format version 3; upgrade"):
        open_source(copy)


def test_shards_of_format_1_still_open():
    (batch,) = batches(STORED, 2, training=False, settings=ClipSettings(1, 4410))
    assert sorted(numbers_of(frames)[0] for frames in batch.video) == [0, 9]
    sound = next(waveform for clip, waveform in zip(batch.clips, batch.waveforms, strict=True) if clip.samples)
    np.testing.assert_allclose(sound, 8 * sweep(np.arange(4410) / 44_100), atol=2e-4)
