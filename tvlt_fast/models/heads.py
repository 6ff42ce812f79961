"""The small networks that read a token's final state."""

import contextlib
from collections import OrderedDict

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .layers import linear


def logits_of(head: nn.Module, states: Tensor) -> Tensor:
    """Outside autocast, in the head's own precision: bf16 logits tie often, and a tie is scored as a miss."""
    weight = next((param for param in head.parameters() if param.is_floating_point()), states)  # it may be quantised
    is_autocast = ops.compute_dtype(weight) != weight.dtype
    with torch.autocast(states.device.type, enabled=False) if is_autocast else contextlib.nullcontext():
        return head(states.to(weight.dtype))


def _pooler(width: int) -> dict[str, nn.Module]:
    return {"pooler": linear(width, width), "tanh": nn.Tanh()}


def _output(inputs: int, outputs: int) -> nn.Linear:
    """Small, so that training starts from even odds."""
    layer = linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def matching(width: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(_pooler(width), out=_output(width, 1)))


def two_layers(inputs: int, hidden: int, outputs: int, eps: float = 1e-5) -> nn.Sequential:
    layers = {"hidden": linear(inputs, hidden), "gelu": nn.GELU(), "norm": nn.LayerNorm(hidden, eps)}
    return nn.Sequential(OrderedDict(layers, out=_output(hidden, outputs)))


def one_layer(width: int, outputs: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(OrderedDict(dropout=nn.Dropout(dropout), out=_output(width, outputs)))


def classifier(width: int, outputs: int, pooler: bool) -> nn.Sequential:
    """With a pooler it is the authors'; without, Hugging Face's, whose norm has another epsilon."""
    norm = nn.LayerNorm(2 * width, 1e-5 if pooler else 1e-6)
    layers = {"hidden": linear(width, 2 * width), "norm": norm, "gelu": nn.GELU()}
    return nn.Sequential(OrderedDict((_pooler(width) if pooler else {}) | layers, out=_output(2 * width, outputs)))
