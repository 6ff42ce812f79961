"""`classify`'s crop, flip and SpecAugment, beside the whole step that they are part of."""

import itertools

import pytest

from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.augment import augmented
from tvlt_fast.training.process import limit_host_threads
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows

from .support import DEVICE, HAS_GPU


@pytest.mark.parametrize("part", ["augmentation", "whole step"])
def test_augmentation(timed, part):
    recipe = Recipe.load("classify", init="none", flip=True)
    count = 32 if HAS_GPU else 1
    batch = full_batch(recipe.clips, count, DEVICE, {"label": "0"})
    limit_host_threads(DEVICE)
    trainer = Trainer(recipe.build_task(labelled_rows(10)), recipe.training, Ranks(DEVICE))
    steps = itertools.count()
    work = {
        "augmentation": lambda: augmented(batch, recipe.training),
        "whole step": lambda: trainer.train_step(next(steps), [batch]),
    }
    timed(work[part], "fine-tuning: classify", part, items=(count, "clips"), rounds=8 if HAS_GPU else 2, warm_up=1)
    assert not trainer.bad_steps.any()
