"""The first three stages of a ResNet with standardised weights and group norms, which shrink a frame 16 times."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..layers import is_plain

STEM_LAYERS = 7  # three convolutions, each with its ReLU, and a pool


class NormedConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size) / math.sqrt(inputs * size * size))
        self.norm = nn.GroupNorm(math.gcd(32, outputs // 2 if outputs < 32 else outputs), outputs, 1e-4)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        weight = F.layer_norm(self.weight, self.weight.shape[1:], eps=1e-5)
        x = F.conv2d(x, weight, None, self.stride, weight.shape[2] // 2)
        if not is_plain(self.norm, nn.GroupNorm):
            return self.norm(x)
        # Autocast would make the norm write float32, which doubles the largest activations in the model.
        with torch.autocast(x.device.type, enabled=False):
            scale = self.norm.weight.to(x.dtype)
            shift = self.norm.bias.to(x.dtype)
            return F.group_norm(x, self.norm.num_groups, scale, shift, self.norm.eps)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, first: bool, halves: bool) -> None:
        super().__init__()
        self.narrow = NormedConvolution(inputs, inner, 1)
        self.mix = NormedConvolution(inner, inner, 3)
        self.widen = NormedConvolution(inner, 4 * inner, 1)
        self.pool = nn.AvgPool2d(2) if halves else nn.Identity()
        self.shortcut = NormedConvolution(inputs, 4 * inner, 1) if first else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.widen(self.pool(self.mix(self.narrow(x).relu_()).relu_()))
        return (branch + self.shortcut(self.pool(x))).relu_()


class ResNet(nn.Sequential):
    activation_checkpointing = False  # keep only the input of the stem and of each bottleneck

    def forward(self, x: Tensor) -> Tensor:
        if not self.activation_checkpointing:
            return super().forward(x)
        layers = list(self)
        stem = nn.Sequential(*layers[:STEM_LAYERS])
        for block in (stem, *layers[STEM_LAYERS:]):
            x = checkpoint(block, x, use_reentrant=False)
        return x


def resnet(width: int, depths: Sequence[int]) -> ResNet:
    """It gives 16 x `width` channels."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, width // 2, 2), (width // 2, width // 2, 1), (width // 2, width, 1)):
        layers += [NormedConvolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True)]
    layers.append(nn.AvgPool2d(2))
    channels = width
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(Bottleneck(channels, width << stage, number == 0, number == 0 and stage > 0))
            channels = 4 * width << stage
    return ResNet(*layers)
