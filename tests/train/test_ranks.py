"""Ranks refuse to differ, survive restarts, and ignore stray variables."""

import functools
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.tasks.support import rows_of, write_manifest
from tests.train.support import QUICK, cli, finish, flags, fork_ranks, metrics, start, train_arguments
from tvlt_fast import ranks


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    cli(*train_arguments(clips, run, steps=1))
    return run


def refusals(*arguments_by_rank):
    return [finish(rank, 1)[1] for rank in fork_ranks(*arguments_by_rank)]


def test_a_class_that_is_renamed_on_one_node_is_refused(clips, run, tmp_path):
    rows = rows_of(clips)
    tables = [
        write_manifest(tmp_path / "0.csv", rows),
        write_manifest(tmp_path / "1.csv", [row | {"label": row["label"].replace("red", "rot")} for row in rows]),
    ]
    said = refusals(*(train_arguments(table, tmp_path / "run") for table in tables))
    said += refusals(*(("eval", run, "--data", table, "--workers", 0) for table in tables))
    assert all("rank 1 (on " in text and "reads other files, labels or splits" in text for text in said)
    assert not (tmp_path / "run").exists()


def test_labels_files_that_differ_are_refused(clips, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").mkdir()
    (tmp_path / "0/labels.json").write_text('["red", "green", "blue", "yellow"]')
    (tmp_path / "1/labels.json").write_text('["green", "red", "blue", "yellow"]')
    fields = QUICK | {"data": clips, "out": tmp_path / "run", "labels_file": "labels.json", "workers": 0}
    arguments = "train", "classify-tiny", *flags(**fields)
    for rank in fork_ranks(arguments, arguments, prepare=functools.partial(enter_own_folder, tmp_path)):
        assert "has other labels than rank 0" in finish(rank, 1)[1]


def enter_own_folder(parent):
    os.chdir(parent / os.environ["RANK"])


def test_a_run_folder_that_is_not_shared_is_refused_but_copies_of_the_data_are_not(clips, tmp_path):
    copy = shutil.copytree(clips.parent, tmp_path / "copy") / clips.name
    for said in refusals(train_arguments(clips, tmp_path / "0"), train_arguments(copy, tmp_path / "1")):
        assert "put --out on a file system that all nodes share" in said
    assert [path.name for path in (tmp_path / "0").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    "variables", [{"RANK": 1}, {"WORLD_SIZE": 2}, {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": "x"}], ids=str
)
def test_stray_variables_do_not_make_a_job(clips, run, tmp_path, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    result = cli("eval", run, "--data", clips, "--json", "--workers", 0)
    assert json.loads(result.stdout)["scored"] == 8
    assert ("Running as one process" in result.stderr) == ("WORLD_SIZE" in variables)
    assert "rows to train on" in cli(*train_arguments(clips, tmp_path, steps=1)).stderr


@pytest.mark.parametrize(("rank", "message"), [("2", "WORLD_SIZE is only 2"), ("first", "RANK must be a whole number")])
def test_a_job_with_an_impossible_rank_is_refused(clips, tmp_path, monkeypatch, rank, message):
    for name, value in {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    assert message in cli(*train_arguments(clips, tmp_path), status=1).stderr


def test_each_attempt_agrees_on_a_new_prefix_whichever_rank_is_late():
    store = dist.HashStore()

    def join(rank, late):
        time.sleep(0.05 * (rank == late))
        return ranks._agree_on_prefix(store, rank, 3)

    attempts = []
    for late in range(3):
        with ThreadPoolExecutor(3) as threads:
            attempts.append(set(threads.map(join, range(3), [late] * 3)))
        store.add("tickets", 1)  # a rank that died while it waited
    assert [len(prefixes) for prefixes in attempts] == [1, 1, 1]
    assert len(set.union(*attempts)) == 3


FAILING_ONCE = """
import os, time
from tvlt_fast.cli import main
from tvlt_fast.training.step import Trainer

is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
train_step = Trainer.train_step
if os.environ["RANK"] == "1" and is_first_attempt:
    Trainer.train_step = lambda self, step, *rest: os._exit(1) if step == 2 else train_step(self, step, *rest)
elif os.environ["RANK"] == "1":
    time.sleep(3)
main()
"""


def test_torchrun_restarts_a_job_whose_rank_comes_back_late(clips, tmp_path):
    (script := tmp_path / "failing_once.py").write_text(FAILING_ONCE)
    arguments = train_arguments(clips, tmp_path / "run", steps=4, save_every=2)
    _, messages = finish(start(arguments, ranks=2, program=["--max-restarts=1", script]))
    assert "Resuming from step 2" in messages
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2, 3, 4]
