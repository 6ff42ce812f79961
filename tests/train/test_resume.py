"""A run that is stopped, killed or damaged resumes as if nothing had happened."""

import functools
import os
import random
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train.support import (
    Forked,
    cli,
    finish,
    fork_ranks,
    losses,
    metrics,
    on_two_ranks,
    snapshot,
    train_arguments,
    wait_until,
)
from tvlt_fast import Tvlt
from tvlt_fast.inference.evaluate import Scores
from tvlt_fast.models.weights.storage import checkpoints_of
from tvlt_fast.runs import checkpoints
from tvlt_fast.training.step import Trainer

# With a smaller epsilon, AdamW blows the rounding of a near-zero gradient up into a whole step.
RUN = {"steps": 14, "save_every": 4, "validation_rows": 4, "adam_epsilon": 1e-5}


@pytest.fixture(scope="module")
def undisturbed(clips, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    cli(*train_arguments(clips, run, **RUN))
    return run


@pytest.fixture
def unfinished(undisturbed, tmp_path):
    """As if killed just before the last checkpoint."""
    run = shutil.copytree(undisturbed, tmp_path / "run", symlinks=True)
    shutil.rmtree(checkpoints_of(run)[-1])
    for name in ("config.json", "model.safetensors", "state.json"):
        (run / name).unlink()
    return run


def assert_as_undisturbed(run, undisturbed):
    assert losses(run) == losses(undisturbed)
    torch.testing.assert_close(
        *(Tvlt.from_pretrained(each).state_dict() for each in (run, undisturbed)), atol=0, rtol=0
    )


def signal_before_step(step, number, delay=0.0, rank="0"):
    """For a forked process, which signals itself and its workers, within four steps if there is a `delay`."""
    train_step = Trainer.train_step

    def signalling(trainer, index, *arguments):
        if index == step and os.environ.get("RANK", "0") == rank:
            timer.start()
            timer.join(None if delay == 0 else 0)
        if index == step + 4 and timer.is_alive():
            timer.join()
        return train_step(trainer, index, *arguments)

    timer = threading.Timer(delay, os.killpg, [0, number])
    Trainer.train_step = signalling


def die_while_saving():
    checkpoints.write_state = lambda *_: os.killpg(0, signal.SIGKILL)


def test_sigkill_at_random_moments_and_mid_save(clips, undisturbed, tmp_path):
    moments = random.Random(0)
    for step in (2, 8):
        die_soon = functools.partial(signal_before_step, step, signal.SIGKILL, moments.uniform(0, 0.05))
        finish(Forked(train_arguments(clips, tmp_path, **RUN, workers=1), die_soon), -signal.SIGKILL)
        finish(Forked(train_arguments(clips, tmp_path, **RUN, workers=1), die_while_saving), -signal.SIGKILL)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')
    assert "Resuming from step" in cli(*train_arguments(clips, tmp_path, **RUN)).stderr
    assert_as_undisturbed(tmp_path, undisturbed)
    assert not any(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_live_run_is_refused(clips, undisturbed, tmp_path, stop):
    pause = functools.partial(signal_before_step, 5, signal.SIGSTOP)
    process = Forked(train_arguments(clips, tmp_path, **RUN, workers=1), pause)
    wait_until(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T", process)
    assert "another process is already training" in cli(*train_arguments(clips, tmp_path, **RUN), status=1).stderr
    os.killpg(process.pid, stop)  # the workers too, as a terminal and Slurm do
    os.killpg(process.pid, signal.SIGCONT)
    _, messages = finish(process, 128 + stop)
    assert "Traceback" not in messages
    assert f"Stopped by {stop.name} at step {len(metrics(tmp_path))}" in messages
    assert checkpoints_of(tmp_path)[-1].name == f"step-{len(metrics(tmp_path)):07}"
    cli(*train_arguments(clips, tmp_path, **RUN))
    assert_as_undisturbed(tmp_path, undisturbed)


@pytest.mark.parametrize("name", ["model.safetensors", "optimiser.safetensors", "config.json", "state.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(clips, undisturbed, unfinished, name):
    path = checkpoints_of(unfinished)[-1] / name
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data if name != "state.json" else data[:20])
    assert "step-0000012 is damaged" in cli(*train_arguments(clips, unfinished, **RUN)).stderr
    assert (unfinished / "checkpoints/step-0000012.damaged").is_dir()
    assert_as_undisturbed(unfinished, undisturbed)


def test_strays_and_what_a_power_cut_leaves_do_not_stop_a_resume(clips, undisturbed, unfinished):
    stray = shutil.copytree(checkpoints_of(unfinished)[-1], unfinished / "checkpoints/step-0000008-v2")
    lines = (unfinished / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (unfinished / "metrics.jsonl").write_bytes(
        b"".join([*lines[:9], bytes(99), *lines[9:12], b'{"st', bytes(99), b"\n"])
    )
    (unfinished / "skipped.jsonl").write_bytes(bytes(4096) + b"\n[]\n{}\n")
    cli(*train_arguments(clips, unfinished, **RUN))
    assert_as_undisturbed(unfinished, undisturbed)
    assert stray.is_dir()


def test_tensorboard_shows_each_step_once_after_a_resume(clips, unfinished):
    cli(*train_arguments(clips, unfinished, **RUN))
    board = EventAccumulator(str(unfinished / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [
        (step, pytest.approx(loss)) for step, loss, _ in losses(unfinished)
    ]


def test_a_finished_run_is_extended_by_raising_its_steps(clips, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "run", symlinks=True)
    said = cli(*train_arguments(clips, run, **RUN | {"steps": 17})).stderr
    assert "Extending the run from 14 to 17 steps" in said
    assert losses(run)[:14] == losses(undisturbed)
    assert [step for step, *_ in losses(run)[14:]] == [15, 16, 17]
    assert (run / "model.safetensors").read_bytes() == (run / "checkpoints/step-0000017/model.safetensors").read_bytes()
    assert "already finished its 17" in cli(*train_arguments(clips, run, **RUN | {"steps": 17})).stderr
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint left" in cli(*train_arguments(clips, run, **RUN | {"steps": 40}), status=1).stderr
    assert (run / "model.safetensors").exists()


def test_an_extension_that_is_stopped_gives_its_latest_weights(clips, undisturbed, tmp_path, monkeypatch):
    run = shutil.copytree(undisturbed, tmp_path / "run", symlinks=True)
    monkeypatch.setattr("tvlt_fast.training.validation.score", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    cli(*train_arguments(clips, run, **RUN | {"steps": 50}), status=143)
    latest = Tvlt.from_pretrained(run / "checkpoints/step-0000016")
    torch.testing.assert_close(Tvlt.from_pretrained(run).state_dict(), latest.state_dict(), atol=0, rtol=0)
    assert "steps was 50" in cli(*train_arguments(clips, run, **RUN), status=1).stderr


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_damaged_weights_are_never_used(clips, undisturbed, unfinished, tmp_path, name, is_finished):
    run = shutil.copytree(undisturbed, tmp_path / "done", symlinks=True) if is_finished else unfinished
    path = (run if is_finished else checkpoints_of(run)[-1]) / name
    data = bytearray(path.read_bytes())
    data[data.index(b'"max_frames": 64') + 15 if name == "config.json" else -10] ^= 1
    path.write_bytes(data)
    for arguments in (
        ("eval", run, "--data", clips),
        ("embed", run, clips.with_name("000.mp4")),
        ("export", run, "--format", "authors", "--out", tmp_path / "a.ckpt"),
        train_arguments(clips, tmp_path / "next", init=run),
    ):
        assert f"is damaged: {name} has changed" in cli(*arguments, status=1).stderr


def test_a_run_whose_checkpoints_are_all_damaged_is_not_restarted(clips, unfinished):
    for folder in checkpoints_of(unfinished):
        (folder / "optimiser.safetensors").unlink()
    assert "every checkpoint" in cli(*train_arguments(clips, unfinished, **RUN), status=1).stderr
    assert len(metrics(unfinished)) == 14


def limit_file_size():
    """Writes then fail as on a full disk; Python ignores the accompanying signal."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))


def test_a_full_disk_gets_a_message_and_costs_no_checkpoint(clips, undisturbed, unfinished):
    before = checkpoints_of(unfinished)
    _, messages = finish(Forked(train_arguments(clips, unfinished, **RUN), limit_file_size), 1)
    assert "Traceback" not in messages
    assert "Earlier checkpoints are intact" in messages
    assert sorted((unfinished / "checkpoints").iterdir()) == before
    cli(*train_arguments(clips, unfinished, **RUN))
    assert_as_undisturbed(unfinished, undisturbed)


def test_the_last_few_and_the_best_are_kept(clips, tmp_path, monkeypatch):
    scores = (Scores({"loss": loss}, 8, [], [], {}) for loss in (float("nan"), 5.0, 2.0, 3.0, 4.0, 3.0))
    monkeypatch.setattr("tvlt_fast.training.validation.score", lambda *_: next(scores))
    cli(*train_arguments(clips, tmp_path, steps=6, save_every=1, keep=2))
    assert [folder.name for folder in checkpoints_of(tmp_path)] == [f"step-{step:07}" for step in (3, 5, 6)]
    assert (tmp_path / "best").resolve() == checkpoints_of(tmp_path)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"steps": 13}, "steps was 14 and is now 13"),
        ({"depth": 2}, "depth was 1"),
    ],
)
def test_a_changed_recipe_is_refused(clips, unfinished, change, message):
    before = snapshot(unfinished)
    assert message in cli(*train_arguments(clips, unfinished, **RUN | change), status=1).stderr
    assert snapshot(unfinished) == before


def test_changed_data_is_refused(clips, unfinished):
    result = cli(*train_arguments(clips.with_name("000.mp4"), unfinished, **RUN), status=1)
    assert "the data had 32 rows" in result.stderr


def test_a_finished_run_and_other_peoples_results_are_never_overwritten(clips, undisturbed, tmp_path):
    before = snapshot(undisturbed)
    assert "already finished" in cli(*train_arguments(clips, undisturbed, **RUN)).stderr
    assert snapshot(undisturbed) == before
    (tmp_path / "model.safetensors").write_text("theirs")
    assert "choose another --out" in cli(*train_arguments(clips, tmp_path), status=1).stderr
    assert (tmp_path / "model.safetensors").read_text() == "theirs"


def test_a_run_that_failed_before_its_first_step_may_be_started_differently(clips, tmp_path):
    cli(*train_arguments(clips, tmp_path, init=tmp_path / "typo.ckpt"), status=1)
    cli(*train_arguments(clips, tmp_path, steps=1))


def assert_close_to_undisturbed(run, undisturbed):
    """Sums are taken in another order, so only to rounding."""
    for got, expected in zip(losses(run), losses(undisturbed), strict=True):
        assert got == pytest.approx(expected, rel=1e-4)
    models = [Tvlt.from_pretrained(each).state_dict() for each in (run, undisturbed)]
    torch.testing.assert_close(*models, atol=1e-4, rtol=0)


def test_two_ranks_give_the_updates_and_scores_of_one(clips, undisturbed, tmp_path):
    on_two_ranks(train_arguments(clips, tmp_path, **RUN, micro_batch=2))
    assert_close_to_undisturbed(tmp_path, undisturbed)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)])
def test_when_one_rank_is_stopped_the_job_ends_and_resumes_on_fewer(clips, undisturbed, tmp_path, stop, status):
    prepare = functools.partial(signal_before_step, 6, stop, rank="1")
    leader, other = fork_ranks(*[train_arguments(clips, tmp_path, **RUN, workers=1)] * 2, prepare=prepare)
    finish(other, status)
    assert "another rank has stopped" in finish(leader, 1)[1]
    assert checkpoints_of(tmp_path)[-1].name == f"step-{len(metrics(tmp_path)):07}"
    cli(*train_arguments(clips, tmp_path, **RUN))
    assert_close_to_undisturbed(tmp_path, undisturbed)
