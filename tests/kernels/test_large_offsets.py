"""Past 2^31 elements, a 32-bit offset wraps. The last rows of a huge input must come out as they do alone."""

import pytest
import torch

import tvlt_kernels as ops
from tests.kernels.support import DEVICE, HAS_GPU

pytestmark = pytest.mark.skipif(
    not HAS_GPU or torch.cuda.get_device_properties(DEVICE).total_memory < 40 * 2**30, reason="needs a GPU with 40 GiB"
)
TAIL = 256


def normal(*shape, scale=1.0):
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(std=scale)


def attention(qkv):
    return ops.attention(qkv, ops.cumulative_lengths([TAIL] * (len(qkv) // TAIL), DEVICE), TAIL)


def add_layer_norm(x):
    return ops.add_layer_norm(x, x, None, x.new_ones(x.shape[1]), x.new_zeros(x.shape[1]))[1]


def mlp(x):
    torch.manual_seed(1)
    return ops.mlp(x, normal(2048, 512, scale=0.05), normal(2048), normal(512, 2048, scale=0.02))


@pytest.mark.parametrize(
    ("op", "shape"),
    [(attention, (2**20 + 2**10, 3, 12, 64)), (add_layer_norm, (2**22 + 2**10, 512)), (mlp, (2**20 + 2**10, 512))],
)
def test_row_by_row(op, shape):
    whole, results = normal(*shape), []
    with ops.use_backend("kernel"):
        for x in (whole.detach().requires_grad_(), whole[-TAIL:].clone().requires_grad_()):
            out = op(x)
            results.append((out[-TAIL:].clone(), torch.autograd.grad(out, x, out.detach())[0][-TAIL:].clone()))
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)


def test_patches_of_the_last_clip():
    video = torch.empty(1800, 8, 3, 224, 224, device=DEVICE, dtype=torch.uint8).random_()
    weight, positions, guess = normal(64, 3, 16, 16, scale=0.05), normal(1568, 64), normal(TAIL, 768)
    results = []
    with ops.use_backend("kernel"):
        for source in (video, video[-1:].clone()):
            index = len(source) * 1568 - TAIL + torch.arange(TAIL)
            results.append(
                (ops.patch_embedding(source, index, weight, positions), ops.masked_mse(guess, source, index, (16, 16)))
            )
    torch.testing.assert_close(*results)
