import pytest
import torch

from tests.kernels.support import HAS_GPU, needs_gpu
from tests.train.support import cli
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.runtime import micro_batch_for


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
