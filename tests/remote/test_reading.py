import io
import json
import logging
import shutil
import tarfile
import threading
import traceback

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvlt_fast
from tests.data.support import SETTINGS, batches, contents
from tests.media.support import picture, write_video
from tvlt_fast.batch import Needs
from tvlt_fast.data.loading import workers
from tvlt_fast.data.loading.loader import load_batches
from tvlt_fast.data.loading.sampling import make_jobs, share_out, with_upcoming
from tvlt_fast.data.shards import read_ahead
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.fingerprint import row_keys
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError, MediaError, StorageError
from tvlt_fast.remote import blocks, store

NAMES = [f"{label}/{number} é.mp4" for number, label in enumerate("aabb")]
SOURCES = ["videos", "videos/a/0 é.mp4", "tables/rows.csv", "described", "tars", "tars/0.tar", "parquet", "shards"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The same four videos as each kind of source."""
    data = tmp_path_factory.mktemp("data")
    for folder in ("videos/a", "videos/b", "tables", "tars", "parquet"):
        (data / folder).mkdir(parents=True)
    for video, name in enumerate(NAMES):
        write_video(data / "videos" / name, draw=lambda number, video=video: picture(100 * video + number))
        with tarfile.open(data / f"tars/{video // 2}.tar", "a") as tar:
            tar.add(data / "videos" / name, f"{video}.mp4")
            tar.addfile(_header(f"{video}.txt", 4), io.BytesIO(b"text"))
    (data / "tables/rows.csv").write_text("video,start\n" + "".join(f"../videos/{name},0.25\n" for name in NAMES))
    shutil.copytree(data / "videos", data / "described")
    (data / "described/metadata.csv").write_text("file_name,label\n" + "".join(f"{name},x\n" for name in NAMES[1:]))
    table = pa.table({"video": [(data / "videos" / name).read_bytes() for name in NAMES]})
    pyarrow.parquet.write_table(table, data / "parquet/0.parquet")
    prepare(open_source(data / "videos"), data / "shards", SETTINGS, 0, shard_bytes=1)
    return data


def _header(name, size):
    header = tarfile.TarInfo(name)
    header.size = size
    return header


def test_every_kind_of_source_gives_the_local_rows_and_clips(data, bucket):
    url = bucket.upload(data)
    for source in SOURCES:
        assert np.array_equal(row_keys(open_source(f"{url}/{source}")), row_keys(open_source(data / source))), source
        assert contents(batches(f"{url}/{source}", 4)) == contents(batches(data / source, 4)), source


def test_images_and_captions_are_read_as_local_ones_are(bucket, tmp_path):
    image = PIL.Image.fromarray(picture(7))
    turned = PIL.Image.Exif()
    turned[274] = 6
    image.save(tmp_path / "a.jpg", exif=turned)
    for name in ("b.png", "c.avif"):
        image.save(tmp_path / name)
    write_video(tmp_path / "d.mkv", 1, audio="flac")
    for name in ("a.srt", "b.en.srt", "c.srt", "named.srt"):
        (tmp_path / name).write_text(f"1\r\n00:00:00,000 --> 00:00:00,500\r\nfrom {name}\r\n")
    (tmp_path / "rows.csv").write_text("video,captions\na.jpg,\nb.png,\nc.avif,\nd.mkv,named.srt\n")
    sources = f"{bucket.upload(tmp_path)}/rows.csv", tmp_path / "rows.csv"
    (ours,), (local,) = (batches(source, 4, training=False, needs=Needs()) for source in sources)
    assert len(ours.clips) == 4
    assert ours.video.equal(local.video)
    texts = [open_source(sources[0]).cues(row)[0].text for row in range(4)]
    assert texts == ["from a.srt", "from b.en.srt", "from c.srt", "from named.srt"]


def test_slow_failed_and_cut_off_replies_change_nothing(data, bucket, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**14)  # so that faults also come while FFmpeg reads
    for source in ("tars", "shards"):
        url = bucket.upload(data / source, source)
        bucket.fail("cut", 0, "short", 0, "busy", 0, "failure", 0, 0.05)
        assert contents(batches(url, 4, 2)) == contents(batches(data / source, 4, 2))
    assert {"cut", "short", 0.05} <= {request["fault"] for request in bucket.requests()}


def test_a_wait_for_the_store_is_not_a_hung_decoder(data, bucket, monkeypatch, caplog):
    monkeypatch.setattr(workers, "DECODE_SECONDS", 2)
    url = bucket.upload(data / "shards")
    bucket.fail(2.5)
    assert contents(batches(url, 2, workers=1)) == contents(batches(data / "shards", 2))
    assert "died" not in caplog.text


@pytest.mark.parametrize("served", [0, 1])
def test_an_outage_stops_the_loader_and_replaces_no_row(data, bucket, monkeypatch, capfd, served):
    monkeypatch.setattr(store, "PATIENCE", 0.05)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**10)
    monkeypatch.setattr(blocks, "prefetch", lambda *_arguments, **_options: None)
    url = bucket.upload(data / "videos")
    bucket.fail(*[0] * served, *["failure"] * 1000)  # before the file is opened, or while FFmpeg reads it
    with pytest.raises(StorageError, match=r"mp4 cannot be reached: .*Hiccup"):
        list(batches(url, 4))
    assert "Traceback" not in capfd.readouterr().err


def test_missing_and_shortened_objects_are_skipped_like_files(data, bucket, tmp_path):
    damaged = shutil.copytree(data / "shards", tmp_path / "shards")
    (damaged / "shard-000000.tar").unlink()
    (damaged / "shard-000001.tar").write_bytes((damaged / "shard-000001.tar").read_bytes()[:2000])
    (ours,), (local,) = batches(bucket.upload(damaged), 4), batches(damaged, 4)
    assert contents([ours]) == contents([local])
    assert {reason for _, reason in ours.skipped} == {"No such file or directory", "the file has been cut short"}


def test_a_window_of_a_long_video_costs_few_blocks_and_the_cache_is_bounded(bucket, tmp_path, monkeypatch):
    (tmp_path / "videos").mkdir()
    write_video(tmp_path / "videos/long.mp4", 60)
    prepare(open_source(tmp_path / "videos"), tmp_path / "shards", SETTINGS, 0)
    url = bucket.upload(tmp_path / "shards")
    size = (tmp_path / "shards/shard-000000.tar").stat().st_size
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(blocks, "CACHE_BYTES", 6 * 2**16)
    monkeypatch.setattr(read_ahead, "WHOLE_BYTES", 2**16)
    bucket.requests()
    assert contents(batches(url, 1, 1, shuffled=False)) == contents(batches(tmp_path / "shards", 1, 1, shuffled=False))
    fetched = sum(request["size"] for request in bucket.requests() if request["path"].endswith(".tar"))
    assert fetched < size / 3
    assert contents(batches(url, 4)) == contents(batches(tmp_path / "shards", 4))
    assert sum(stop - start for _, start, stop in blocks.cache._blocks) <= 6 * 2**16


@pytest.mark.parametrize(("needs", "requests"), [(Needs(), 3), (Needs(sound=False), 2), (Needs(frames=False), 2)])
def test_every_byte_of_a_long_rows_window_is_asked_for_ahead(needs, requests, long_rows, bucket, monkeypatch):
    manifest = open_source(bucket.upload(long_rows))
    monkeypatch.setattr(read_ahead, "WHOLE_BYTES", 0)
    read = store.read
    askers = []

    def noted_read(*arguments, **options):
        askers.append(threading.current_thread())
        return read(*arguments, **options)

    monkeypatch.setattr(store, "read", noted_read)
    for seed in range(6):
        options = {"seed": seed, "training": True, "workers": 0, "device": torch.device("cpu")}
        blocks.forget()
        askers.clear()
        remote, local = (
            list(load_batches(rows, [range(2)], SETTINGS, needs, **options))
            for rows in (manifest, open_source(long_rows))
        )
        assert contents(remote) == contents(local)
        assert 2 < len(askers) <= 2 * requests
        assert threading.current_thread() not in askers


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_video(folder / "0.mp4", 40)
    shutil.copy(folder / "0.mp4", folder / "1.mp4")
    shards = tmp_path_factory.mktemp("long-shards")
    prepare(open_source(folder), shards, SETTINGS, 0)
    return shards


@given(st.integers(0, 4), st.integers(1, 9), st.integers(1, 20))
def test_a_job_knows_the_next_rows_of_its_worker(count, batch, ahead):
    jobs = list(make_jobs(share_out(range(12 * batch), 0, 1, batch), 50, 0, shuffled=False))
    turn = max(count, 1)
    told = list(with_upcoming(jobs, count, ahead))
    assert [job.rows for job in told] == [job.rows for job in jobs]
    for number, job in enumerate(told):
        assert (
            list(job.upcoming) == [row for later in jobs[number + turn :: turn] for row in later.rows.items()][:ahead]
        )


def test_tables_and_tars_are_fetched_again_only_when_they_change(data, bucket):
    tars = bucket.upload(data / "tars", "tars")
    table = f"{bucket.upload(data / 'tables', 'tables')}/rows.csv"
    assert [len(open_source(source)) for source in (tars, table)] == [4, 4]
    bucket.requests()
    assert [len(open_source(source)) for source in (tars, table)] == [4, 4]
    assert not [request for request in bucket.requests() if request["size"] and "." in request["path"]]
    bucket.client.pipe_file(table, b"video\na.mp4\n")
    bucket.client.pipe_file(f"{tars}/1.tar", (data / "tars/0.tar").read_bytes())
    assert len(open_source(table)) == 1
    assert open_source(tars).cell(3, "video") == "1.tar/1.mp4"


def test_a_local_manifest_or_file_name_never_opens_a_url(data, bucket, tmp_path):
    url = f"{bucket.upload(data / 'videos')}/{NAMES[0]}"
    (tmp_path / "rows.csv").write_text(f"video,audio,captions\n{url},{url},{url}.srt\n")
    bucket.requests()
    (batch,) = batches(tmp_path / "rows.csv", 1, training=False)
    assert batch.skipped[0][1] == "No such file or directory"
    with pytest.raises(MediaError, match="No such file"):
        open_source(tmp_path / "rows.csv").cues(0)
    with pytest.raises(MediaError, match="No such file"):
        tvlt_fast.load_clip(url)
    assert not bucket.requests()


def test_a_manifest_in_a_bucket_names_only_that_buckets_files(data, bucket):
    video = f"{bucket.upload(data / 'videos')}/{NAMES[0]}"
    table = f"{bucket.url}/tables/rows.csv"
    bucket.client.pipe_file(table, f"video\n{video}\n".encode())
    assert open_source(table).segment(0).video == video
    for cell in (data / "videos" / NAMES[0], "s3://other/a.mp4", "../../other/a.mp4", "http://127.0.0.1/a.mp4?sig=xyz"):
        bucket.client.pipe_file(table, f"video\n{video}\n{cell}\n".encode())
        with pytest.raises(DataError, match=f"^{table}, row 3: video is not in {bucket.url};"):
            open_source(table)
    member = {"video": "a.mp4", "#archive": str(data / "tars/0.tar"), "#video_offset": 512, "#video_size": 512}
    bucket.client.pipe_file(f"{table}.jsonl", json.dumps(member).encode())
    assert open_source(f"{table}.jsonl").segment(0).files() == [f"{bucket.url}/tables/a.mp4"]


def test_a_playlist_in_a_bucket_opens_no_local_file(data, bucket):
    playlist = f"ffconcat version 1.0\nfile {data.name}.mp4\n"
    shutil.copy(data / "videos" / NAMES[0], data.parent / f"{data.name}.mp4")
    bucket.client.pipe_file(f"{bucket.url}/list.mp4", playlist.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data.parent)
        (batch,) = batches(f"{bucket.url}/list.mp4", 1, training=False)
    assert not batch.clips


@pytest.mark.parametrize(
    ("objects", "source", "message"),
    [
        ({}, "nothing", "URL/nothing does not exist"),
        ({"a.zip": b"x"}, "a.zip", "URL/a.zip is not a folder"),
        ({"d/a.zip": b"x"}, "d", "URL/d holds no videos"),
        ({"d/a.csv": b"name\nx\n"}, "d/a.csv", "URL/d/a.csv has no column named video"),
        ({"d/a.tar": b"x" * 2000}, "d", "URL/d/a.tar is not an uncompressed tar"),
        ({"d/shards.json": b"{"}, "d", "URL/d/shards.json is damaged"),
        ({"d/meta/esc50.csv": b"x", "d/audio/a.wav": b"x"}, "d", "URL/d looks like ESC-50"),
        ({"d/a.csv": b"youtube_id,time_start,time_end\n", "d/a/a.mp4": b"x"}, "d", "URL/d looks like Kinetics"),
    ],
)
def test_bad_sources_are_named_by_their_url(bucket, objects, source, message):
    for name, content in objects.items():
        bucket.client.pipe_file(f"{bucket.url}/{name}", content)
    with pytest.raises(DataError, match=message.replace("URL", bucket.url)):
        open_source(f"{bucket.url}/{source}")


@pytest.mark.parametrize("url", ["s3://key:hun/ter2@b/d", "s3://b/d?X-Amz-Signature=ter2", "http://127.0.0.1/a?s=ter2"])
def test_a_url_with_credentials_is_refused_and_not_repeated(bucket, url):
    with pytest.raises(StorageError, match="a URL m") as raised:
        open_source(url)
    assert "ter2" not in str(raised.value)
    assert not bucket.requests()


def test_a_refusal_ends_at_once_and_quotes_no_credentials(data, bucket, caplog):
    caplog.set_level(logging.INFO)
    url = bucket.upload(data / "shards")
    bucket.fail("denied")
    with pytest.raises(StorageError, match=r"PermissionError: .*Credential=\*\*\*") as raised:
        list(batches(url, 4))
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert not [secret for secret in bucket.secrets if secret in shown]
