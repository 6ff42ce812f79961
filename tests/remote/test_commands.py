import json

import pytest

from tests.data.support import SETTINGS
from tests.train.support import cli, losses, on_two_ranks, snapshot, train_arguments
from tvlt_fast.data.demo import write_demo
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError, StorageError
from tvlt_fast.media.recent import cache_folder
from tvlt_fast.remote import store

TINY = "--recipe", "pretrain-tiny"


@pytest.fixture(scope="module")
def rows(clips):
    return open_source(clips).sample(4)


@pytest.fixture(scope="module")
def shards(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    cli("prepare", clips, "--out", folder, "--workers", 0, "--num-frames", 1, "--window-samples", 16_000, *TINY)
    return folder


def write(rows, out, **options):
    return prepare(rows, out, SETTINGS, 0, shard_bytes=1, **options)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_prepare_resumes_and_repairs_in_a_bucket_and_writes_the_local_bytes(rows, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE", 0.05)
    write(rows, tmp_path)
    out = f"{bucket.url}/shards"
    bucket.fail("failure", method="PUT", path="shard-000002")
    with pytest.raises(StorageError, match=r"shard-000002\.tar cannot be reached"):
        write(rows, out)
    with pytest.raises(DataError, match=f"^{out} is only partly prepared"):
        open_source(out)
    monkeypatch.setattr(store, "PATIENCE", 60)
    bucket.fail("failure", 0, method="PUT")
    bucket.requests()
    write(rows, out)
    uploaded = [request["path"].rpartition("/")[2] for request in bucket.requests() if request["method"] == "PUT"]
    assert uploaded == ["shard-000002.tar", "shard-000003.tar", "skipped.jsonl", "index.parquet"]
    assert bucket.contents("shards") == files_of(tmp_path)

    bucket.fail()
    bucket.client.pipe_file(f"{out}/shard-000001.tar", (tmp_path / "shard-000001.tar").read_bytes()[:3000])
    write(rows, out)
    assert bucket.contents("shards") == files_of(tmp_path)
    assert not [path for path in (cache_folder() / "uploads").rglob("*") if path.suffix in (".tar", ".mp4")]


def test_prepare_leaves_other_objects_alone(rows, bucket):
    bucket.client.pipe_file(f"{bucket.url}/taken/notes.txt", b"mine")
    write(rows.sample(1), f"{bucket.url}/shards")
    before = bucket.contents("")
    refusals = {"taken": "holds other files", "taken/notes.txt": "is a file", "shards": "holds other shards"}
    for name, message in refusals.items():
        with pytest.raises(DataError, match=f"^{bucket.url}/{name} {message}"):
            write(rows.with_cells({"label": "other"}), f"{bucket.url}/{name}")
    with pytest.raises(DataError, match="its bucket does not exist"):
        write(rows, "s3://no-such-bucket/shards")
    assert bucket.contents("") == before


def test_prepare_from_a_bucket_to_a_bucket(bucket, tmp_path):
    write_demo(tmp_path / "demo", 4)
    sources = tmp_path / "demo/manifest.csv", f"{bucket.upload(tmp_path / 'demo')}/manifest.csv"
    for source, out, workers in zip(sources, (tmp_path / "shards", f"{bucket.url}/shards"), (0, 1), strict=True):
        assert f"{out} holds 4 rows" in cli("prepare", source, "--out", out, "--workers", workers, *TINY).output
    assert bucket.contents("shards") == files_of(tmp_path / "shards")


def test_a_run_that_an_outage_stops_resumes_to_the_local_losses(shards, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE", 0.05)
    url = bucket.upload(shards)
    fields = {"steps": 8, "log_every": 1}
    cli(*train_arguments(shards, tmp_path / "local", **fields))
    command = train_arguments(url, run := tmp_path / "remote", **fields)
    bucket.fail(*[0] * 20, *["failure"] * 1000)
    stopped = cli(*command, status=1).output
    assert "cannot be reached" in stopped
    bucket.fail()
    resumed = cli(*command).output
    assert "Resuming from step" in resumed
    assert losses(run) == losses(tmp_path / "local")
    scores = [cli("eval", run, "--data", source, "--json", "--workers", 0).stdout for source in (url, shards)]
    assert scores[0] == scores[1]
    assert json.loads(cli("check", url, "--json", "--quick", "--workers", 0).stdout)["usable"] == 32
    written = b"".join([*snapshot(run).values(), (stopped + resumed).encode()])
    assert not [secret for secret in bucket.secrets if secret.encode() in written]


def test_two_ranks_give_the_local_losses(shards, bucket, tmp_path):
    url = bucket.upload(shards)
    bucket.fail(0, 0, 0, "cut", 0, 0, "failure", 0.03)
    for name, source in {"local": shards, "remote": url}.items():
        on_two_ranks(train_arguments(source, tmp_path / name, steps=2, log_every=1))
    assert len(losses(tmp_path / "local")) == 2
    assert losses(tmp_path / "remote") == losses(tmp_path / "local")


def test_a_run_is_not_written_to_a_url(shards, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cannot be written to object storage" in cli(*train_arguments(shards, f"{bucket.url}/run"), status=1).output
    assert not list(tmp_path.iterdir())
