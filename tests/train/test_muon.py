import copy

import pytest
import torch

from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.recipes.training_settings import OptimizerSettings
from tvlt_fast.training.optimizer import build_optimizer


@pytest.fixture
def model():
    return Tvlt(TvltConfig(32, 2, 1, decoder_depth=0, max_audio_steps=4))


def muon_for(model):
    optimizer = build_optimizer(model, OptimizerSettings(optimizer="muon", weight_decay=0.1))
    for group in optimizer.param_groups:
        group["lr"] = 0.01
    return optimizer


def give_gradients(*models):
    for params in zip(*(model.parameters() for model in models), strict=True):
        grad = torch.randn_like(params[0])
        for param in params:
            param.grad = grad.clone()


def test_it_is_torchs_muon_on_the_blocks_matrices_and_adamw_on_the_rest(model):
    start, other = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = muon_for(model)
    matrices = {name: param for name, param in other.named_parameters() if ".blocks." in name and param.ndim == 2}
    muon = torch.optim.Muon(matrices.values(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    adamw = build_optimizer(other, OptimizerSettings(weight_decay=0.1))
    for group in adamw.param_groups:
        group["lr"] = 0.01
    for _ in range(3):
        give_gradients(model, other)
        optimizer.step()
        muon.step()
        muon.zero_grad()
        adamw.step()
    for (name, ours), theirs, before in zip(
        model.named_parameters(), other.parameters(), start.parameters(), strict=True
    ):
        tolerance = 0.03 if name in matrices else 1e-6  # torch orthogonalises in bf16
        assert (ours - theirs).norm() <= tolerance * (theirs - before).norm(), name


def test_a_step_that_is_not_finite_changes_nothing(model):
    optimizer = muon_for(model)
    give_gradients(model)
    optimizer.step()

    def everything():
        return [[param, *optimizer.state[param].values()] for param in model.parameters()]

    before = copy.deepcopy(everything())
    for param in model.parameters():
        param.grad.fill_(torch.nan)
    optimizer.found_inf = torch.ones(())
    optimizer.grad_scale = torch.full((), torch.nan)
    optimizer.step()
    torch.testing.assert_close(everything(), before, atol=0, rtol=0)
