"""No trial can run while a CUDA graph is captured, so a block must then keep to the ops that its warm-up ran."""

from unittest import mock

import pytest
import torch

from tests.dropin.support import HOLES, AuthorsBlock, X, accelerated, on_our_ops, stirred, torch_encoder
from tvlt_fast import accelerate
from tvlt_fast.dropin import gain, masks
from tvlt_kernels.backend import choice


def untried_in_capture(monkeypatch, call):
    """The ops, with their variants, that `call` needs for the first time when it is repeated as if under capture."""
    monkeypatch.setattr(masks, "waits", lambda _mask: True)
    monkeypatch.setattr(choice, "_chosen", mock.Mock(wraps=choice._chosen))
    call()
    tried = {chosen.args for chosen in choice._chosen.call_args_list}
    monkeypatch.setattr(masks, "is_captured", lambda _tensor: True)
    call()
    return {chosen.args for chosen in choice._chosen.call_args_list} - tried


def test_a_small_batch_is_left_alone_in_the_graph_as_in_its_warm_up(monkeypatch):
    monkeypatch.setattr(gain, "_find_routes", lambda *_sizes: ("kernel",) * 3)
    monkeypatch.setattr(gain, "_min_flops", lambda _device: 3e6)  # two of the three rows come to 2.6e6
    model = accelerate(torch_encoder())
    with on_our_ops(4):
        assert not untried_in_capture(monkeypatch, lambda: model(X))
    with on_our_ops(0):
        model(X[:2])


@pytest.mark.parametrize(
    ("mask", "calls"),
    [(HOLES, 2), (torch.ones_like(HOLES), 2), (HOLES * torch.arange(3)[:, None].bool(), 0)],
    ids=["holes", "hides nothing", "hides a row"],
)
def test_the_graph_cannot_read_the_mask_that_its_warm_up_did(monkeypatch, mask, calls):
    gain._find_routes.cache_clear()
    block = accelerated(stirred(AuthorsBlock()))
    with on_our_ops(calls):
        assert not untried_in_capture(monkeypatch, lambda: block(X, mask))
