import json
import os
import socket
import sys

import pytest

from tests.train.support import QUICK, cli, flags, metrics, snapshot, train_arguments
from tvlt_fast import files
from tvlt_fast.runs.tracking import sender, services, tracker

SECRET = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """No client looks beyond loopback, or reads the user's own settings."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "DATABRICKS_", "OTEL_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:1"}
    variables |= dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path / "home"))
    variables |= {"WANDB_API_KEY": SECRET, "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    variables |= dict.fromkeys(("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OTEL_SDK_DISABLED"), "true")
    variables |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def values(run, name):
    return [(row["step"], row[name]) for row in metrics(run) if name in row]


def test_mlflow_gets_one_run_with_all_that_an_outage_held_back(clips, tmp_path, monkeypatch, capfd):
    run = tmp_path / "run"

    def train(steps):
        return cli(*train_arguments(clips, run, steps=steps, log_every=1, save_every=2, tracker="mlflow")).output

    train(2)
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as silent:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr(tracker, "FINISH_SECONDS", 0.5)
        assert "mlflow may lack part of this run" in train(4)
    assert (run / "model.safetensors").exists()
    assert "may lack" not in train(4), capfd.readouterr().err

    import mlflow

    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("tvlt-fast").experiment_id])
    assert (found.info.run_name, found.info.status) == ("run", "FINISHED")
    assert (found.data.params["width"], found.data.params["steps"], found.data.tags["steps"]) == ("32", "2", "4")
    for name, count in ("loss", 4), ("validation_loss", 2):
        history = sorted((point.step, point.value) for point in client.get_metric_history(found.info.run_id, name))
        assert history == values(run, name)
        assert len(history) == count
    assert len(list((tmp_path / "store").rglob("reconstruction*.png"))) == 2


def wandb_records(path):
    """Read W&B's offline file: LevelDB's log format, in blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 2**15 in range(1, 7):
            at += -at % 2**15
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(whole)
            whole = b""


def test_wandb_gets_the_recipe_metrics_and_pictures_under_one_id(clips, tmp_path):
    run = tmp_path / "run"
    fields = QUICK | {"data": clips, "out": run, "workers": 0, "log_every": 1, "tracker": "wandb"}
    for steps in 2, 3:
        assert "may lack" not in cli("train", "classify-tiny", *flags(**fields, steps=steps)).output
    parts = sorted(run.glob("tracker/wandb/offline-run-*/*.wandb"))
    records = [record for part in parts for record in wandb_records(part)]
    assert len(parts) == 2
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    recipe = {item.key: item.value_json for record in records for item in record.config.update}
    assert (recipe["width"], recipe["steps"]) == ("32", "3")
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    for name in "loss", "validation_loss":
        assert [(row["step"], row[name]) for row in rows if name in row] == values(run, name) != []
    assert len(list(run.glob("tracker/wandb/offline-run-*/files/media/images/confusion*.png"))) == 2
    assert not [path for path, content in snapshot(run).items() if SECRET.encode() in content]


class Flaky:
    """A tracker that records what it gets, and can be down."""

    def __init__(self):
        self.is_down = False
        self.got = []

    def create(self, name):
        return "id"

    def open(self, run_id, name, recipe):
        pass

    def metrics(self, step, values):
        if self.is_down:
            raise ConnectionError(f"no answer from http://me:password@127.0.0.1/ to {SECRET}")
        self.got.append((step, *values))

    def close(self, ending):
        self.got.append(ending)


@pytest.fixture
def flaky(monkeypatch):
    service = Flaky()
    monkeypatch.setitem(services.SERVICES, "flaky", lambda folder: service)
    return service


def test_each_value_is_sent_once_and_steps_that_are_taken_again_are_sent_again(flaky, tmp_path):
    log = tmp_path / "metrics.jsonl"
    rows = [{"step": step, "loss": 1.0} for step in (1, 2, 3)]
    first = sender.Sender("flaky", tmp_path, log, {}, 0)
    log.write_text(files.json_lines(rows[:2]) + '{"step": 3, "lo')
    first.send()
    rows[1]["validation_loss"] = None
    log.write_text(files.json_lines(rows))
    flaky.is_down = True
    with pytest.raises(ConnectionError):
        first.send()
    flaky.is_down = False
    first.send()
    first.send()
    assert flaky.got == [(1, "loss"), (2, "loss"), (2, "validation_loss"), (3, "loss")]
    sender.Sender("flaky", tmp_path, log, {}, 2).send("finished")
    assert flaky.got[4:] == [(3, "loss"), "finished"]


def test_an_outage_is_reported_once_and_without_credentials(flaky, tmp_path, monkeypatch, capsys):
    (log := tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    flaky.is_down = True
    with open(os.devnull) as killed_trainer:
        monkeypatch.setattr(sys, "stdin", killed_trainer)
        assert not sender.follow(sender.Sender("flaky", tmp_path, log, {}, 0), "flaky")
    cause = "ConnectionError: no answer from http://***@127.0.0.1/ to ***"
    assert capsys.readouterr().err == f"Training goes on, but flaky cannot be reached: {cause}\n"


def test_a_missing_library_is_named_before_anything_is_written(clips, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in cli(*train_arguments(clips, tmp_path / "run", tracker="wandb"), status=1).output
    assert not (tmp_path / "run").exists()
