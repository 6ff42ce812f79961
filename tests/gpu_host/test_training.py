"""Training's CUDA host code: every recipe, every architecture, two ranks, and a run that is stopped and resumed."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import tvlt_kernels as ops
from tests import null_gpu
from tests.train.support import cli, flags, metrics, wait_until
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.models import merging
from tvlt_fast.recipes.presets import RECIPES
from tvlt_fast.training.step import Trainer

pytestmark = null_gpu.marks

RUNS = {name: (name, {}) for name in RECIPES if name.endswith("-tiny")} | {
    "hard negatives": ("pretrain-fast-tiny", {"hard_negatives": 0.5}),
    "dropped patches": ("classify-tiny", {"frame_height": 96, "patch_dropout": 0.5, "modality_dropout": 0.3}),
    "merged patches": ("classify-tiny", {"merge_threshold": 6, "num_frames": 4}),
    "accumulation": ("pretrain-tiny", {"micro_batch": 2}),
    "gradient caching": ("vatt-tiny", {"micro_batch": 2}),
}


def train_every_recipe(clips, folder):
    """Return what the GPU saw in each run's last step, or its error, and the back ends."""
    seen = {}
    train_step = Trainer.train_step

    def counted(*arguments):
        before = null_gpu.counts()
        result = train_step(*arguments)
        seen[name] = null_gpu.counts().since(before)
        return result

    def on_the_host(video, threshold, find_repeats=merging.find_repeats):
        """Validation reads these integers back, and the null GPU cannot compute them."""
        return find_repeats(video.cpu(), threshold).to(video.device)

    with mock.patch.object(Trainer, "train_step", counted), mock.patch.object(merging, "find_repeats", on_the_host):
        for name, (recipe, fields) in RUNS.items():
            try:
                cli("train", recipe, *flags(data=clips, out=folder / name, steps=3, batch=4, workers=0, **fields))
            except Exception as error:  # so that one recipe's failure hides no other's
                seen[name] = repr(error)
    return seen, ops.backend_choices(), os.getpid()


@pytest.fixture(scope="module", params=[86, 90])
def sweep(request, clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    variables = {"TORCH_HOME": folder, "NULL_GPU_KERNEL_LOG": folder / "kernels"}
    seen, choices, process = null_gpu.call(train_every_recipe, clips, folder, sm=request.param, **variables)
    return seen, choices, null_gpu.unchecked_binaries(folder / "kernels", process)


@pytest.mark.parametrize("name", RUNS)
def test_a_recipe_trains_and_its_step_never_waits_for_the_gpu(sweep, name):
    counts = sweep[0][name]
    assert isinstance(counts, null_gpu.Counts), counts
    assert counts.triton_launches > 0
    assert (counts.synchronisations, counts.pageable_copies) == (0, 0)


def test_every_binary_that_runs_has_been_checked(sweep):
    _seen, choices, unchecked = sweep
    assert unchecked == set()
    assert [(label, score.fault) for label in choices for score in choices[label].scores.values() if score.fault] == []


def take_steps(workload):
    step = workload.our_step(torch.device("cuda", 0))
    step()
    torch.cuda.reset_peak_memory_stats()
    before = null_gpu.counts()
    step()
    routes = {label: choice.backend for label, choice in ops.backend_choices().items()}
    return null_gpu.counts().since(before), torch.cuda.max_memory_allocated() / 2**30, routes


@pytest.mark.parametrize("sm", [86, 90])
def test_the_base_step_runs_on_our_kernels_within_its_memory(sm):
    counts, peak_gib, backends = null_gpu.call(take_steps, Workload(), sm=sm)
    assert (counts.synchronisations, counts.pageable_copies) == (0, 0)
    assert peak_gib < 0.4 * 37.9  # the compiled yardstick's, as measured on an H100
    assert {backends[label] for label in backends if "log_mel" not in label} <= {"triton", "triton-two-pass", "cublas"}


@pytest.mark.parametrize("sm", [75, 89, 100, 120])
def test_a_step_on_another_architecture(sm):
    counts, _peak_gib, backends = null_gpu.call(take_steps, Workload(2, 1, 64, ragged=True, tiny=True), sm=sm)
    assert counts.synchronisations == 0
    attention = {backend.split("-")[0] for label, backend in backends.items() if label.startswith("attention")}
    assert attention == {"efficient" if sm == 75 else "triton"}


@pytest.mark.parametrize("sm", [86, 90])
def test_two_ranks_make_the_same_collectives(clips, tmp_path, sm):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    arguments = "train", "pretrain-fast-tiny", *flags(data=clips, out=tmp_path / "run", steps=2, batch=6, workers=0)
    variables = {"NULL_GPU_COUNT": 2, "NULL_GPU_NCCL_LOG": tmp_path / "nccl"}
    null_gpu.python(*torchrun, "-m", "tvlt_fast", *arguments, sm=sm, **variables)
    first, second = (Path(tmp_path, f"nccl.{rank}").read_text() for rank in range(2))
    assert first == second
    assert first.count("all_reduce") >= 2
    assert metrics(tmp_path / "run")[-1]["step"] == 2


def test_a_run_from_shards_is_stopped_and_resumed(clips, tmp_path):
    cli("prepare", clips, "--out", tmp_path / "shards", "--workers", 0)
    run = tmp_path / "run"
    command = "-m", "tvlt_fast", "train", "pretrain-tiny", *flags(data=tmp_path / "shards", out=run, log_every=1)
    process = subprocess.Popen(
        [sys.executable, *command, "--steps=60"], env=null_gpu.environment(), stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: metrics(run), process)
    process.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM" in process.communicate(timeout=120)[1]
    assert "Resuming from step" in null_gpu.python(*command, "--steps=60").stderr
    assert [row["step"] for row in metrics(run)] == list(range(1, 61))
