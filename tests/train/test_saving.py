"""However a run ends, its finished steps are saved, and resuming gives the run that it would have been."""

import os
import shutil
import signal
import time

import pytest
import torch

from tests.tasks.support import rows_of, write_manifest
from tests.train.support import cli, finish, losses, metrics, start, train_arguments, wait_until
from tvlt_fast.data.loading import loader
from tvlt_fast.models.catalogue import MODELS
from tvlt_fast.models.weights.storage import checkpoints_of
from tvlt_fast.runs import checkpoints, logs
from tvlt_fast.training import validation
from tvlt_fast.training.step import Trainer

RUN = {"steps": 6, "save_every": 4, "validation_rows": 2, "batch": 2}


@pytest.fixture(scope="module")
def undisturbed(clips, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    cli(*train_arguments(clips, run, **RUN))
    return run


def saved_steps(run):
    return [checkpoints.read_state(folder)["step"] for folder in checkpoints_of(run)]


def on_call(monkeypatch, owner, name, number, action):
    """`action` runs just before that call of the function, counted from 1."""
    function = getattr(owner, name)
    calls = []

    def patched(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            action()
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, patched)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_and_hang():
    terminate()
    time.sleep(600)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "name", "number", "action", "step"),
    [
        (loader, "run_job", 4, terminate_and_hang, 2),  # the first call checks the validation rows
        (Trainer, "_run_passes", 3, terminate_and_hang, 2),
        (validation, "score", 1, terminate_and_hang, 4),
        (validation, "score", 2, terminate_and_hang, 6),
        (Trainer, "update_weights", 3, terminate, 3),
        (logs.Logs, "metrics", 3, terminate, 3),
        (checkpoints, "write_state", 1, terminate, 4),
    ],
    ids=["loading", "a pass", "validation", "the last validation", "the update", "logging", "saving"],
)
def test_a_signal_anywhere_saves_the_last_whole_step(
    clips, undisturbed, tmp_path, monkeypatch, owner, name, number, action, step
):
    on_call(monkeypatch, owner, name, number, action)
    assert f"Stopped by SIGTERM at step {step}" in cli(*train_arguments(clips, tmp_path, **RUN), status=143).stderr
    assert saved_steps(tmp_path)[-1] == step
    cli(*train_arguments(clips, tmp_path, **RUN))
    assert losses(tmp_path) == losses(undisturbed)
    assert (tmp_path / "best").readlink() == (undisturbed / "best").readlink()


@pytest.mark.parametrize(("handler", "status", "step"), [(signal.SIG_DFL, 129, 2), (signal.SIG_IGN, 0, 3)])
def test_a_terminal_that_closes_saves_the_run_unless_under_nohup(clips, tmp_path, monkeypatch, handler, status, step):
    on_call(monkeypatch, Trainer, "_run_passes", 3, lambda: os.kill(os.getpid(), signal.SIGHUP))
    inherited = signal.signal(signal.SIGHUP, handler)
    try:
        cli(*train_arguments(clips, tmp_path, steps=3), status=status)
    finally:
        signal.signal(signal.SIGHUP, inherited)
    assert saved_steps(tmp_path) == [step]


@pytest.mark.parametrize(
    ("owner", "name", "number", "step"), [(Trainer, "_run_passes", 3, 2), (validation, "score", 1, 4)]
)
def test_even_an_unforeseen_error_saves(clips, undisturbed, tmp_path, monkeypatch, owner, name, number, step):
    on_call(monkeypatch, owner, name, number, fail)
    with pytest.raises(ZeroDivisionError):
        cli(*train_arguments(clips, tmp_path, **RUN))
    assert saved_steps(tmp_path) == [step]
    cli(*train_arguments(clips, tmp_path, **RUN))
    assert losses(tmp_path) == losses(undisturbed)


def test_half_updated_weights_are_not_saved(clips, tmp_path, monkeypatch):
    on_call(monkeypatch, torch.optim.AdamW, "step", 3, fail)
    with pytest.raises(ZeroDivisionError):
        cli(*train_arguments(clips, tmp_path, **RUN))
    assert (len(metrics(tmp_path)), saved_steps(tmp_path)) == (2, [])


@pytest.mark.parametrize(
    ("options", "backward"), [([], 3), (["--micro-batch", 8, "--dropout", 0.1], 6)], ids=["whole", "cached"]
)
def test_a_dropped_step_leaves_no_trace_in_the_batch_norms(clips, tmp_path, monkeypatch, options, backward):
    def arguments(run):
        return "train", "vatt-tiny", "--data", clips, "--out", tmp_path / run, "--steps", 3, "--workers", 0, *options

    cli(*arguments("whole"))
    on_call(monkeypatch, torch.autograd, "backward", backward, terminate_and_hang)
    cli(*arguments("stopped"), status=143)
    cli(*arguments("stopped"))
    models = [MODELS["vatt"].from_pretrained(tmp_path / run).state_dict() for run in ("whole", "stopped")]
    torch.testing.assert_close(*models, atol=0, rtol=0)


def test_data_that_vanishes_costs_no_step(clips, undisturbed, tmp_path, monkeypatch):
    folder = shutil.copytree(clips.parent, tmp_path / "data")
    arguments = train_arguments(folder / clips.name, tmp_path / "run", **RUN)
    on_call(monkeypatch, Trainer, "update_weights", 3, lambda: folder.rename(tmp_path / "away"))
    said = cli(*arguments, status=1).stderr
    assert "rows tried are unreadable" in said
    assert "The run is saved up to step 3" in said
    (tmp_path / "away").rename(folder)
    cli(*arguments)
    assert losses(tmp_path / "run") == losses(undisturbed)


def test_wrong_validation_paths_stop_the_run_before_its_first_step(clips, tmp_path):
    rows = [
        row | {"video": f"absent/{at}.mp4"} if row["split"] == "val" else row for at, row in enumerate(rows_of(clips))
    ]
    arguments = train_arguments(write_manifest(tmp_path / "m.csv", rows), tmp_path / "run", steps=1)
    assert "8 of the 8 validation rows cannot be read" in cli(*arguments, status=1).stderr
    assert metrics(tmp_path / "run") == []
    write_manifest(tmp_path / "m.csv", rows_of(clips)[:-1] + rows[-1:])
    assert "1 of the 8 validation rows cannot be read" in cli(*arguments).stderr
    assert metrics(tmp_path / "run")[-1]["validation_skipped"] == 1


def test_a_full_disk_under_tensorboard_gets_a_message(clips, tmp_path, monkeypatch):
    def fill_up():
        (events,) = (tmp_path / "tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    on_call(monkeypatch, Trainer, "update_weights", 3, fill_up)
    assert "No space left on device" in cli(*train_arguments(clips, tmp_path, **RUN), status=1).stderr
    assert saved_steps(tmp_path) == [3]


HANGING = """
import os, sys, time
from tvlt_fast.cli import main
from tvlt_fast.data.loading import loader

out, read = sys.argv[sys.argv.index("--out") + 1], loader.run_job

def hang_at_step_3(decoder, seed, job, *rest):
    if decoder.training and job.positions.start >= 4 and os.environ["RANK"] == "1":
        time.sleep(600)
    return read(decoder, seed, job, *rest)

loader.run_job = hang_at_step_3
main()
"""


def test_torchrun_stops_in_time_while_one_ranks_workers_hang(clips, tmp_path):
    """The leader is waiting for that rank, and torchrun kills whatever has not ended by its deadline."""
    (script := tmp_path / "hanging.py").write_text(HANGING)
    launcher = start(train_arguments(clips, tmp_path / "run", **RUN, workers=7), ranks=2, program=[script])
    wait_until(lambda: len(metrics(tmp_path / "run")) == 2, launcher)
    launcher.send_signal(signal.SIGTERM)
    _, messages = finish(launcher, 1)
    assert messages.count("Stopped by SIGTERM at step 2") == 2
    assert "SIGKILL" not in messages
    assert saved_steps(tmp_path / "run") == [2]
