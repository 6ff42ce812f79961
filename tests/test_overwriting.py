"""No command replaces an input, nor any other file unless it is given --overwrite."""

import json
import shutil
import tarfile

import numpy as np
import PIL.Image
import pytest

from tests.media.support import picture
from tests.tasks.support import rows_of, train, write_manifest
from tests.train.support import cli, flags, snapshot, train_arguments
from tvlt_fast.runs.run_folder import OWN_NAMES

HERE = flags(workers=0, device="cpu")


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {name: train(f"{name}-tiny", clips, folder / name, steps=1, batch=4) for name in ("pretrain", "vqa")}


def assert_refused(folder, message, *arguments):
    before = snapshot(folder)
    assert message in cli(*arguments, status=1).stderr
    assert snapshot(folder) == before


@pytest.mark.parametrize("name", [*OWN_NAMES, "checkpoints/step-0000001/notes.txt", "best/notes.txt"])
def test_train_takes_no_name_that_a_folder_has_already(clips, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"step": 5, "recipe": "mine", "data": "mine"}\n')
    assert_refused(tmp_path, f"holds {name.split('/')[0]}, and no run.json", *train_arguments(clips, tmp_path))


def test_a_run_is_not_a_file(clips, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_refused(tmp_path, "is a file", *train_arguments(clips, tmp_path / "notes"))


def test_train_shares_a_folder_and_spares_what_is_put_there_later(clips, tmp_path):
    (tmp_path / "slurm.out").write_text("mine")
    (tmp_path / "checkpoints").mkdir()
    cli(*train_arguments(clips, tmp_path, steps=1))
    (tmp_path / "best").unlink()
    theirs = [tmp_path / name for name in ("slurm.out", "best", "checkpoints/step-0000001/notes.txt")]
    for path in theirs:
        path.write_text("mine")
    cli(*train_arguments(clips, tmp_path, steps=5, save_every=1, keep=2))
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    (tmp_path / "model.safetensors").write_text("mine")
    assert_refused(tmp_path, "is not as this run wrote it", *train_arguments(clips, tmp_path, steps=6))


def test_an_out_that_is_the_data_is_refused(clips, runs, tmp_path):
    videos = tmp_path / "videos"
    videos.mkdir()
    shutil.copy(clips.with_name("000.mp4"), videos)
    manifest = write_manifest(tmp_path / "m.csv", rows_of(clips)[:1])
    cli("prepare", videos, "--out", tmp_path / "shards", "--workers", 0)
    for data in (videos, manifest, tmp_path / "shards"):
        assert_refused(tmp_path, "would write over or among the data", *train_arguments(data, data))
        assert_refused(tmp_path, str(data), "prepare", data, "--out", data)
    run = shutil.copytree(runs["pretrain"], tmp_path / "run")
    assert_refused(tmp_path, "would write over", *train_arguments(run / "held_out.jsonl", run))


@pytest.mark.parametrize("name", ["shards.json", ".work/notes.txt", "skipped.jsonl", "shard-000000.tar"])
def test_prepare_takes_no_name_that_a_folder_has_already(clips, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"format_version": 1}')
    message = "was not written by" if name == "shards.json" else "holds other files"
    assert_refused(tmp_path, message, "prepare", clips.with_name("000.mp4"), "--out", tmp_path)


def test_prepare_spares_what_is_put_beside_its_shards(clips, tmp_path):
    arguments = "prepare", clips.with_name("000.mp4"), "--out", tmp_path, "--workers", 0
    cli(*arguments)
    (tmp_path / ".work").mkdir()
    for name in (".work/notes.json", "shard-old.tar"):
        (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    cli(*arguments)
    assert snapshot(tmp_path) == before


def test_prepare_does_not_take_someone_elses_shard_for_a_damaged_one(clips, tmp_path):
    arguments = "prepare", clips.with_name("000.mp4"), "--out", tmp_path, "--workers", 0
    cli(*arguments)
    with tarfile.open(tmp_path / "shard-000007.tar", "w") as tar:
        tar.add(clips.with_name("001.mp4"), "001.mp4")
    assert_refused(tmp_path, "has none of these rows", *arguments)


def test_a_tilde_in_out_is_the_home_folder(clips, tmp_path, monkeypatch):
    """A shell leaves it as it is in --out=~/run."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    cli("prepare", clips.with_name("000.mp4"), "--out=~/shards", "--workers", 0)
    cli(*train_arguments("~/shards", "~/run", steps=1, window_samples=524_287))
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert (tmp_path / "home/run/config.json").exists()


@pytest.mark.parametrize(
    ("command", "run", "flag", "name"),
    [
        ("eval", "vqa", "--submission", "out.json"),
        ("predict", "vqa", "--timeline", "out.png"),
        ("predict", "vqa", "--out", "out.jsonl"),
        ("embed", "pretrain", "--out", "out.npz"),
        ("embed", "pretrain", "--out", "out.npy"),
        ("reconstruct", "pretrain", "--out", "out.png"),
    ],
)
def test_a_file_is_replaced_only_with_overwrite(command, run, flag, name, runs, clips, tmp_path):
    data = write_manifest(tmp_path / "in.csv", rows_of(clips)[-1:])
    arguments = command, runs[run], *["--data"] * (command == "eval"), data, *HERE, flag, tmp_path / name
    cli(*arguments)
    written = (tmp_path / name).read_bytes()
    assert_refused(tmp_path, "pass --overwrite", *arguments)
    (tmp_path / name).write_text("mine")
    cli(*arguments, "--overwrite")
    assert (tmp_path / name).read_bytes() == written
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", name}


def test_an_input_is_never_replaced(runs, clips, tmp_path):
    data = tmp_path / "in.jsonl"
    data.write_text(json.dumps(rows_of(clips)[-1]))
    (tmp_path / "link.json").symlink_to(data)
    (tmp_path / "pictures").mkdir()
    still = tmp_path / "pictures/a.png"
    PIL.Image.fromarray(picture(3)).save(still)
    vqa = runs["vqa"]
    for folder, *arguments in [
        (tmp_path, "eval", vqa, "--data", data, "--submission", data),
        (tmp_path, "eval", vqa, "--data", data, "--submission", tmp_path / "link.json"),
        (vqa, "eval", vqa, "--data", data, "--submission", vqa / "config.json"),
        (tmp_path, "eval", vqa, "--data", still.parent, "--confusion", still),
        (tmp_path, "predict", vqa, data, "--out", data),
        (vqa, "predict", vqa, data, "--out", vqa / "metrics.jsonl"),
        (tmp_path, "predict", vqa, still.parent, "--timeline", still),
        (tmp_path, "reconstruct", runs["pretrain"], still.parent, "--out", still),
    ]:
        assert_refused(folder, "is one of the inputs", *arguments, "--overwrite")


def test_the_embeddings_of_the_readable_files_replace_nothing_unasked(runs, clips, tmp_path):
    (tmp_path / "e.readable.npz").write_text("mine")
    arguments = "embed", runs["pretrain"], clips.with_name("000.mp4"), "absent.mp4", *HERE, "--out", tmp_path / "e.npy"
    assert "pass --overwrite" in cli(*arguments, status=1).stderr
    assert (tmp_path / "e.readable.npz").read_text() == "mine"
    assert "1 of 2 inputs are done" in cli(*arguments, "--overwrite", status=1).stderr
    assert len(np.load(tmp_path / "e.readable.npz")["embeddings"]) == 1
