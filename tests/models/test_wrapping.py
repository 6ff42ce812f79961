"""Hooks fire, a swapped or wrapped layer is called, and DDP and FSDP2 go around the model."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import tvlt_kernels as ops
from tests.dropin.support import stirred
from tests.models import on_two_ranks
from tests.models.support import SMALL, call_on_two_ranks, random_clips
from tests.tasks.support import CPU, clips_of, task_of
from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.training.synthetic import full_batch

LAYERS = ["attention_norm", "qkv", "projection", "mlp_norm", "up", "down"]


def small(**config):
    return stirred(Tvlt(TvltConfig(**SMALL | {"outputs": 3} | config))).eval()


def total_loss(task, batch):
    return sum(total for forward in task.passes(batch) for term, total in forward().items() if task.loss_weights[term])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("pretrain-tiny", {}),
        ("pretrain-tiny", {"language": "text", "separate_encoders": True}),
        ("vatt-tiny", {}),
        ("merlot-tiny", {}),
        ("reserve-tiny", {}),
    ],
    ids=str,
)
def test_every_layers_hook_fires_and_changes_neither_loss_nor_gradient(name, fields):
    task = task_of(name, **fields)
    batch = full_batch(clips_of(name), 3, CPU)
    stirred(task.model)
    parameters = [param for param in task.model.parameters() if param.requires_grad]
    expected = total_loss(task, batch)
    expected_gradients = torch.autograd.grad(expected, parameters)
    silent = {path for path, module in task.model.named_modules() if not list(module.children())}
    silent -= {path for path, module in task.model.named_modules() if isinstance(module, nn.ParameterList)}
    for path in list(silent):
        task.model.get_submodule(path).register_forward_hook(lambda *_, path=path: silent.discard(path))
    got = total_loss(task, batch)
    assert not silent
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
    largest = max(gradient.abs().max() for gradient in expected_gradients)
    torch.testing.assert_close(torch.autograd.grad(got, parameters), expected_gradients, atol=1e-3 * largest, rtol=0)


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return 2 * self.layer(*inputs)


@pytest.mark.parametrize("block", [0, 1])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("way", ["wrapped", "hooked", "patched"])
def test_a_changed_layer_counts(block, layer, way):
    model = small()
    doubled = copy.deepcopy(model)
    path = f"encoder.blocks.{block}.{layer}"
    for param in doubled.get_submodule(path).parameters():
        param.data *= 2
    module = model.get_submodule(path)
    if way == "wrapped":
        model.set_submodule(path, Doubled(module))
    elif way == "hooked":
        module.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    else:
        module.forward = lambda x: 2 * type(module).forward(module, x)
    clips = random_clips([20, 3], 1)
    torch.testing.assert_close(model(*clips), doubled(*clips), atol=1e-4, rtol=1e-4)


def test_a_hook_on_every_module_sees_the_layers():
    model = small()
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        model(*random_clips([20], 1))
    assert set(model.encoder.modules()) - set(called) == {model.encoder.blocks}


def test_only_the_changed_layer_leaves_the_fused_path():
    model = small(depth=3)
    model.encoder.blocks[0].up.register_forward_hook(lambda *_: None)
    with (
        mock.patch.object(ops, "mlp", wraps=ops.mlp) as mlp,
        mock.patch.object(ops, "qkv_attention", wraps=ops.qkv_attention) as attention,
    ):
        model(*random_clips([20], 1))
    assert (mlp.call_count, attention.call_count) == (2, 2)  # the last block attends for [CLS] alone


def test_lora_trains_every_adapter_and_merges():
    peft = pytest.importorskip("peft", reason="peft is not installed")
    model = small(decoder_depth=0)
    names = list(model.state_dict())
    clips = random_clips([20, 33], 1)
    before = model(*clips)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv", "projection", "up", "down"]))
    adapters = [param for param in tuned.parameters() if param.requires_grad]
    optimizer = torch.optim.Adam(adapters, 0.01)
    for _ in range(2):  # B starts at zero, so A has no gradient at first
        optimizer.zero_grad()
        tuned(*clips).square().sum().backward()
        optimizer.step()
    assert [bool(param.grad.any()) for param in adapters] == [True] * 16
    after = tuned(*clips)
    assert not torch.allclose(after, before, atol=1e-2)
    merged = tuned.merge_and_unload()
    assert list(merged.state_dict()) == names
    torch.testing.assert_close(merged(*clips), after, atol=1e-4, rtol=1e-4)


def test_ddp_and_fsdp_give_the_mean_of_the_ranks_gradients(tmp_path):
    call_on_two_ranks(on_two_ranks.check_all, tmp_path / "group")
    assert len(list(tmp_path.glob("done-*"))) == 2


def test_a_head_may_have_no_float_weights():
    """As after dynamic quantisation."""
    model = small()
    model.classifier = nn.Identity()
    model.matching_head = nn.Identity()
    clips = random_clips([20, 33], frames=1)
    torch.testing.assert_close(model(*clips), model.embed(*clips))
    torch.testing.assert_close(model.match(*clips), model.embed(*clips)[:, 0])
