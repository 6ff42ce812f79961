"""`eval` says which rows it scores, and never passes training rows off as held-out ones."""

import json
import shutil

import pytest
import torch

import tvlt_fast
from tests.tasks.support import as_json, rows_of, train, write_manifest
from tests.train.support import cli, metrics
from tvlt_kernels import log_mel

QUICK = {"steps": 1, "batch": 4}


def labelled(clips, path, rows):
    return write_manifest(path, [{"video": row["video"], "label": row["label"]} for row in rows_of(clips)[rows]])


def summary(*arguments):
    scores = as_json("eval", *arguments)
    return scores["split"], scores["scored"], scores["training_rows"]


@pytest.fixture(scope="module")
def folder(clips, tmp_path_factory):
    """A run on 24 rows without a split column, which holds out two of them."""
    folder = tmp_path_factory.mktemp("unsplit")
    train("classify-tiny", labelled(clips, folder / "m.csv", slice(24)), folder / "run", **QUICK)
    return folder


def test_on_its_own_data_a_run_is_scored_on_the_rows_that_it_lists_as_held_out(folder, clips, tmp_path):
    listed = metrics(folder / "run", "held_out.jsonl")
    assert [rows_of(clips)[row["row"] - 2]["video"] for row in listed] == [row["video"] for row in listed]
    scores = as_json("eval", folder / "run", "--data", folder / "m.csv")
    assert (scores["split"], scores["scored"], scores["training_rows"], len(listed)) == ("val", 4, 0, 4)
    assert scores["loss"] == pytest.approx(metrics(folder / "run")[-1]["validation_loss"], rel=1e-5)
    for weights in ("best", "checkpoints/step-0000001", "model.safetensors"):
        assert summary(folder / "run" / weights, "--data", folder / "m.csv") == ("val", 4, 0)
    assert summary(folder / "run", "--data", labelled(clips, tmp_path / "m.csv", slice(None, None, -1))) == (
        "val",
        4,
        0,
    )


@pytest.mark.parametrize(("split", "expected"), [("train", ("train", 20, 20)), ("all", ("all", 24, 20))])
def test_training_rows_are_scored_on_request_and_named(folder, split, expected):
    arguments = folder / "run", "--data", folder / "m.csv", "--split", split
    assert summary(*arguments) == expected
    assert "These scores are of training rows" in cli("eval", *arguments, "--workers", 0).stderr


def test_other_data_is_scored_whole_and_any_overlap_is_counted(folder, clips, tmp_path):
    assert summary(folder / "run", "--data", labelled(clips, tmp_path / "m.csv", slice(24, 32))) == ("all", 8, 0)
    held_out = {row["video"] for row in metrics(folder / "run", "held_out.jsonl")}
    trained = next(row for row in rows_of(clips) if row["video"] not in held_out)
    (tmp_path / "link.mp4").symlink_to(trained["video"])
    rows = [*rows_of(clips)[24:], trained | {"video": "link.mp4"}]
    data = write_manifest(tmp_path / "m.csv", [row | {"split": "test"} for row in rows])
    assert summary(folder / "run", "--data", data) == ("test", 9, 1)


def test_a_handful_of_clips_has_no_hold_out_and_its_score_says_so(clips, tmp_path):
    run = train("classify-tiny", labelled(clips, tmp_path / "m.csv", slice(6)), tmp_path / "run", **QUICK)
    said = cli("eval", run, "--data", tmp_path / "m.csv", "--workers", 0)
    assert "the run trained on the videos of all 6 rows" in said.stderr
    assert ["split", "train"] in [line.split() for line in said.stdout.splitlines()]
    assert "no val rows" in cli("eval", run, "--data", tmp_path / "m.csv", "--split", "val", status=1).stderr


def test_weights_without_their_run_say_that_they_cannot_tell(folder, tmp_path):
    copy = shutil.copytree(folder / "run/best", tmp_path / "copy")
    said = cli("eval", copy, "--data", folder / "m.csv", "--json", "--workers", 0)
    assert "no record of their training rows" in said.stderr
    assert (json.loads(said.stdout)["split"], json.loads(said.stdout)["training_rows"]) == ("all", None)


def test_videos_are_known_again_when_moved_or_prepared_but_not_by_name_alone(clips, tmp_path):
    for name, first in ("own", 0), ("namesakes", 8):
        for at, row in enumerate(rows_of(clips)[first : first + 8]):
            (tmp_path / name / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(row["video"], tmp_path / name / row["label"] / f"{at}.mp4")
    run = train("classify-tiny", tmp_path / "own", tmp_path / "run", validation_share=0.25, **QUICK)
    moved = (tmp_path / "own").rename(tmp_path / "moved")
    cli("prepare", moved, "--out", tmp_path / "shards", "--recipe", "classify-tiny", "--workers", 0)
    assert summary(run, "--data", moved) == summary(run, "--data", tmp_path / "shards") == ("val", 4, 0)
    assert summary(run, "--data", tmp_path / "namesakes") == ("all", 8, 0)


def test_every_score_of_a_pair_comes_from_the_head_that_retrieval_trains(clips, tmp_path):
    start = train("retrieval-tiny", clips, tmp_path / "start", **QUICK)
    cli("train", "retrieval-tiny", "--data", clips, "--out", tmp_path / "run", "--init", start, "--ranking-head",
        "--steps", 3, "--batch", 4, "--workers", 0)  # fmt: skip
    model = tvlt_fast.Tvlt.from_pretrained(tmp_path / "run")
    assert 0 < (model.ranking_head.out.weight - model.matching_head.out.weight).abs().max() < 0.01
    data = write_manifest(tmp_path / "m.csv", [{"video": clips.with_name("000.mp4"), "end": 1}])
    (answer,) = as_json("predict", tmp_path / "run", data)
    expected = torch.tensor([answer["match_probability"]]).logit()
    clip = tvlt_fast.load_clip(clips.with_name("000.mp4"), 0, 1, 1)
    torch.testing.assert_close(model.match(clip.frames[None], *log_mel(clip.waveform[None])), expected)
    torch.testing.assert_close(tvlt_fast.Predictor(model)(clip.frames, clip.waveform), expected)
