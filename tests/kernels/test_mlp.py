import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, every_dot_dtype, seeds, token_counts
from tvlt_kernels import mlp, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.mlp import OP


@every_dot_dtype
@given(token_counts, st.sampled_from([(32, 128), (48, 200), (64, 256)]), st.booleans(), seeds)
@example(0, (32, 128), False, 0)
@example(129, (48, 200), True, 0)
def test_kernel_matches_reference(dtype, tokens, variant, scatter, seed):
    assert_kernel_is_accurate(OP, variant, OP.example(Draw(DEVICE, dtype, seed), variant, tokens), scatter=scatter)


@pytest.mark.skipif(HAS_GPU, reason="needs float32, which this kernel takes only under the interpreter")
def test_gelu_and_its_slope_are_the_erf_ones_over_the_whole_range():
    x = torch.linspace(-12, 12, 128 * 32).view(128, 32).requires_grad_()
    with use_backend("kernel"):
        out = mlp(x, torch.eye(32), torch.zeros(32), torch.eye(32))
    exact = F.gelu(x.double())
    torch.testing.assert_close(out, exact.float(), atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, exact)), atol=1e-6, rtol=0)


def test_inference_gives_the_training_result():
    arguments = OP.example(Draw(DEVICE, torch.float16), (32, 128), 20)
    with use_backend("kernel"):
        training = mlp(*arguments)
        with torch.inference_mode():
            assert torch.equal(mlp(*arguments), training)


def test_bad_arguments_are_named():
    x, up, bias, down = OP.example(Draw("cpu", torch.float32), (8, 32), 3)
    with pytest.raises(ValueError, match=r"down_weight must have shape \[8, 32\]"):
        mlp(x, up, bias, down.T)
    with pytest.raises(TypeError, match="weights must have x's dtype"):
        mlp(x.half(), up, bias, down)
