"""A damaged shard gives an error and never a wrong clip, and repeating `prepare` repairs it."""

import json
import os
import random
import shutil
import tarfile

import pytest

from tests.data.support import SETTINGS, batches
from tests.media.support import sweep, write_video
from tests.train.support import cli, snapshot
from tvlt_fast.batch import ClipSettings, Needs
from tvlt_fast.data.loading.row_decoder import open_row
from tvlt_fast.data.shards import prepare as preparing
from tvlt_fast.data.shards import shard_segment
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError, MediaError


@pytest.fixture(scope="module")
def original(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    prepare(open_source(folder), out, SETTINGS, workers=0, shard_bytes=200_000)
    return out


@pytest.fixture
def shards(original, tmp_path):
    return shutil.copytree(original, tmp_path / "shards")


@pytest.fixture
def transcoded(monkeypatch):
    """The paths that rows are transcoded to from now on."""
    paths = []
    transcode = preparing.transcode

    def noting(segment, path, *rest):
        paths.append(path)
        return transcode(segment, path, *rest)

    monkeypatch.setattr(preparing, "transcode", noting)
    return paths


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def window(manifest, row, start):
    with open_row(manifest, row) as segment:
        frames = segment.frames(segment.frame_times(start, start + 0.5, 2))
        return frames.tobytes(), segment.waveform(start, start + 0.5).tobytes()


def everything(shards):
    manifest = open_source(shards)
    return [window(manifest, row, start) for row in range(len(manifest)) for start in (0, 3)]


def test_damage_anywhere_spoils_no_window_silently_and_spares_the_far_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_segment, "BLOCK_BYTES", 1024)  # so that a packet which went unverified would show
    prepare(open_source(write_video(tmp_path / "a.mp4", seconds=6)), tmp_path / "out", SETTINGS, workers=0)
    manifest = open_source(tmp_path / "out")
    starts = [at / 2 for at in range(12)]
    expected = {start: window(manifest, 0, start) for start in starts}
    tar = tmp_path / "out/shard-000000.tar"
    whole = tar.read_bytes()
    places = random.Random(0)
    spared = 0
    for at in [520, 1600, *(512 + places.randrange(manifest.cell(0, "shard_size") - 64) for _ in range(25))]:
        overwrite(tar, at, bytes(byte ^ 0xFF for byte in whole[at : at + 64]))
        reasons = []
        for start in starts:
            try:
                assert window(manifest, 0, start) == expected[start]
                spared += 1
            except MediaError as error:
                reasons.append(error.reason)
        assert set(reasons) == {"it is damaged; the same `tvlt-fast prepare` repairs it"}
        tar.write_bytes(whole)
    assert spared > 25 * 6


def test_check_finds_one_flipped_bit(shards):
    manifest = open_source(shards)
    tar = shards / manifest.cell(1, "video")
    at = manifest.cell(1, "shard_offset") + manifest.cell(1, "shard_size") // 2
    overwrite(tar, at, bytes([tar.read_bytes()[at] ^ 1]))
    (problem,) = json.loads(cli("check", shards, "--json", "--workers", 0, status=1).stdout)["problems"]
    assert (problem["row"], problem["reason"].partition(";")[0]) == (2, "it is damaged")


def record_at(tar):
    with tarfile.open(tar) as archive:
        return tar.read_bytes().index(b'"source_start": 0', archive.getmembers()[1].offset_data) + 16


DAMAGE = {  # and how many of the first shard's rows it costs
    "deleted": (lambda tar: tar.unlink(), None),
    "emptied": (lambda tar: os.truncate(tar, 0), None),
    "cut short": (lambda tar: os.truncate(tar, tar.stat().st_size - 30_000), 1),
    "video zeroed": (lambda tar: overwrite(tar, 20_000, bytes(4096)), 1),
    "header zeroed": (lambda tar: overwrite(tar, 0, bytes(512)), 1),
    "header garbled": (lambda tar: overwrite(tar, 0, b"x" * 512), 1),
    "record changed": (lambda tar: overwrite(tar, record_at(tar), b"7"), 1),
    "index deleted": (lambda tar: tar.with_name("index.parquet").unlink(), 0),
    "index zeroed": (lambda tar: overwrite(tar.with_name("index.parquet"), 100, bytes(200)), 0),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_repeating_prepare_redoes_just_the_damaged_rows(folder, original, shards, transcoded, name):
    rows = open_source(shards).table["video"].to_pylist().count("shard-000000.tar")
    assert 1 < rows < 5
    damage, cost = DAMAGE[name]
    damage(shards / "shard-000000.tar")
    assert prepare(open_source(folder), shards, SETTINGS, workers=0).rows == 5
    assert len(transcoded) == (rows if cost is None else cost)
    assert everything(shards) == everything(original)
    assert not (shards / ".work").exists()


def test_a_damaged_index_is_named(shards):
    data = (shards / "index.parquet").read_bytes()
    overwrite(shards / "index.parquet", data.index(b"0.mkv", data.index(b"0.mkv") - 1), b"7")
    with pytest.raises(DataError, match=r"index\.parquet is damaged"):
        open_source(shards)


def test_a_repair_keeps_the_whole_rows_whose_sources_are_gone(folder, original, shards, tmp_path):
    overwrite(shards / "shard-000000.tar", 20_000, bytes(4096))
    (tmp_path / "m.csv").write_text("video\n" + "".join(f"{video}.mkv\n" for video in range(5)))
    outcome = prepare(open_source(tmp_path / "m.csv"), shards, SETTINGS, workers=0)
    assert [row["file"] for row in outcome.skipped] == [str(tmp_path / "0.mkv")]
    assert everything(shards) == everything(original)[2:]


def test_skipped_sources_are_tried_again_and_their_rows_may_be_fixed(folder, tmp_path, transcoded):
    def prepared(*names):
        (tmp_path / "m.csv").write_text("video,label\n" + "".join(f"{name}.mkv,{name}\n" for name in names))
        outcome = prepare(open_source(tmp_path / "m.csv"), tmp_path / "out", SETTINGS, workers=0)
        return "".join(open_source(tmp_path / "out").table["label"].to_pylist()), len(outcome.skipped)

    for name in "ac":
        shutil.copy(folder / "0.mkv", tmp_path / f"{name}.mkv")
    assert prepared("typo", "a", "b") == ("a", 2)
    shutil.copy(folder / "1.mkv", tmp_path / "b.mkv")
    assert prepared("typo", "a", "b") == ("ab", 1)
    assert prepared("a", "c", "b") == ("acb", 0)
    assert len(transcoded) == len(set(transcoded)) == 3
    before = snapshot(tmp_path / "out")
    with pytest.raises(DataError, match=r"1 of its rows, such as that of c\.mkv, are not in"):
        prepared("a", "b")
    assert snapshot(tmp_path / "out") == before


def test_a_bad_caption_file_costs_only_itself_until_it_is_fixed(folder, tmp_path, transcoded):
    video = shutil.copy(folder / "0.mkv", tmp_path)
    (tmp_path / "0.srt").write_text("404")
    arguments = "prepare", video, "--out", tmp_path / "out", "--workers", 0
    said = cli(*arguments)
    assert "holds 1 rows; 0 were skipped" in said.stdout
    assert "Kept the video without its captions" in said.stderr
    (tmp_path / "0.srt").write_text("1\n00:00:00,000 --> 00:00:04,000\nhello\n")
    assert "captions" not in cli(*arguments).stderr

    (batch,) = batches(tmp_path / "out", 1, settings=ClipSettings(), needs=Needs(text_columns=("text",)))
    assert (batch.clips[0].text, len(transcoded)) == ("hello", 1)


@pytest.mark.parametrize("replaced", ["1.mkv", "1.wav", "1.srt", None])
def test_repeating_prepare_redoes_just_the_row_whose_source_was_replaced(folder, tmp_path, transcoded, replaced):
    def write_sources(number, version, suffixes):
        if ".mkv" in suffixes:
            shutil.copy(folder / f"{number + version}.mkv", tmp_path / f"{number}.mkv")
        if ".wav" in suffixes:  # of the same size
            options = {"codec": None, "audio": "pcm_s16le", "sample_rate": 8000}
            write_video(tmp_path / f"{number}.wav", sound=lambda times: sweep(times + version), **options)
        if ".srt" in suffixes:
            (tmp_path / f"{number}.srt").write_text(f"1\n00:00:00,000 --> 00:00:04,000\ntake {version}\n")

    def prepared(name):
        prepare(open_source(tmp_path / "m.csv"), tmp_path / name, SETTINGS, workers=0)
        return everything(tmp_path / name), open_source(tmp_path / name).table["captions"]

    (tmp_path / "m.csv").write_text("video,audio\n0.mkv,0.wav\n1.mkv,1.wav\n")
    for number in range(2):
        write_sources(number, 0, ".mkv.wav.srt")
    before = prepared("out")
    write_sources(0, 0, ".mkv.wav.srt")  # copied again, which is no change
    if replaced:
        write_sources(1, 1, replaced)
    else:
        (tmp_path / "1.mkv").write_text("a stub, to save space")
    after = prepared("out")
    assert len(transcoded) == 2 + bool(replaced)
    assert (after == prepared("fresh") != before) if replaced else (after == before)
