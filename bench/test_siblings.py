"""A pretraining step of VATT, MERLOT and RESERVE, beside the same model padded and compiled."""

import functools
import gc
import itertools

import pytest

from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.process import limit_host_threads
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch
from tvlt_kernels import use_backend

from .padded import pad_and_compile
from .support import DEVICE, on_gpu

BATCHES = {"vatt": 32, "merlot": 8, "reserve": 4}


@pytest.mark.parametrize("contender", ["tvlt-fast", "padded, compiled"])
@pytest.mark.parametrize("name", [*(f"{name}-tiny" for name in BATCHES), *map(on_gpu, BATCHES)])
def test_step(timed, name, contender):
    gc.collect()
    recipe = Recipe.load(name, tokenizer="hashed")
    count = BATCHES[name.removesuffix("-tiny")]
    numbers = itertools.count()
    limit_host_threads(DEVICE)
    stepper = Trainer(recipe.build_task(), recipe.training, Ranks(DEVICE))
    batch = full_batch(recipe.clips, count, DEVICE)
    if contender != "tvlt-fast":
        pad_and_compile(stepper.task.model)
    with use_backend("auto" if contender == "tvlt-fast" else "reference"):
        timed(
            lambda: stepper.train_step(next(numbers), [batch]),
            f"pretraining: {name}",
            contender,
            items=(count, "clips"),
            rounds=8,
        )
    assert not stepper.bad_steps.any()


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("name", [*(f"{name}-tiny" for name in BATCHES), *map(on_gpu, BATCHES)])
def test_gradient_caching(timed, name, parts):
    """The same number of clips at once and in four micro-batches, which costs another forward pass."""
    gc.collect()
    recipe = Recipe.load(name, tokenizer="hashed")
    count = max(BATCHES[name.removesuffix("-tiny")], 8)
    limit_host_threads(DEVICE)
    trainer = Trainer(recipe.build_task(), recipe.training, Ranks(DEVICE))
    batches = [full_batch(recipe.clips, count // parts, DEVICE)] * parts
    step = functools.partial(trainer.train_step, 0, batches)
    timed(step, f"gradient caching: {name}", f"tvlt-fast in {parts}", items=(count, "clips"), rounds=5)
    assert not trainer.bad_steps.any()
