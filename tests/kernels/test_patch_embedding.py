import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import (
    DEVICE,
    assert_kernel_is_accurate,
    every_dot_dtype,
    patch_variants,
    seeds,
    token_counts,
)
from tvlt_kernels import patch_embedding, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.patch_embedding import OP


@every_dot_dtype
@given(token_counts, patch_variants, st.sampled_from([40, 128]), st.booleans(), seeds)
@example(0, (3, 224, 16, 16, 1), 40, False, 0)
@example(600, (1, 128, 16, 16, 4), 40, True, 0)
@example(130, (1, 128, 8, 32, 4), 40, True, 0)
@example(129, (1, 128, 2, 128, 4), 136, False, 0)
def test_kernel_matches_reference(dtype, tokens, patches, width, scatter, seed):
    arguments = OP.example(Draw(DEVICE, dtype, seed), (*patches, width), tokens)
    assert_kernel_is_accurate(OP, (*patches, width), arguments, scatter=scatter)


def test_it_is_a_convolution_then_a_gather():
    video = torch.randint(256, (2, 3, 3, 32, 48), dtype=torch.uint8)
    weight, positions = torch.randn(8, 3, 16, 16), torch.randn(18, 8)
    every = F.conv2d(video.flatten(0, 1) / 127.5 - 1, weight, stride=16).flatten(2).mT.reshape(2, 18, 8)
    index = torch.tensor([35, 0, 7, 7, 18])
    expected = (every + positions).flatten(0, 1)[index]
    torch.testing.assert_close(patch_embedding(video, index, weight, positions), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["kernel", "reference"])
def test_lines_past_a_clips_height_read_as_minus_one(backend):
    draw = Draw(DEVICE, torch.float16)
    mel, weight, positions = draw.normal(2, 1, 1, 20, 32), draw.normal(16, 1, 16, 16), draw.normal(4, 16)
    filled = F.pad(mel, (0, 0, 0, 12), value=-1)
    filled[1, ..., 5:, :], mel[1, ..., 5:, :] = -1, torch.nan
    with use_backend(backend):
        ragged = patch_embedding(mel, torch.arange(8), weight, positions, torch.tensor([20, 5]))
        assert torch.equal(ragged, patch_embedding(filled, torch.arange(8), weight, positions))


def test_pixels_get_a_gradient_when_they_ask_for_one():
    video = torch.zeros(1, 1, 3, 16, 16, device=DEVICE, requires_grad=True)
    weight = torch.randn(16, 3, 16, 16, device=DEVICE)
    with use_backend("kernel"):
        patch_embedding(video, torch.tensor([0]), weight, weight.new_zeros(1, 16)).sum().backward()
    torch.testing.assert_close(video.grad[0, 0], weight.sum(0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"source": torch.zeros(1, 3, 32, 32)}, ValueError, "source must have shape"),
        ({"source": torch.zeros(1, 1, 3, 32, 32, dtype=torch.int16)}, TypeError, "source must have dtype"),
        ({"source": torch.zeros(1, 1, 3, 32, 40)}, ValueError, "do not tile"),
        ({"index": torch.tensor([4])}, ValueError, "outside the source"),
        ({"index": torch.tensor([-1])}, ValueError, "outside the source"),
        ({"positions": torch.zeros(3, 8)}, ValueError, r"positions must have shape \[4, 8\]"),
        ({"heights": torch.tensor([33])}, ValueError, "heights must lie within"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"source": torch.zeros(1, 1, 3, 32, 32), "index": torch.tensor([3])}
    good |= {"weight": torch.zeros(8, 3, 16, 16), "positions": torch.zeros(4, 8)}
    with pytest.raises(error, match=message):
        patch_embedding(**good | change)
