"""The small networks that read [CLS]."""

from collections import OrderedDict

from torch import nn

from .transformer import linear


def _pooler(width: int) -> dict[str, nn.Module]:
    return {"pooler": linear(width, width), "tanh": nn.Tanh()}


def _output(inputs: int, outputs: int) -> nn.Linear:
    """Small, so that training starts from even odds."""
    layer = linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def matching(width: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(_pooler(width), out=_output(width, 1)))


def classifier(width: int, outputs: int, pooler: bool) -> nn.Sequential:
    layers = {"hidden": linear(width, 2 * width), "norm": nn.LayerNorm(2 * width), "gelu": nn.GELU()}
    return nn.Sequential(OrderedDict((_pooler(width) if pooler else {}) | layers, out=_output(2 * width, outputs)))
