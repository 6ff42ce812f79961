import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, every_dot_dtype, seeds, token_counts
from tvlt_kernels import add_layer_norm_folded, linear, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.add_layer_norm_folded import OP


@pytest.mark.skipif(HAS_GPU, reason="needs float32, which this kernel takes only under the interpreter")
@given(token_counts, st.sampled_from([24, 64, 300]), st.integers(0, 2), st.booleans(), st.booleans(), seeds)
@example(0, 64, 2, True, False, 0)
@example(33, 300, 0, False, True, 0)
def test_kernel_matches_reference_on_any_shape(tokens, width, addends, has_bias, scatter, seed):
    dtype = torch.float32
    residual, branch, branch_bias, *weights, bias, eps, _, _, _ = OP.example(
        Draw(DEVICE, dtype, seed), (width,), tokens
    )
    added = residual, branch if addends else None, branch_bias if addends == 2 else None
    arguments = *added, *weights, bias if has_bias else None, eps, dtype, None, None
    assert_kernel_is_accurate(OP, (width,), arguments, scatter=scatter)


@every_dot_dtype
@pytest.mark.parametrize("smallest", [1, 1e-6, 0])
def test_kernel_matches_reference_however_small_the_norms_weights(dtype, smallest):
    """It rounds in other places than PyTorch does, so comparing the two largest errors takes many values."""
    arguments = OP.example(Draw(DEVICE, dtype), (300,), 129)
    with torch.no_grad():
        arguments[3][::4] = smallest
    assert_kernel_is_accurate(OP, (300,), arguments)


@every_dot_dtype
def test_kernel_with_dropout(dtype):
    (arguments,) = OP.hard_examples(Draw(DEVICE, dtype), (128,))
    assert_kernel_is_accurate(OP, (128,), arguments)


def test_training_keeps_no_float32_row_and_inference_folds_nothing():
    arguments = OP.example(Draw(DEVICE, torch.float16), (64,), 50)[:8]
    saved = []
    with use_backend("kernel"), torch.autocast(DEVICE.type, torch.float16):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
            stream, *operands = add_layer_norm_folded(*arguments)
            trained = linear(*operands)
        with torch.no_grad():
            folded = add_layer_norm_folded(*arguments)
    rows = [tensor for tensor in saved if tensor.shape == (50, 64)]
    assert {(tensor.dtype, tensor.data_ptr()) for tensor in rows} == {(torch.float16, operands[0].data_ptr())}
    assert folded.weight is arguments[5]
    expected = F.linear(F.layer_norm(stream, (64,), *arguments[3:5], 1e-6), *arguments[5:7])
    torch.testing.assert_close(trained.float(), expected, atol=0.02, rtol=0)


def test_bad_arguments_are_named():
    *norm, weight, bias = OP.example(Draw("cpu", torch.float32), (8,), 3)[:7]
    with pytest.raises(ValueError, match=r"the linear layer's weight must have shape \[outputs, 8\]"):
        add_layer_norm_folded(*norm, weight.T, bias)
    with pytest.raises(ValueError, match=r"the linear layer's bias must have shape \[24\]"):
        add_layer_norm_folded(*norm, weight, bias[1:])
