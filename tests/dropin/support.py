import copy
from unittest import mock

import pytest
import torch
from torch import nn

from tvlt_fast import accelerate
from tvlt_fast.dropin import accelerate as module

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
DECODER = {f"decoder_{name}": size for name, size in (SIZES | {"hidden_size": 32, "num_hidden_layers": 1}).items()}


def from_transformers(name, **config):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    kind = getattr(transformers, name)
    return stirred(kind(kind.config_class(**SIZES | DECODER | config)))


def stirred(model):
    with torch.no_grad():  # zero biases and unit norms would hide a mix-up
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


class Attention(nn.Module):
    """With AuthorsBlock, the interface of the released code: a key mask of flags, filled with minus infinity."""

    def __init__(self, width, dropout):
        super().__init__()
        self.num_heads, self.scale = 2, (width // 2) ** -0.5
        self.qkv, self.proj, self.attn_drop = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).unbind(2)
        scores = self.scale * torch.einsum("bqhd,bkhd->bhqk", q, k)
        if mask is not None:
            scores = scores.where(mask.bool()[:, None, None, :], -torch.inf)
        return self.proj(torch.einsum("bhqk,bkhd->bqhd", self.attn_drop(scores.softmax(3)), v).flatten(2))


class AuthorsBlock(nn.Module):
    def __init__(self, width=64, dropout=0.0):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), Attention(width, dropout), nn.LayerNorm(width)
        self.mlp = nn.Sequential()
        self.mlp.fc1, self.mlp.act, self.mlp.fc2 = nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width)

    def forward(self, x, mask=None):
        x = x + self.attn(self.norm1(x), mask)
        return x + self.mlp(self.norm2(x))


def outcome(model, call):
    torch.manual_seed(1)
    model.zero_grad()
    out = call(model)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out))
    return {"output": out} | {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_unchanged(model, call, blocks, fast=None, tolerance=1e-4):
    """The same output and gradients, with `blocks` calls going to our ops."""
    fast = accelerate(copy.deepcopy(model)) if fast is None else fast
    expected = outcome(model, call)
    with mock.patch.object(module, "run_block", wraps=module.run_block) as ours:
        got = outcome(fast, call)
    assert ours.call_count == blocks
    assert got.keys() == expected.keys()
    floor = 0.01 * max(each.abs().max().item() for each in expected.values())  # a key's bias has no true gradient
    for name, value in expected.items():
        scale = max(value.abs().max().item(), floor)
        torch.testing.assert_close(
            got[name], value, atol=tolerance * scale, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
    return fast
