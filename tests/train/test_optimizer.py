import copy

import pytest
import torch

from tvlt_fast.errors import SettingError
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows

CPU = torch.device("cpu")


def trainer_and_batch(name="classify-tiny", **fields):
    torch.manual_seed(0)
    recipe = Recipe.load(name, warmup_share=0.0, weight_decay=0.0, **fields)
    trainer = Trainer(recipe.build_task(labelled_rows(3)), recipe.training, Ranks(CPU))
    return trainer, full_batch(recipe.clips, 2, CPU, {"label": "1"})


def largest_changes(trainer, batch):
    before = copy.deepcopy(trainer.task.model.state_dict())
    trainer.train_step(0, [batch])
    return {name: (now - before[name]).abs().max().item() for name, now in trainer.task.model.state_dict().items()}


def test_each_layer_moves_at_its_own_rate():
    """AdamW's first step is as long as the rate."""
    changes = largest_changes(*trainer_and_batch(learning_rate=0.01, head_learning_rate=0.1, layer_decay=0.5))
    expected = {"classifier.out.weight": 0.1, "encoder.norm.weight": 0.01, "encoder.blocks.1.up.weight": 0.005}
    expected |= {"encoder.blocks.0.up.weight": 0.0025, "video_embedding.weight": 0.00125, "cls_token": 0.00125}
    assert {name: changes[name] for name in expected} == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("name", ["classify-tiny", "vatt-classify-tiny", "reserve-classify-tiny"])
def test_a_frozen_encoder_stays_as_it_is_and_costs_no_optimizer_state(name):
    trainer, batch = trainer_and_batch(name, freeze_encoder=True)
    moved = {name.partition(".")[0] for name, change in largest_changes(trainer, batch).items() if change}
    assert moved == {"classifier"}
    assert all(name.startswith(("classifier.", "matching_head.", "bad_steps")) for name in trainer.state())


def test_freezing_a_model_without_a_head_is_refused():
    with pytest.raises(SettingError, match="nothing to train"):
        trainer_and_batch("vatt-tiny", freeze_encoder=True)


@pytest.mark.parametrize("limit", [0.01, 1e6])
def test_clipping_equals_torchs(limit):
    free, batch = trainer_and_batch(max_grad_norm=0.0)
    free.train_step(0, [batch])
    norm = torch.nn.utils.clip_grad_norm_(free.parameters.values(), limit)
    clipped, _ = trainer_and_batch(max_grad_norm=limit)
    clipped.train_step(0, [batch])
    assert clipped.grad_norm.item() == pytest.approx(norm.item(), rel=1e-4)
    for name, param in free.parameters.items():
        torch.testing.assert_close(clipped.state()[f"{name}/exp_avg"], 0.1 * param.grad, rtol=1e-3, atol=1e-10)


def test_a_linear_probe_trains_one_layer():
    changes = largest_changes(*trainer_and_batch(freeze_encoder=True, linear_classifier=True))
    assert {name for name, change in changes.items() if change} == {"classifier.out.weight", "classifier.out.bias"}
