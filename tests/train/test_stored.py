"""What any version wrote must open in every later one. tests/stored/ is never regenerated."""

import json
import os
import shutil
import zlib
from pathlib import Path

import PIL.Image
import pyarrow.parquet
import pytest
import torch

from tests.data.support import batches
from tests.media.support import numbers_of, picture, write_video
from tests.tasks.support import as_json
from tests.train.support import cli, losses, metrics, snapshot
from tvlt_fast import Index, Tvlt, WeightsError
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.inference.loading import load
from tvlt_fast.models.weights.storage import checkpoints_of
from tvlt_fast.runs import checkpoints

STORED = Path(__file__).parents[1] / "stored"
RUN = STORED / "run-1"


def test_the_weights_give_the_state_that_they_gave():
    model = Tvlt.from_pretrained(RUN)
    assert (model.load_report.missing, model.load_report.unused) == ([], [])
    video = (torch.arange(3 * 224 * 224) % 251).byte().view(1, 1, 3, 224, 224)
    mel = torch.linspace(-1, 1, 20 * 128).view(1, 20, 128)
    assert model.embed(video, mel, [20])[0].tolist() == pytest.approx(
        [-1.558085, 0.049036, 0.289676, 1.216744], abs=1e-5
    )


def copy_of(stored, folder, data=None, **fields):
    """The arguments that resume a copy of the run, but for --data. `data` is the checksum that it has stored."""
    run = shutil.copytree(stored, folder / "run", symlinks=True)
    record = json.loads((run / "run.json").read_text())
    recipe = record["recipe"] | {"base": "pretrain"}
    (folder / "recipe.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in recipe.items()))
    record |= {"recipe": record["recipe"] | fields, "data": data or record["data"]}
    (run / "run.json").write_text(json.dumps(record))
    return "train", folder / "recipe.toml", "--out", run


def write_videos(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(folder / name, 1)
    return folder


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_the_run_resumes_with_its_optimiser(tmp_path, precision):
    videos = write_videos(tmp_path / "videos", "a.mp4", "b.mp4")
    said = cli(*copy_of(RUN, tmp_path, precision=precision), "--data", videos)
    assert "Resuming from step 1" in said.stderr
    assert [step for step, *_ in losses(tmp_path / "run")] == [1, 2]
    assert checkpoints.read_optimizer(checkpoints_of(tmp_path / "run")[-1])["cls_token/step"] == 2


def test_a_version_1_run_knows_a_folder_that_is_now_read_differently(tmp_path):
    videos = write_videos(tmp_path / "videos", "train/cat/a.mp4", "test/dog/b.mp4", "stray.mp4")
    arguments = *copy_of(RUN, tmp_path, "3 rows, checksum 7e123330"), "--data", videos
    assert "Resuming from step 1" in cli(*arguments).stderr
    assert "Resuming from step 2" in cli(*arguments, "--steps", 3).stderr
    scores = as_json("eval", tmp_path / "run", "--data", videos)
    assert (scores["split"], scores["training_rows"]) == ("train", 3)  # that version took test/ for a class


def test_a_version_1_run_knows_a_table_that_is_now_read_differently_and_no_other(tmp_path):
    table = write_videos(tmp_path, "a.mp4", "b.mp4") / "m.csv"
    text = 'video,start_time,duration,label,answer\n.\\a.mp4,0,1,Dog,"[1, 2]"\nb.mp4,0:00.5,1,dog,x\n'
    arguments = *copy_of(RUN, tmp_path, "2 rows, checksum d8052c9e"), "--data", table
    table.write_text(text.replace("Dog", "cat"))
    assert "no record of each row" in cli(*arguments, status=1).stderr
    table.write_text(text)
    assert "Resuming from step 1" in cli(*arguments).stderr


@pytest.mark.parametrize("column", ["start_time", "start_frame", "boxes_file", "folder_frame_rate"])
def test_a_version_1_run_resumes_on_whole_files_whatever_its_columns_mean_now(tmp_path, column):
    table = write_videos(tmp_path, "a.mp4", "b.mp4") / "m.csv"
    table.write_text(f"video,{column}\na.mp4,0.9\nb.mp4,0.9\n")
    cells = b"0.9\n0.9\n" + b"a.mp4\nb.mp4\n"  # by the names of their columns
    arguments = copy_of(RUN, tmp_path, f"2 rows, checksum {zlib.crc32(cells):08x}")
    plain = write_videos(tmp_path / "plain/videos", "a.mp4", "b.mp4")
    plain_arguments = copy_of(RUN, plain.parent)
    for steps in (2, 3):  # the second time, the run is in today's format
        cli(*arguments, "--data", table, "--steps", steps)
        cli(*plain_arguments, "--data", plain, "--steps", steps)
    assert losses(tmp_path / "run") == losses(plain.parent / "run")


def test_version_1_shards_with_columns_that_have_a_meaning_now_open(tmp_path):
    shards = shutil.copytree(STORED / "shards-1", tmp_path / "shards")
    index = pyarrow.parquet.read_table(shards / "index.parquet")
    for name in ("boxes_file", "folder_frame_rate"):
        index = index.append_column(name, [["mine", "too"]])
    pyarrow.parquet.write_table(index, shards / "index.parquet")
    (batch,) = batches(shards, 2, training=False, settings=ClipSettings(1, 4410))
    assert sorted(numbers_of(frames)[0] for frames in batch.video) == [0, 9]


def test_a_version_2_run_on_a_folder_whose_tables_it_did_not_read_keeps_its_rows(tmp_path):
    videos = write_videos(tmp_path / "videos", "a.mp4", "b.mp4", "c.mp4", "d.mp4")
    (videos / "test.csv").write_text("video,label\na.mp4,cat\n")
    said = cli(*copy_of(STORED / "run-2", tmp_path), "--data", videos, "--steps", 2).stderr
    assert "2 rows to train on and 2 held out" in said
    assert [row["video"] for row in metrics(tmp_path / "run", "held_out.jsonl")] == ["c.mp4", "d.mp4"]
    assert as_json("eval", tmp_path / "run", "--data", videos)["split"] != "test"


def test_a_version_1_run_keeps_its_hold_out(tmp_path):
    table = write_videos(tmp_path, "a.mp4", "b.mp4", "c.mp4", "d.mp4") / "m.csv"
    table.write_text("video\na.mp4\nb.mp4\nc.mp4\nd.mp4\n")
    arguments = copy_of(RUN, tmp_path, "4 rows, checksum a63b83f1", validation_share=0.5)
    scores = as_json("eval", tmp_path / "run", "--data", table)
    assert (scores["split"], scores["scored"], scores["training_rows"]) == ("val", 2, 0)
    cli(*arguments, "--data", table)
    assert [row["video"] for row in metrics(tmp_path / "run", "held_out.jsonl")] == ["c.mp4", "d.mp4"]


def test_a_finished_version_1_run_is_verified_and_extended(tmp_path):
    arguments = copy_of(RUN, tmp_path, steps=1)
    last = checkpoints_of(tmp_path / "run")[-1]
    for name in ("model.safetensors", "config.json"):
        shutil.copy(last / name, tmp_path / "run")
    final = tmp_path / "run/model.safetensors"
    final.write_bytes(final.read_bytes()[:-4] + b"abcd")
    with pytest.raises(WeightsError, match=r"model\.safetensors has changed"):
        Tvlt.from_pretrained(tmp_path / "run")
    shutil.copy(last / "model.safetensors", final)
    cli(*arguments, "--data", write_videos(tmp_path / "videos", "a.mp4", "b.mp4"), "--steps", 3)
    assert final.read_bytes() == (tmp_path / "run/checkpoints/step-0000003/model.safetensors").read_bytes()


def prepare_again(shards, folder):
    """From the table that the stored shards were made of."""
    (folder / "m.csv").write_text("video,label\na.mov,loud\nb.png,still\n")
    return prepare(open_source(folder / "m.csv"), shards, ClipSettings(1, 4410), workers=0)


@pytest.mark.parametrize("name", ["shards-1", "shards-2"])
def test_whole_shards_open_and_are_left_as_they_are(tmp_path, name):
    shards = shutil.copytree(STORED / name, tmp_path / "shards")
    (shards / ".lock").touch()
    before = snapshot(shards)
    assert prepare_again(shards, tmp_path).rows == 2
    assert snapshot(shards) == before
    (batch,) = batches(shards, 2, training=False, settings=ClipSettings(1, 4410))
    assert sorted(numbers_of(frames)[0] for frames in batch.video) == [0, 9]


def test_version_1_shards_are_repaired_and_their_run_resumes(tmp_path):
    shards = shutil.copytree(STORED / "shards-1", tmp_path / "shards")
    os.truncate(shards / "shard-000000.tar", 8000)
    PIL.Image.fromarray(picture(9)).save(tmp_path / "b.png")
    for _ in range(2):
        assert prepare_again(shards, tmp_path).rows == 2
    assert [cell is None for cell in open_source(shards).table["shard_crc32"].to_pylist()] == [True, False]
    said = cli(*copy_of(RUN, tmp_path, "2 rows, checksum ab1884b5"), "--data", shards)
    assert "Resuming from step 1" in said.stderr


def test_a_version_2_run_knows_its_rows_and_is_extended(tmp_path):
    videos = write_videos(tmp_path / "videos", "a.mp4", "b.mp4", "c.mp4", "d.mp4")
    said = cli(*copy_of(STORED / "run-2", tmp_path), "--data", videos, "--steps", 2).stderr
    assert "2 rows to train on and 2 held out" in said
    assert "changed rows" not in said
    assert [step for step, *_ in losses(tmp_path / "run")] == [1, 2]
    assert [row["video"] for row in metrics(tmp_path / "run", "held_out.jsonl")] == ["c.mp4", "d.mp4"]


def test_weights_that_were_trained_in_fp8_open(tmp_path):
    recipe = json.loads((RUN / "run.json").read_text())["recipe"]
    Tvlt.from_pretrained(RUN).save_pretrained(tmp_path, recipe=recipe | {"precision": "fp8"})
    assert load(tmp_path, {}).recipe.training.precision == "auto"


def test_a_version_1_index_gives_the_hits_that_it_gave(tmp_path):
    stored = shutil.copytree(STORED / "index-1", tmp_path / "stored")
    PIL.Image.new("RGB", (16, 16), "red").save(tmp_path / "red.png")
    hits = Index(stored / "weights", stored / "index", device="cpu").search(tmp_path / "red.png").rows
    assert [(hit["file"], hit["start"], hit["end"]) for hit in hits] == [("a.mp4", 0.5, 1), ("a.mp4", 0, 0.5)]
    assert [hit["score"] for hit in hits] == pytest.approx([0.943266, 0.894712], abs=1e-5)


def test_weights_can_be_read_by_whoever_can_read_their_configuration(tmp_path):
    Tvlt.from_pretrained(RUN).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
