from types import SimpleNamespace

import pytest
import torch

from tests.kernels.support import HAS_GPU, needs_gpu
from tests.train.support import QUICK, cli
from tvlt_fast.errors import OutOfMemory
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.runtime import micro_batch_for
from tvlt_fast.training import micro_batch


@pytest.mark.parametrize(
    ("memory", "runs_out_at", "sizes", "best"), [(100, 999, 9, 24), (20, 999, 6, 16), (100, 8, 3, 4)]
)
def test_the_smallest_fast_micro_batch_that_fits_is_remembered(monkeypatch, tmp_path, memory, runs_out_at, sizes, best):
    """A stand-in card on which a clip takes a unit of memory, and clips beyond 24 gain no speed."""
    card = SimpleNamespace(clock=0.0, peak=0)

    def step(_number, batches):
        card.peak = batches[0]
        if card.peak >= runs_out_at:
            raise OutOfMemory
        card.clock += max(card.peak, 24)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(micro_batch, "Trainer", lambda *_: SimpleNamespace(train_step=step))
    monkeypatch.setattr(micro_batch, "full_batch", lambda _settings, count, *_: count)
    monkeypatch.setattr(micro_batch, "time", SimpleNamespace(perf_counter=lambda: card.clock))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: card.peak)
    for name in ("get_device_name", "synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda _: "Some Card")

    def chosen(**fields):
        recipe = Recipe.load("pretrain-tiny", **QUICK | {"batch": 48} | fields)
        return recipe, recipe.build_task(), torch.device("cuda", 0)

    assert micro_batch.micro_batch_for(*chosen()) == 32
    timings = list(micro_batch.time_sizes(*chosen(), {}))
    assert [each.micro_batch for each in timings] == list(micro_batch.SIZES[:sizes])
    assert micro_batch.remember_best(timings, *chosen()) == best
    changes = {"seed": 1}, {"micro_batch": 3}, {"num_frames": 2}, {"freeze_encoder": True}
    assert [micro_batch.micro_batch_for(*chosen(**change)) for change in changes] == [best, 3, 32, 32]


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_tune_says_that_it_needs_a_gpu():
    assert "torch sees no GPU" in cli("tune", status=1).stderr


@needs_gpu
def test_tune_runs():
    assert "will use micro-batch" in cli("tune", "pretrain-tiny").stdout


def test_a_recipe_of_large_clips_starts_from_a_smaller_micro_batch():
    def chosen(name, **fields):
        return micro_batch_for(Recipe.load(name, **fields), None, torch.device("cpu"))

    assert [chosen(name) for name in ("merlot-qa", "merlot-qa-tiny", "pretrain")] == [8, 32, 32]
    assert chosen("merlot-qa", micro_batch=24) == 24
