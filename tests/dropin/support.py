import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

from tvlt_fast import accelerate
from tvlt_fast.dropin import call as calls

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
DECODER = {f"decoder_{name}": size for name, size in (SIZES | {"hidden_size": 32, "num_hidden_layers": 1}).items()}

X = torch.randn(3, 21, 64, generator=torch.Generator().manual_seed(0))
HOLES = torch.rand(3, 21, generator=torch.Generator().manual_seed(0)) < 0.6
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SPEECH = torch.randn(4, 80, 20, generator=torch.Generator().manual_seed(0))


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


def accelerated(model):
    """A copy that runs on our ops even on a CPU, where they gain nothing."""
    return accelerate(copy.deepcopy(model), always=True)


@contextlib.contextmanager
def on_our_ops(blocks):
    """Checks that this many calls of a block go to our ops."""
    with mock.patch.object(calls, "run_block", wraps=calls.run_block) as ours:
        yield
    assert ours.call_count == blocks


def outcome(model, call):
    torch.manual_seed(1)
    model.zero_grad()
    out = call(model)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out))
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"output": out} | gradients


def assert_same(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    floor = 0.01 * max(value.abs().max().item() for value in expected.values())  # a key's bias has no true gradient
    for name, value in expected.items():
        scale = max(value.abs().max().item(), floor)
        torch.testing.assert_close(
            got[name], value, atol=tolerance * scale, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_unchanged(model, call, blocks, fast=None, tolerance=1e-4):
    """The same output and gradients, with `blocks` calls going to our ops."""
    fast = accelerated(model) if fast is None else fast
    expected = outcome(model, call)
    with on_our_ops(blocks):
        got = outcome(fast, call)
    assert_same(got, expected, tolerance)
    return fast


def torch_encoder(dropout=0.0, batch_first=True, **options):
    layer = nn.TransformerEncoderLayer(64, 2, 96, dropout, batch_first=batch_first, norm_first=True, **options)
    return stirred(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def timm_vit(**options):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=64, depth=2, num_heads=2, **options)
    return stirred(model)


def vit(name="ViTModel", **config):
    return from_transformers(name, image_size=32, **config)


def tvlt(name="TvltModel"):
    return from_transformers(name, image_size=32, num_frames=2, spectrogram_length=32)


def whisper(name="WhisperModel", **config):
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes = {"d_model": 64, "encoder_layers": 2, "encoder_ffn_dim": 96, "decoder_layers": 1, "decoder_ffn_dim": 96}
    text = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return from_transformers(name, max_source_positions=10, **heads, **sizes, **text, **config)
