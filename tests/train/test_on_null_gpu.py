"""Training on small GPUs. Memory, dtypes and synchronisations are real here, but no value is."""

import gc
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import tvlt_fast
from tests import null_gpu
from tests.media.support import write_video
from tests.train.support import QUICK, finish, train_arguments, wait_until
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.runtime import micro_batch_for
from tvlt_fast.runs import checkpoints
from tvlt_fast.training import micro_batch
from tvlt_fast.training.feed import Feed
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows

pytestmark = null_gpu.marks
GPU = torch.device("cuda", 0)


class Enough(Exception):
    pass


def stop_at_step_2(row):
    """The second step is the first beside the optimizer's state."""
    if row["step"] == 2:
        raise Enough(row)


def train_with_defaults(recipes, data, out):
    """Return each recipe's micro-batches, and its second row of metrics."""
    fields = {"init": "none", "steps": 9, "batch": 32, "log_every": 1, "workers": 0}
    results = {}
    for name in recipes:
        with (
            mock.patch.object(checkpoints, "save"),  # gigabytes
            mock.patch.object(Feed, "restart", autospec=True, side_effect=Feed.restart) as restart,
            pytest.raises(Enough) as stop,
        ):
            tvlt_fast.train(name, data, out / name, report=stop_at_step_2, **fields)
        results[name] = [call.args[2] for call in restart.call_args_list], stop.value.args[0]
        del stop, restart
        gc.collect()
    return results


@pytest.fixture(scope="module")
def full_clips(tmp_path_factory):
    """Two classes of clips that fill TVLT's window."""
    folder = tmp_path_factory.mktemp("full")
    (folder / "a").mkdir()
    write_video(folder / "a/clip.mp4", 12)
    shutil.copytree(folder / "a", folder / "b")
    return folder


@pytest.mark.parametrize(("sm", "mib"), [(86, 12_000), (75, 15_100)], ids=["12 GB", "T4"])
def test_the_base_model_trains_by_default(full_clips, tmp_path, sm, mib):
    recipes = "pretrain", "classify"
    variables = {"NULL_GPU_MIB": mib, "TVLT_BACKEND": "kernel" if sm == 86 else "auto"}
    results = null_gpu.call(train_with_defaults, recipes, full_clips, tmp_path, sm=sm, **variables)
    assert results["pretrain"][0] in ([32, 16], [32, 16, 8])
    assert results["classify"][0] == [32]  # which fits, as it drops half the patches
    for _sizes, row in results.values():
        assert row["peak_gib"] < mib / 1024
        assert ("loss_scale" in row) == (sm == 75)


def fp16_step():
    """Return the dtypes that a block computes in, and the synchronisations of a step."""
    recipe = Recipe.load("classify-tiny")
    trainer = Trainer(recipe.build_task(labelled_rows(3)), recipe.training, Ranks(GPU))
    dtypes = set()
    trainer.task.model.encoder.register_forward_hook(lambda *_: dtypes.add(torch.get_autocast_dtype("cuda")))
    batch = full_batch(recipe.clips, 2, GPU, labelled_rows()[0])
    trainer.train_step(0, [batch])
    before = null_gpu.counts()
    trainer.train_step(1, [batch, batch])
    return dtypes, null_gpu.counts().since(before).synchronisations


def test_loss_scaling_never_makes_the_host_wait():
    assert null_gpu.call(fp16_step, sm=75) == ({torch.float16}, 0)


def tune():
    def chosen(name="pretrain-tiny", **fields):
        recipe = Recipe.load(name, **fields)
        return recipe, recipe.build_task(), GPU

    for name in ("vatt", "merlot", "reserve"):
        timings = micro_batch.time_sizes(*chosen(f"{name}-tiny", batch=2), {})
        assert [timing.micro_batch for timing in timings] == [1, 2]

    large = QUICK | {"batch": 256, "num_frames": 8, "width": 256, "heads": 4}
    timings = list(micro_batch.time_sizes(*chosen(**large), {}))
    assert 3 < len(timings) < len(micro_batch.SIZES)
    assert [timing.micro_batch for timing in timings] == list(micro_batch.SIZES[: len(timings)])
    assert timings[-1].peak_gib <= micro_batch.USABLE_MEMORY * 2

    assert micro_batch_for(*chosen(**large)) == 32
    timings = [micro_batch.Timing(size, min(size, 24), 0) for size in micro_batch.SIZES]  # no faster beyond 24
    assert micro_batch.remember_best(timings, *chosen(**large)) == 24
    changes = {"seed": 1}, {"micro_batch": 3}, {"num_frames": 2}, {"freeze_encoder": True}
    assert [micro_batch_for(*chosen(**large | change)) for change in changes] == [24, 3, 32, 32]


def test_tune_times_the_sizes_that_fit_and_remembers_the_smallest_fast_one(tmp_path):
    null_gpu.call(tune, sm=75, NULL_GPU_MIB=2048, TVLT_BACKEND="kernel", TORCH_HOME=tmp_path)


def trial_is_stuck(process):
    """Whether the process has a child that has used no processor time for a second, and has used some before."""

    def ticks():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return sum(int(Path(f"/proc/{child}/stat").read_text().split()[13]) for child in children)

    before = ticks()
    time.sleep(1)
    return ticks() == before > 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_while_a_kernels_trial_hangs(clips, tmp_path, stop):
    variables = {"NULL_GPU_HANG": "patch_embedding", "TVLT_TRIAL_SECONDS": 600, "TORCH_HOME": tmp_path / "cache"}
    command = [sys.executable, "-m", "tvlt_fast", *train_arguments(clips, tmp_path / "run", device="cuda")]
    with subprocess.Popen(command, env=null_gpu.environment(**variables), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: trial_is_stuck(process), process)
        process.send_signal(stop)
        assert f"Stopped by {stop.name} at step 0" in finish(process, 128 + stop)[1]


def test_two_gpus_halve_the_micro_batch_together(full_clips, tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    fields = {"device": "cuda", "steps": 1, "batch": 16, "num_frames": 8, "width": 1024, "heads": 16, "depth": 3}
    arguments = train_arguments(full_clips, tmp_path, **fields)
    said = null_gpu.python(*launcher, "-m", "tvlt_fast", *arguments, sm=75, NULL_GPU_COUNT=2, NULL_GPU_MIB=2000).stderr
    assert "doing the step again with --micro-batch 4" in said
    assert "Finished" in said
