import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, assert_kernel_is_accurate, every_dtype, seeds, token_counts
from tvlt_kernels import add_layer_norm, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.add_layer_norm import OP, with_dropout


@every_dtype
@given(token_counts, st.sampled_from([24, 64, 100, 768]), st.integers(0, 2), st.booleans(), seeds)
@example(0, 64, 2, False, 0)
@example(33, 768, 0, True, 0)
def test_kernel_matches_reference(dtype, tokens, width, addends, scatter, seed):
    residual, branch, branch_bias, *others = OP.example(Draw(DEVICE, dtype, seed), (width,), tokens)
    arguments = residual, branch if addends else None, branch_bias if addends == 2 else None, *others
    assert_kernel_is_accurate(OP, (width,), arguments, scatter=scatter)


@every_dtype
def test_kernel_on_a_stream_in_the_same_dtype_with_a_large_mean(dtype):
    draw = Draw(DEVICE, dtype)
    residual = (draw.normal(40, 96) + 50).requires_grad_()
    arguments = residual, draw.leaf(40, 96), *(draw.leaf(96) for _ in range(3)), 1e-6, dtype, None, None
    assert_kernel_is_accurate(OP, (96,), arguments)


@every_dtype
@pytest.mark.parametrize("given", ["keep", "scale", "both"])
def test_kernel_with_dropout_and_stochastic_depth(dtype, given):
    draw = Draw(DEVICE, dtype)
    *plain, keep, scale = with_dropout(draw, OP.example(draw, (100,), 33))
    arguments = *plain, None if given == "scale" else keep, None if given == "keep" else scale
    assert_kernel_is_accurate(OP, (100,), arguments, scatter=True)


def test_dropout_scales_the_branch_and_its_bias_alone():
    residual, branch = torch.randn(2, 5, 8)
    branch_bias, weight, bias = torch.randn(3, 8)
    keep = torch.rand(5, 8) < 0.5
    stream, _ = add_layer_norm(residual, branch, branch_bias, weight, bias, keep=keep, scale=torch.arange(5.0))
    torch.testing.assert_close(stream, residual + (branch + branch_bias) * keep * torch.arange(5.0)[:, None])


@pytest.mark.parametrize("used", [0, 1])
def test_gradients_when_only_one_result_is_used(used):
    arguments = OP.example(Draw(DEVICE, torch.float32), (64,), 9)[:5]

    def gradients(backend):
        with use_backend(backend):
            loss = add_layer_norm(*arguments)[used].square().sum()
        return torch.autograd.grad(loss, arguments, materialize_grads=True)

    torch.testing.assert_close(gradients("kernel"), gradients("reference"), atol=1e-4, rtol=1e-4)


def test_stream_stays_wide_and_norm_follows_autocast():
    residual, branch, (branch_bias, weight, bias) = torch.randn(5, 8), torch.randn(5, 8), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        stream, normed = add_layer_norm(residual, branch, branch_bias, weight, bias)
    torch.testing.assert_close(stream, residual + branch + branch_bias)
    torch.testing.assert_close(normed, F.layer_norm(stream, (8,), weight, bias, 1e-6).bfloat16())


def test_bad_arguments_are_named():
    rows, vector = torch.zeros(5, 8), torch.zeros(8)
    with pytest.raises(ValueError, match=r"branch must have shape \[5, 8\], not \[4, 8\]"):
        add_layer_norm(rows, rows[1:], None, vector, vector)
    with pytest.raises(ValueError, match="branch_bias needs a branch"):
        add_layer_norm(rows, None, vector, vector, vector)
    with pytest.raises(ValueError, match="weight must be on device cpu"):
        add_layer_norm(rows, None, None, vector.to("meta"), vector)
