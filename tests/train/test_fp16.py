"""fp16 with loss scaling, as GPUs without bf16 use it."""

import copy

import pytest
import torch

from tests.kernels.support import DEVICE
from tests.train.test_gradient_cache import gradient, split
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training import loss_scale
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows


def trainer_and_batch(name="classify-tiny", **fields):
    torch.manual_seed(0)
    recipe = Recipe.load(name, **fields)
    trainer = Trainer(recipe.build_task(labelled_rows(3)), recipe.training, Ranks(DEVICE))
    return trainer, full_batch(recipe.clips, 4, DEVICE, labelled_rows()[0])


@pytest.mark.parametrize(
    ("name", "size"), [("pretrain", 4), ("classify", 4), ("vatt", 4), ("vatt", 2), ("merlot", 2), ("reserve", 2)]
)
def test_a_scaled_step_is_the_fp32_step(monkeypatch, name, size):
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 256.0)
    trainers = []
    for precision in ("fp16", "fp32"):
        trainer, batch = trainer_and_batch(f"{name}-tiny", precision=precision)
        trainer.train_step(0, split(batch, size))
        trainers.append(trainer)
    half, full = trainers
    assert half.bad_steps.tolist() == [0, 0]
    assert half.grad_norm.item() == pytest.approx(full.grad_norm.item(), rel=0.03)
    assert torch.cosine_similarity(gradient(half), gradient(full), 0) > 0.99
    moments = [torch.cat([each.state()[f"{key}/exp_avg"].flatten() for key in each.parameters]) for each in trainers]
    assert moments[0].norm().item() == pytest.approx(moments[1].norm().item(), rel=0.03)


def test_the_scale_saves_gradients_that_fp16_would_round_to_zero(monkeypatch):
    def norm(precision):
        trainer, batch = trainer_and_batch("pretrain-tiny", matching_weight=0, precision=precision)
        trainer.train_step(0, [batch])
        return trainer.grad_norm.item()

    scales = Trainer._scales
    monkeypatch.setattr(Trainer, "_scales", lambda *given: {term: x / 1000 for term, x in scales(*given).items()})
    expected = norm("fp32")
    assert norm("fp16") == pytest.approx(expected, rel=0.02)
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 1.0)
    assert norm("fp16") < expected / 2


def test_an_overflow_skips_the_step_and_halves_the_scale_which_then_grows_again(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    trainer, batch = trainer_and_batch(precision="fp16")
    before = copy.deepcopy(trainer.task.model.state_dict())
    trainer.loss_scale.value.fill_(2.0**30)
    trainer.train_step(0, [batch])
    torch.testing.assert_close(trainer.task.model.state_dict(), before, rtol=0, atol=0)
    assert (trainer.loss_scale.value.item(), trainer.bad_steps.tolist()) == (2.0**29, [1, 0])
    trainer.loss_scale.value.fill_(4)
    scales = []
    for step in range(4):
        trainer.train_step(step, [batch])
        scales.append(trainer.loss_scale.value.item())
    assert scales == [4, 8, 8, 16]


def test_gradients_that_no_scale_makes_finite_count_as_divergence():
    trainer, batch = trainer_and_batch(precision="fp16")
    trainer.loss_scale.value.fill_(2)
    trainer.task.model.cls_token.register_hook(lambda grad: grad * torch.nan)
    for step in range(3):
        trainer.train_step(step, [batch])
    assert (trainer.loss_scale.value.item(), trainer.bad_steps.tolist()) == (1, [3, 2])


def test_a_checkpoint_keeps_the_scale_and_one_without_it_still_loads():
    trainer, batch = trainer_and_batch(precision="fp16")
    trainer.loss_scale.value.fill_(4)
    trainer.train_step(0, [batch])
    resumed, _ = trainer_and_batch(precision="fp16")
    resumed.load_state(trainer_and_batch(precision="fp32")[0].state())
    assert resumed.loss_scale.value == loss_scale.INITIAL_SCALE
    resumed.load_state(trainer.state())
    assert (resumed.loss_scale.value, resumed.loss_scale.good_steps) == (4, 1)
