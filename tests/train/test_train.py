"""The main job, through the command line."""

import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.kernels.support import needs_gpu
from tests.media.support import cut_short, write_video
from tests.models.support import random_clips
from tests.train.support import Forked, cli, finish, flags, losses, metrics, train_arguments
from tvlt_fast import Tvlt, runs


def assert_loss_falls(run):
    values = [row["loss"] for row in metrics(run)]
    assert statistics.mean(values[-5:]) < 0.9 * statistics.mean(values[:5])


def test_pretraining_on_a_folder_of_awkward_files_lowers_the_loss(tmp_path):
    folder, run = tmp_path / "videos", tmp_path / "run"
    folder.mkdir()
    cut_short(write_video(folder / "truncated.mp4", seconds=20, muxer={"movflags": "faststart"}), 0.3)
    write_video(folder / "short.mp4", seconds=0.2)
    write_video(folder / "mute.webm", codec="libvpx", audio=None)
    write_video(folder / "blank.mkv", draw=lambda _: torch.zeros(96, 128, 3).byte().numpy(), sound=lambda t: 0 * t)
    (folder / "[red]text.mp4").write_text("not a video")
    _, messages = finish(
        Forked(["train", "pretrain-tiny", "--data", folder, "--out", run, "--steps", 40, "--batch", 8])
    )

    assert [row["step"] for row in metrics(run)] == list(range(1, 41))
    assert_loss_falls(run)
    assert (metrics(run)[-1]["skipped_files"], metrics(run)[-1]["skipped_steps"]) == (1, 0)
    assert [row["file"] for row in metrics(run, "skipped.jsonl")] == [str(folder / "[red]text.mp4")]
    assert "[red]text.mp4: it is not a media file" in messages
    assert "clips/s" in messages
    assert json.loads((run / "config.json").read_text())["format_version"] == 1
    assert Tvlt.from_pretrained(run).match(*random_clips([20])).isfinite().all()


@needs_gpu
def test_pretraining_at_full_size_lowers_the_loss(clips, tmp_path):
    options = flags(init="none", steps=40, batch=16, learning_rate=1e-4, warmup_share=0.2, log_every=1)
    cli("train", "pretrain", "--data", clips, "--out", tmp_path, *options)
    assert_loss_falls(tmp_path)


def test_everything_is_logged(clips, tmp_path):
    cli(*train_arguments(clips, tmp_path, steps=5, log_every=2, save_every=100))
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 4, 5]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = {"loss", "matching_loss", "matching_accuracy", "audio_loss", "video_loss", "validation_loss"}
    expected |= {"clips_per_s", "flop_utilisation", "data_wait_share", "peak_gib", "skipped_files", "learning_rate"}
    assert expected <= set(board.Tags()["scalars"]) <= set(metrics(tmp_path)[-1])
    assert board.Tags()["images"] == ["reconstruction"]
    scores = json.loads(cli("eval", tmp_path, "--data", clips, "--json", "--micro-batch", 5, "--device", "cpu").stdout)
    assert (scores["scored"], scores["skipped"]) == (8, 0)
    assert scores["loss"] == pytest.approx(metrics(tmp_path)[-1]["validation_loss"], rel=1e-5)


def test_accumulation_and_workers_leave_the_losses_as_they_are(clips, tmp_path):
    cli(*train_arguments(clips, tmp_path / "whole", steps=4, window_samples=100_000))
    cli(*train_arguments(clips, tmp_path / "split", steps=4, window_samples=100_000, micro_batch=1, workers=2))
    assert [each[1] for each in losses(tmp_path / "split")] == pytest.approx(
        [each[1] for each in losses(tmp_path / "whole")], rel=1e-5
    )


def test_a_run_can_start_from_another(clips, tmp_path):
    cli(*train_arguments(clips, tmp_path / "first", steps=1, seed=5, max_frames=9))
    cli(*train_arguments(clips, tmp_path / "second", steps=1, init=tmp_path / "first", learning_rate=0))
    torch.testing.assert_close(*(Tvlt.from_pretrained(tmp_path / run).state_dict() for run in ("first", "second")))
    assert (
        "does not fit"
        in cli(*train_arguments(clips, tmp_path / "third", init=tmp_path / "first", width=64), status=1).stderr
    )


def test_one_video_alone_trains_without_matching_and_says_so(clips, tmp_path):
    result = cli(*train_arguments(clips.with_name("000.mp4"), tmp_path, steps=1))
    assert "No clip of the first step counts towards matching_loss" in result.stderr
    assert "matching_loss" not in metrics(tmp_path)[0]


def test_a_run_stops_when_many_files_are_unreadable_and_can_then_go_on(clips, tmp_path):
    folder = shutil.copytree(clips.parent, tmp_path / "videos")
    for number in range(30):
        (folder / f"empty{number}.mp4").touch()
    assert "files are unreadable" in cli(*train_arguments(folder, tmp_path / "run", steps=12), status=1).stderr
    cli(*train_arguments(folder, tmp_path / "run", steps=12, max_unreadable=0.6))
    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, 13))
    assert len(metrics(tmp_path / "run", "skipped.jsonl")) == metrics(tmp_path / "run")[-1]["skipped_files"] == 30


def test_a_streak_of_non_finite_steps_stops_the_run(clips, tmp_path):
    result = cli(
        *train_arguments(clips, tmp_path, steps=50, learning_rate=1e30, max_bad_steps=3, save_every=1), status=1
    )
    assert "not finite in 3 steps in a row" in result.stderr
    assert (metrics(tmp_path)[-1]["loss"], metrics(tmp_path)[-1]["skipped_steps"]) == (None, 3)
    assert all(each.isfinite().all() for each in Tvlt.from_pretrained(tmp_path).parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nonesuch --data demo --out run", "neither a recipe"),
        ("train pretrain-tiny --data absent --out run", "absent does not exist"),
        ("train pretrain-tiny --data demo --out run --steps 0", "steps must be at least 1"),
        ("train pretrain-tiny --data file.mp4 --out file.mp4/run", "cannot write to file.mp4/run"),
        ("eval absent --data demo", "absent does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.mp4").touch()
    assert message in cli(*arguments.split(), status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file.mp4"]


def test_the_model_and_the_step_import_without_the_media_libraries():
    program = "import sys; sys.modules.update(av=None, auditok=None); import bench.step, tvlt_fast.cli.doctor"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {program}"], check=True)


def test_the_run_folder_knows_neither_training_nor_inference():
    sources = [path.read_text() for path in Path(runs.__file__).parent.glob("*.py")]
    imported = {name for source in sources for name in re.findall(r"from \.\.(\w+)", source)}
    assert "recipes" in imported
    assert imported.isdisjoint({"training", "inference", "cli"})
