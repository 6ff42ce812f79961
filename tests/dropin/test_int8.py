"""`accelerate(model, precision="int8")`."""

import copy

import pytest
import torch

import tvlt_kernels as ops
from tests.dropin.support import HOLES, IMAGES, SPEECH, AuthorsBlock, X, stirred, timm_vit, torch_encoder, vit, whisper
from tvlt_fast import accelerate, restore
from tvlt_fast.dropin import call, plans

needs_kernels = pytest.mark.skipif(ops.int8_obstacle() is not None, reason=str(ops.int8_obstacle()))
FAMILIES = {
    "vit": (vit, lambda model: model(IMAGES).last_hidden_state),
    "whisper": (lambda: whisper().encoder, lambda model: model(SPEECH).last_hidden_state),
    "layer scale": (lambda: timm_vit(init_values=0.5), lambda model: model.forward_features(IMAGES)),
    "length first": (lambda: torch_encoder(batch_first=False), lambda model: model(X)),
    "key mask": (lambda: stirred(AuthorsBlock()), lambda model: model(X, HOLES)),
}


def error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return (got - expected).norm() / expected.norm()


@needs_kernels
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_is_near_the_original_and_can_be_undone(family):
    build, run = FAMILIES[family]
    with torch.inference_mode(False):
        model = build().eval()
    expected = run(model)
    accelerate(model, precision="int8")
    assert 1e-4 < error(run(model), expected) < 0.03
    assert torch.equal(run(copy.deepcopy(model)), run(model))
    assert torch.equal(run(restore(model)), expected)


@needs_kernels
@pytest.mark.parametrize("change", ["in place", "through data", "another tensor"])
@torch.no_grad()
def test_changed_weights_are_quantised_again(change):
    block = accelerate(stirred(AuthorsBlock()).eval(), precision="int8")
    block(X)
    if change == "in place":
        block.mlp.fc2.weight[5:].neg_()
    elif change == "through data":
        block.mlp.fc2.weight.data.neg_()
    else:
        block.mlp.fc2.weight = torch.nn.Parameter(block.mlp.fc2.weight.flip(1))
    assert error(block(X), restore(block)(X)) < 0.03


def test_with_gradients_it_runs_in_floats_and_says_so(caplog):
    plans.warn_not_int8.cache_clear()
    block = stirred(AuthorsBlock()).eval()
    expected = block(X)
    got = accelerate(block, precision="int8")(X)
    assert got.requires_grad
    assert error(got, expected) < 1e-5
    assert "needs model.eval() and torch.no_grad()" in caplog.text


@pytest.mark.parametrize("has_bf16", [False, True])
@torch.no_grad()
def test_without_the_kernels_it_runs_in_bf16_or_float32(monkeypatch, has_bf16):
    monkeypatch.setattr(call, "can_run", lambda _device: False)
    monkeypatch.setattr(call, "has_fast_bf16", lambda: has_bf16)
    block = stirred(AuthorsBlock()).eval()
    expected = block(X)
    difference = error(accelerate(block, precision="int8")(X), expected)
    assert 1e-4 < difference < 0.03 if has_bf16 else difference < 1e-5


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be auto or int8"):
        accelerate(AuthorsBlock(), precision="bf16")
