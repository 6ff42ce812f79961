"""By default a block runs on our ops only where they can be faster."""

import copy

import pytest
import torch

from tests.dropin.support import HOLES, AuthorsBlock, X, assert_unchanged, stirred, timm_vit, torch_encoder
from tvlt_fast import accelerate, accelerated_modules, acceleration_report
from tvlt_fast.dropin import gain, plans
from tvlt_kernels import recorded_choices, use_backend


def test_a_model_on_sdpa_is_left_alone_on_a_cpu_and_told_so(caplog):
    plans._warn_once.cache_clear()
    model = torch_encoder()
    fast = accelerate(copy.deepcopy(model))
    assert len(accelerated_modules(fast)) == 2  # it may yet be moved to a GPU
    assert_unchanged(model, lambda model: model(X), 0, fast, tolerance=0)
    reason = "none of our kernels is faster than PyTorch on cpu in torch.float32"
    assert acceleration_report(fast) == {"layers.0": reason, "layers.1": reason}
    assert reason in caplog.text


@pytest.mark.parametrize(("length", "blocks"), [(21, 0), (2048, 1)])
def test_a_model_that_holds_a_large_attention_matrix_gains_anywhere(length, blocks):
    block = stirred(AuthorsBlock())
    x = torch.randn(1, length, 64)
    assert_unchanged(block, lambda block: block(x), blocks, accelerate(copy.deepcopy(block)))


def test_a_model_that_is_switched_to_sdpa_stops_gaining(monkeypatch):
    monkeypatch.setattr(gain, "MIN_SCORES", 1)
    block = timm_vit().blocks[0]
    block.attn.fused_attn = False
    fast = assert_unchanged(block, lambda block: block(X), 1, accelerate(copy.deepcopy(block)))
    fast.attn.fused_attn = True
    assert_unchanged(block, lambda block: block(X), 0, fast)


def test_a_back_end_that_is_asked_for_is_used():
    model = torch_encoder()
    with use_backend("reference"):
        assert_unchanged(model, lambda model: model(X), 2, accelerate(copy.deepcopy(model)))


@pytest.mark.parametrize(
    ("routes", "padding", "blocks", "packed"),
    [
        (("library", "reference", "reference"), ~HOLES, 0, False),
        (("kernel", "reference", "reference"), None, 2, True),
        (("library", "kernel", "reference"), None, 2, False),
        (("library", "reference", "kernel"), ~HOLES, 2, True),
    ],
)
def test_the_trials_routes_decide(monkeypatch, routes, padding, blocks, packed):
    monkeypatch.setattr(gain, "_find_routes", lambda *_sizes: routes)
    model = torch_encoder()
    fast = accelerate(copy.deepcopy(model))
    with recorded_choices() as choices:
        assert_unchanged(model, lambda model: model(X, src_key_padding_mask=padding), blocks, fast)
    assert ("attention" in choices) == packed


def test_a_model_that_gains_nothing_still_compiles_to_one_graph():
    model = torch_encoder()
    fast = accelerate(copy.deepcopy(model))
    fast.compile(fullgraph=True, backend="eager")
    assert torch.equal(fast(X), model(X))
    assert accelerated_modules(fast) == []


def test_a_small_batch_on_a_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(gain, "_find_routes", lambda *_sizes: ("kernel",) * 3)
    monkeypatch.setattr(gain, "_min_flops", lambda _device: 3e6)  # two of the three rows come to 2.6e6
    model = torch_encoder()
    fast = accelerate(copy.deepcopy(model))
    assert_unchanged(model, lambda model: model(X), 2, fast)
    assert_unchanged(model, lambda model: model(X[:2]), 0, fast)
    assert "the host sets the pace" in acceleration_report(fast)["layers.0"]
