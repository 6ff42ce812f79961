"""What is taken, what is not and why, and what happens when a block changes afterwards."""

import copy
import functools
import pickle
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.dropin.support import (
    HOLES,
    IMAGES,
    Attention,
    AuthorsBlock,
    X,
    accelerated,
    assert_same,
    assert_unchanged,
    from_transformers,
    on_our_ops,
    outcome,
    stirred,
    timm_vit,
    torch_encoder,
    vit,
)
from tvlt_fast import accelerate, accelerated_modules, acceleration_report, restore
from tvlt_fast.dropin import plans


class PostNorm(AuthorsBlock):
    def forward(self, x, mask=None):
        x = self.norm1(x + self.attn(x, mask))
        return self.norm2(x + self.mlp(x))


class Counting(AuthorsBlock):
    def forward(self, x, mask=None):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x, mask)


def test_blocks_with_the_same_names_and_other_maths_keep_their_code(caplog):
    rescaled = AuthorsBlock()
    rescaled.attn.scale = 1.0
    model = accelerate(nn.Sequential(PostNorm(), PostNorm(), rescaled, Counting(), AuthorsBlock()))
    assert accelerated_modules(model) == ["4"]
    assert "0 and 1 more (PostNorm) cannot be accelerated: it computes something other" in caplog.text
    assert acceleration_report(model)["3"] == "its forward stores something on the block"
    assert not hasattr(model[3], "calls")
    assert type(model[0]) is PostNorm


@pytest.mark.parametrize("window", [64, 512, 10**6])
def test_local_attention_is_declined_however_wide(window):
    class Windowed(AuthorsBlock):
        def forward(self, x):
            return torch.cat([AuthorsBlock.forward(self, part) for part in x.split(self.window_size, 1)], 1)

    block = Windowed()
    block.window_size = window
    assert accelerated_modules(accelerate(block)) == []


def test_a_model_of_an_unknown_layout_is_told_what_was_looked_at(caplog):
    model = accelerate(from_transformers("BertModel", vocab_size=20))
    report = acceleration_report(model)
    assert list(report) == ["encoder.layer.0", "encoder.layer.1"]
    assert "its layout is unknown; the nearest, " in report["encoder.layer.0"]
    assert "encoder.layer.0 and 1 more (BertLayer) cannot be accelerated" in caplog.text


def test_a_model_with_no_block_and_what_is_no_model(caplog):
    assert accelerated_modules(accelerate(nn.Linear(2, 2))) == []
    assert "Linear has no transformer block" in caplog.text
    for function in (accelerate, restore, accelerated_modules):
        with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not str"):
            function("openai/whisper-tiny")


CHANGES = {
    "hook": (lambda block: block.attn.register_forward_hook(lambda _module, _inputs, out: 2 * out), 0),
    "adapter": (lambda block: setattr(block.attn, "qkv", nn.Sequential(block.attn.qkv, nn.Tanh())), 0),
    "dropout": (lambda block: setattr(block.attn.attn_drop, "p", 0.5), 0),
    "scale": (lambda block: setattr(block.attn, "scale", 1.0), 0),
    "heads": (lambda block: vars(block.attn).update(num_heads=4, scale=0.25), 1),
    "epsilon": (lambda block: setattr(block.norm2, "eps", 0.5), 1),
    "activation": (lambda block: setattr(block.mlp, "act", nn.ReLU()), 1),
    "approximation": (lambda block: setattr(block.mlp.act, "approximate", "tanh"), 1),
    "bias": (lambda block: setattr(block.attn.proj, "bias", None), 1),
    "a tensor for a number": (lambda block: setattr(block.attn, "scale", torch.ones(21)), 0),
    "a further layer": (lambda block: block.mlp.add_module("last", nn.Tanh()), 0),
    "inner forward": (lambda block: setattr(block.mlp.act, "forward", torch.tanh), 0),
    "parametrisation": (lambda block: nn.utils.parametrizations.weight_norm(block.mlp.fc1), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_to_a_block_are_honoured(name):
    change, blocks = CHANGES[name]
    block = stirred(AuthorsBlock())
    fast = assert_unchanged(block, lambda block: block(X, HOLES), 1)
    change(block)
    change(fast)
    assert_unchanged(block, lambda block: block(X, HOLES), blocks, fast)
    assert len(accelerated_modules(fast)) == blocks


@pytest.mark.parametrize("name", ["scale", "activation", "epsilon"])
def test_later_changes_are_honoured_by_compiled_code(name):
    block = stirred(AuthorsBlock())
    fast = accelerated(block)
    torch.compiler.reset()
    fast.compile(fullgraph=True, backend="eager")
    fast(X)
    change, blocks = CHANGES[name]
    change(block)
    change(fast)
    assert_same(outcome(fast, lambda block: block(X)), outcome(block, lambda block: block(X)))
    assert len(accelerated_modules(fast)) == blocks


@pytest.mark.parametrize(
    ("build", "owner", "method"),
    [
        (AuthorsBlock, AuthorsBlock, "forward"),
        (AuthorsBlock, Attention, "forward"),
        (lambda: torch_encoder().layers[0], nn.TransformerEncoderLayer, "_ff_block"),
    ],
)
def test_a_later_change_to_a_class_is_honoured_while_it_lasts(build, owner, method):
    block = stirred(build())
    fast = accelerated(block)
    fast(X)
    original = getattr(owner, method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, lambda self, x, *others: 2 * original(self, x, *others))
        assert accelerated_modules(fast) == []
        assert_unchanged(block, lambda block: block(X), 0, fast)
    assert_unchanged(block, lambda block: block(X), 1, fast)


def test_a_later_change_to_a_function_or_a_configuration_is_honoured(monkeypatch):
    model = vit(attn_implementation="eager")
    fast = accelerated(model)
    fast(IMAGES)
    source = sys.modules[type(model).__module__]
    original = source.eager_attention_forward

    def flat(*arguments, **keywords):
        return original(*arguments, **keywords | {"scaling": 0.01})

    with monkeypatch.context() as patch:
        patch.setattr(source, "eager_attention_forward", flat)
        assert_unchanged(model, lambda model: model(IMAGES)[0], 0, fast)
    monkeypatch.setitem(type(source.ALL_ATTENTION_FUNCTIONS)._global_mapping, "flat", flat)
    model.config._attn_implementation = fast.config._attn_implementation = "flat"
    assert_unchanged(model, lambda model: model(IMAGES)[0], 0, fast)
    model.config._attn_implementation = fast.config._attn_implementation = "sdpa"
    assert_unchanged(model, lambda model: model(IMAGES)[0], 2, fast)
    monkeypatch.setitem(type(source.ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", flat)
    assert_unchanged(model, lambda model: model(IMAGES)[0], 0, fast)


@pytest.mark.parametrize("build", [vit, timm_vit], ids=["transformers", "timm"])
def test_an_unchanged_block_takes_no_new_fingerprint(build):
    fast = accelerated(build())
    fast(IMAGES)
    with mock.patch.object(plans, "fingerprint", wraps=plans.fingerprint) as fingerprint, on_our_ops(4):
        fast(IMAGES)
        assert fingerprint.call_count == 0
        pickle.loads(pickle.dumps(fast))(IMAGES)
        assert fingerprint.call_count == 2


def test_a_snapshot_does_not_keep_a_deleted_blocks_weights_alive():
    fast = accelerated(AuthorsBlock())
    fast(X)
    weight = weakref.ref(fast.attn.qkv.weight)
    del fast
    assert weight() is None


def test_a_replacement_for_sdpa_is_honoured(monkeypatch):
    model = timm_vit()
    fast = accelerated(model)
    flat = functools.partial(F.scaled_dot_product_attention, scale=0.01)
    monkeypatch.setattr(F, "scaled_dot_product_attention", flat)
    assert_unchanged(model, lambda model: model(IMAGES), 0, fast)


def test_an_activation_that_is_a_function_may_be_swapped():
    model = torch_encoder(activation=functools.partial(F.gelu, approximate="tanh"))
    fast = assert_unchanged(model, lambda model: model(X), 2)
    model.layers[0].activation = fast.layers[0].activation = functools.partial(F.elu, alpha=0.5)
    assert_unchanged(model, lambda model: model(X), 1, fast)


def test_a_setting_that_changes_at_every_step_is_not_probed_for_ever(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PROBES", 2)
    fast = accelerated(AuthorsBlock())
    with on_our_ops(2):
        for step in range(4):
            fast.step = step
            fast(X)
    assert acceleration_report(fast) == {"": "its settings keep changing"}


def test_a_schedule_of_stochastic_depth_needs_no_new_probe(monkeypatch):
    block = timm_vit(drop_path_rate=0.1).blocks[1]
    fast = accelerated(block)
    monkeypatch.setattr(plans, "MAX_PROBES", 0)
    block.drop_path1.drop_prob = fast.drop_path1.drop_prob = 0.6
    assert_unchanged(block, lambda block: block(X), 1, fast)


def test_a_forward_set_on_the_block_itself():
    fast = accelerated(AuthorsBlock())
    inner = fast.forward
    fast.forward = functools.wraps(inner)(lambda x: inner(x))
    assert accelerated_modules(fast) == [""]
    fast.forward = torch.tanh
    assert acceleration_report(fast) == {"": "its forward has been replaced"}


def test_only_what_last_ran_on_our_ops_is_listed(caplog):
    plans._warn_once.cache_clear()
    block = stirred(AuthorsBlock(dropout=0.1))
    fast = assert_unchanged(block, lambda block: block(X), 0)
    fast(X)
    assert accelerated_modules(fast) == []
    assert caplog.text.count("AuthorsBlock runs its own code: in training it has dropout") == 1
    assert_unchanged(block.eval(), lambda block: block(X), 1, fast.eval())
    assert accelerated_modules(fast) == [""]
    block.attn.attn_drop.train()  # as for Monte Carlo dropout
    fast.attn.attn_drop.train()
    assert_unchanged(block, lambda block: block(X), 0, fast)


def test_restore_undoes_everything():
    model = vit()
    fast = accelerated(model)
    fast(IMAGES, output_hidden_states=True)
    model(IMAGES, output_hidden_states=True)
    assert restore(restore(fast)) is fast
    assert accelerated_modules(fast) == []
    for ours, theirs in zip(fast.modules(), model.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() - {"forward"} == vars(theirs).keys() - {"forward"}
    assert_unchanged(model, lambda model: model(IMAGES)[0], 0, fast, tolerance=0)
    assert_unchanged(model, lambda model: model(IMAGES)[0], 2, accelerate(fast, always=True))


def test_a_restored_copy_holds_nothing_of_ours():
    fast = accelerated(torch_encoder())
    assert b"tvlt_fast" not in pickle.dumps(restore(copy.deepcopy(fast)))
    assert len(accelerated_modules(fast)) == 2
