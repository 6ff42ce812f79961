"""Sound with no picture is an input of every command, with no flag."""

import json

import numpy as np
import pytest
import torch

import tvlt_fast
from tests.data.support import SETTINGS, batches
from tests.media.support import write_video
from tests.train.support import cli, metrics
from tvlt_fast.batch import ClipSettings, Needs
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import is_sound_only, open_source

CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "mp3", "ogg": "libopus"}
PITCHES = {"low": 300, "high": 3000}
LISTENING = Needs(frames=False, sound_required=True)


def write_tone(path, hertz, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"codec": None, "audio": CODECS[path.suffix[1:]], "sample_rate": 16_000} | options
    return write_video(path, 0.5, sound=lambda times: 0.3 * np.sin(2 * np.pi * hertz * times), **options)


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """A folder for each pitch with a file in each format, and a cover."""
    folder = tmp_path_factory.mktemp("tones")
    for label, hertz in PITCHES.items():
        for number, suffix in enumerate(CODECS):
            write_tone(folder / label / f"{number}.{suffix}", hertz + 10 * number)
    (folder / "low/cover.jpg").touch()
    return folder


def write_table(tones, path, header):
    files = sorted(tones.glob("*/[0-9].*"))
    blank = "," * header.startswith("video,audio")
    path.write_text(f"{header}\n" + "".join(f"{blank}{file},{file.parent.name},{file.stem}\n" for file in files))
    return path


@pytest.mark.parametrize("header", [None, "audio,label,fold", "video,label,fold", "video,audio,label,fold"])
def test_folders_and_tables_of_sounds_give_the_same_rows(tones, tmp_path, header):
    source = write_table(tones, tmp_path / "m.csv", header) if header else tones
    assert is_sound_only(open_source(source))
    (batch,) = batches(source, 8, 8, needs=LISTENING, training=False, shuffled=False)
    assert batch.frame_counts == [0] * 8
    for clip, waveform in zip(batch.clips, batch.waveforms, strict=True):
        hertz = np.abs(np.fft.rfft(waveform, 44_100)).argmax()
        assert hertz == pytest.approx(PITCHES[clip.cells["label"]] + 10 * (clip.row % 4), abs=2)


def test_a_classifier_learns_from_sounds_and_then_never_reads_frames(tones, tmp_path):
    table = write_table(tones, tmp_path / "m.csv", "audio,label,fold")
    run = tvlt_fast.train("classify-tiny", table, tmp_path / "run", fold=3, steps=20, batch=6, workers=0).run
    scores = tvlt_fast.evaluate(run, table, workers=0)
    assert (scores.metrics["top1"], scores.scored, scores.training_rows) == (1, 2, 0)
    film = write_video(tmp_path / "film.mkv", 0.5, audio="flac")
    sound = write_video(tmp_path / "film.flac", 0.5, codec=None, audio="flac")
    *rows, seen, heard = tvlt_fast.predict(run, [tones, film, sound], workers=0).rows
    assert [row["label"] for row in rows] == 4 * ["high"] + 4 * ["low"]
    assert seen["probability"] == pytest.approx(heard["probability"], abs=1e-5)
    assert tvlt_fast.train("classify-tiny", table, run, fold=3, steps=21, batch=6, workers=0).step == 21


def test_sounds_are_checked_and_prepared(tones, tmp_path):
    report = json.loads(cli("check", tones, "--json", "--workers", 0).stdout)
    assert (report["usable"], report["sounds"], report["problems"]) == (8, 8, [])
    prepare(open_source(tones), tmp_path, SETTINGS, workers=0)
    assert is_sound_only(open_source(tmp_path))
    options = {"needs": LISTENING, "settings": ClipSettings(frame_height=32)}  # which no sound depends on
    (raw,), (stored,) = (batches(source, 8, 8, **options) for source in (tones, tmp_path))
    assert stored.clips == raw.clips
    torch.testing.assert_close(stored.waveforms, raw.waveforms, atol=1e-4, rtol=0)
    (headers,) = batches(tmp_path, 8, 8, headers_only=True, needs=Needs(frames_required=False))
    assert (headers.frame_counts, headers.mel_lengths) == ([0] * 8, raw.mel_lengths)


def test_a_task_that_needs_frames_skips_a_sound_among_videos(tones, tmp_path):
    write_video(tmp_path / "a.mp4", 1)
    (table := tmp_path / "m.csv").write_text(f"video,audio\na.mp4,\n,{tones}/low/0.wav\n")
    assert not is_sound_only(open_source(table))
    (batch,) = batches(table, 2, training=False, shuffled=False)
    assert batch.skipped == [(f"{tones}/low/0.wav", "it has no video stream")]
    (batch,) = batches(table, 2, training=False, shuffled=False, needs=Needs(frames_required=False))
    assert batch.frame_counts == [2, 0]


def test_a_video_named_like_a_sound_is_a_video(tmp_path):
    write_tone(tmp_path / "a.ogg", 300, codec="libvpx")
    assert not is_sound_only(open_source(tmp_path))


def test_a_dataset_of_sounds(tones):
    dataset = tvlt_fast.ClipDataset(tones)
    batch = tvlt_fast.collate([dataset[0], dataset[7]])
    assert [clip.cells["label"] for clip in batch.clips] == ["high", "low"]
    assert batch.mel().shape == (2, 44, 128)


def test_pretraining_on_sounds_reconstructs_them(tones, tmp_path):
    run = tvlt_fast.train("pretrain-tiny", tones, tmp_path, steps=10, batch=4, workers=0).run
    first, *_, last = metrics(run)
    assert [name for name in last if name.endswith("_loss")] == ["audio_loss"]
    assert last["audio_loss"] < first["audio_loss"] / 2


def test_a_classifier_trains_on_sounds_among_videos(tones, tmp_path):
    write_video(tmp_path / "a.mp4", 0.5)
    write_video(tmp_path / "mute.mp4", 0.5, audio=None)
    rows = f"a.mp4,film\nmute.mp4,film\n{tones}/low/0.wav,tone\n{tones}/high/0.wav,tone\n"
    (table := tmp_path / "m.csv").write_text("video,label\n" + rows)
    fields = {"min_crop_area": 0.5, "flip": True, "time_mask": 0.2, "modality_dropout": 0.5, "patch_dropout": 0.5}
    run = tvlt_fast.train("classify-tiny", table, tmp_path / "run", steps=12, batch=2, workers=0, **fields).run
    assert np.isfinite([row["loss"] for row in metrics(run)]).all()
    assert (tvlt_fast.evaluate(run, table, workers=0).scored, metrics(run, "skipped.jsonl")) == (4, [])
