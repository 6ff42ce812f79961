"""The length, the batch and the hold-out follow the data, and a run keeps what it began with."""

import contextlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvlt_fast
from tests.tasks.support import rows_of, write_manifest
from tests.train.support import QUICK, cli, flags, metrics, train_arguments
from tvlt_fast.data.sources.manifest import Manifest
from tvlt_fast.data.sources.splits import assign_splits, real_names
from tvlt_fast.errors import RunError, SettingError
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.defaults import for_new_run
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.runs import checkpoints
from tvlt_fast.runs.best import prune
from tvlt_fast.training import launch

STORED = Path(__file__).parents[1] / "stored"
SMALL = {name: value for name, value in QUICK.items() if name != "batch"} | {"init": "none", "workers": 0}


class Enough(Exception):
    pass


def one_more_step(*arguments, **fields):
    def stop(_row):
        raise Enough

    with pytest.raises(Enough):
        tvlt_fast.train(*arguments, report=stop, **fields)
    return json.loads((arguments[2] / "run.json").read_text())["recipe"]


@pytest.mark.parametrize(
    ("name", "rows", "fields", "batch", "steps"),
    [
        ("classify", 5, {}, 8, 300),
        ("classify", 90, {}, 8, 338),
        ("classify", 900, {}, 8, 3375),
        ("classify", 9000, {}, 128, 2110),
        ("sentiment", 900, {}, 64, 422),
        ("pretrain-fast", 700, {}, 8, 8750),
        ("classify", 240_000, {}, 256, 5000),
        ("classify", 90, {"batch": 2}, 2, 1350),
        ("classify", 90, {"steps": 7}, 8, 7),
        ("classify", 90, {"epochs": 2}, 8, 23),
        ("classify", 90, {"max_epochs": 0}, 256, 5000),
        ("classify-tiny", 90, {}, 16, 100),
        ("pretrain", 900_000, {}, 4096, 200_000),
        ("pretrain", 90, {"steps": 200_000}, 4096, 200_000),
        ("pretrain", 8192, {"epochs": 1.5}, 4096, 3),
        # The paper's settings, at sizes just below those of its datasets.
        ("retrieval", 4500, {}, 256, 2000),
        ("sentiment", 15_000, {}, 256, 1000),
        ("emotion", 15_000, {}, 256, 1000),
        ("vqa", 400_000, {}, 256, 25_000),
    ],
)
def test_batch_and_steps(name, rows, fields, batch, steps):
    settings = for_new_run(Recipe.load(name, **fields), rows, [], world_size=1).training
    assert (settings.batch, settings.steps) == (batch, steps)


@pytest.mark.parametrize("name", ["pretrain", "vatt"])
def test_a_papers_length_is_refused_on_little_data(name):
    with pytest.raises(
        SettingError, match=r"would be 1,\d\d\d,\d\d\d epochs of your 700 rows. Give --steps or --epochs"
    ):
        for_new_run(Recipe.load(name), 700, [], world_size=1)


def test_steps_and_epochs_exclude_each_other_but_a_flag_overrides_a_file(tmp_path):
    with pytest.raises(SettingError, match="not both"):
        Recipe.load("classify", steps=3, epochs=2)
    (tmp_path / "mine.toml").write_text('base = "classify"\nepochs = 5\n')
    assert for_new_run(Recipe.load(str(tmp_path / "mine.toml"), steps=3), 90, [], 1).training.steps == 3


def test_more_epochs_extend_a_run_and_fewer_are_refused(clips, tmp_path):
    cli(*train_arguments(clips, tmp_path, epochs=0.5))
    assert "already finished its 2 steps" in cli(*train_arguments(clips, tmp_path, epochs=0.5)).stderr
    cli(*train_arguments(clips, tmp_path, epochs=1))
    assert [(row["step"], row["epoch"]) for row in metrics(tmp_path)] == [(1, 0.25), (2, 0.5), (3, 0.75), (4, 1.0)]
    assert "steps was 4 and is now 3" in cli(*train_arguments(clips, tmp_path, epochs=0.75), status=1).stderr


def test_a_run_keeps_its_length_when_its_rows_change(clips, tmp_path):
    rows = [{"video": row["video"], "label": row["label"]} for row in rows_of(clips)]
    data = write_manifest(tmp_path / "m.csv", rows * 4)
    begun = one_more_step("classify", data, tmp_path / "run", **SMALL)
    assert (begun["batch"], begun["steps"], begun["save_every"]) == (8, 420, 42)
    held_out = {row["video"] for row in metrics(tmp_path / "run", "held_out.jsonl")}
    assert sorted(row["label"] for row in rows if row["video"] in held_out) == ["blue", "green", "red", "yellow"]
    write_manifest(data, rows * 8)
    assert one_more_step("classify", data, tmp_path / "run", accept_changed_data=True, **SMALL) == begun


def test_a_run_that_began_under_the_former_defaults_resumes_with_the_same_command(tmp_path):
    run = shutil.copytree(STORED / "run-2-classify", tmp_path / "run")
    begun = json.loads((run / "run.json").read_text())["recipe"]
    command = {"init": "none", "width": 4, "depth": 1, "heads": 1, "num_frames": 1, "window_samples": 4410}
    command |= {"max_frames": 1, "max_audio_steps": 2, "workers": 0, "device": "cpu"}
    for step in (2, 3):  # the second time, run.json has today's fields
        fields = one_more_step("classify", STORED / "shards-2", run, **command)
        assert (run / "checkpoints" / f"step-{step:07}").is_dir()
        assert begun.items() <= fields.items()
        assert (fields["steps"], fields["batch"], fields["min_crop_area"], fields["label_smoothing"]) == (
            5000,
            256,
            1,
            0,
        )
    with pytest.raises(RunError, match=r"label_smoothing was 0\.0 and is now 0\.1"):
        tvlt_fast.train("classify", STORED / "shards-2", run, label_smoothing=0.1, **command)


@given(st.lists(st.sets(st.sampled_from("abcdefgh"), min_size=1, max_size=3), min_size=20, max_size=90), st.booleans())
def test_a_hold_out_has_every_class_that_can_spare_a_video(classes, is_single):
    classes = [sorted(names)[: 1 if is_single else 3] for names in classes] + [["rare"], ["rare"], ["alone"]]
    manifest = Manifest.of("m", Path(), pa.table({"video": [f"{row}.mp4" for row in range(len(classes))]}))
    splits = assign_splits(manifest, real_names(manifest), 0.1, 0, classes).to_pylist()
    for name in {name for names in classes for name in names}:
        own = [split for split, names in zip(splits, classes, strict=True) if name in names]
        assert "train" in own
        if is_single or name == "rare":
            assert own.count("val") == (len(own) > 1) * max(round(0.1 * len(own)), 1)


@pytest.mark.parametrize(
    ("scores", "best"), [([(0.2, 0.5), (0.9, 0.8), (0.7, 0.8)], 3), ([(0.2, None), (0.9, 0.8), (0.7, 0.8)], 1)]
)
def test_best_follows_the_metric_and_then_the_loss(tmp_path, scores, best):
    for step, (loss, metric) in enumerate(scores, 1):
        folder = tmp_path / "checkpoints" / f"step-{step:07}"
        folder.mkdir(parents=True)
        checkpoints.write_state(folder, {"step": step, "validation_loss": loss, "validation_metric": metric})
    prune(tmp_path, keep=2)
    assert checkpoints.read_state(tmp_path / "best")["step"] == best


def test_the_metric_and_the_gradient_norm_are_shown_and_stored(clips, tmp_path):
    said = cli("train", "classify-tiny", *flags(data=clips, out=tmp_path, steps=2, **SMALL)).stderr
    row = metrics(tmp_path)[-1]
    assert f"top1 {row['top1']:.4f} (chance 0.250)  grad norm {row['grad_norm']:.2f}" in said
    assert f"validation loss {row['validation_loss']:.4f}  top1 {row['validation_top1']:.4f}" in said
    assert checkpoints.read_state(tmp_path / "best")["validation_metric"] == row["validation_top1"]


def test_a_run_cannot_resume_on_more_ranks_than_the_batch_that_it_keeps(clips, tmp_path, monkeypatch):
    fields = {name: value for name, value in QUICK.items() if name != "batch"} | {"max_epochs": 1, "workers": 0}
    tvlt_fast.train("classify-tiny", clips, tmp_path, steps=1, **fields)
    ranks = Ranks(torch.device("cpu"), world_size=12)
    monkeypatch.setattr(launch, "init_distributed", lambda _device: contextlib.nullcontext(ranks))
    monkeypatch.setattr(Ranks, "gather", lambda _self, value: [value])
    with pytest.raises(RunError, match="batch is 8, which leaves some of the 12 ranks without a clip"):
        tvlt_fast.train("classify-tiny", clips, tmp_path, steps=2, **fields)


def test_a_run_resumes_without_its_labels_file(clips, tmp_path):
    labels = tmp_path / "labels.json"
    labels.write_text('["red", "green", "blue", "yellow"]')
    fields = QUICK | {"labels_file": labels, "workers": 0}
    tvlt_fast.train("classify-tiny", clips, tmp_path / "run", steps=1, **fields)
    labels.unlink()
    assert tvlt_fast.train("classify-tiny", clips, tmp_path / "run", steps=2, **fields).step == 2
