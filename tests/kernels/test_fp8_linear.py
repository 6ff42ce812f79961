import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, needs_fp8, seeds, token_counts
from tvlt_kernels import fp8_linear
from tvlt_kernels.backend.measure import forward_and_backward
from tvlt_kernels.backend.op import Draw


@needs_fp8
@given(token_counts, st.sampled_from([1e-6, 1.0, 1e4]), seeds)
def test_error_is_that_of_rounding_to_8_bits_at_any_scale(tokens, scale, seed):
    draw = Draw(DEVICE, torch.bfloat16, seed)
    arguments = draw.leaf(tokens, 64, scale=scale), draw.leaf(48, 64, scale=0.1), draw.leaf(48, scale=0.1 * scale)
    d_out = [draw.normal(tokens, 48, scale=1e-7)]
    exact = forward_and_backward(F.linear, tuple(each.double() for each in arguments), d_out)
    # Rounding errs by at most 2^-4 in E4M3 and 2^-3 in E5M2; the bias's gradient is not rounded.
    bounds = 2**-4, 2**-3, 2**-3, 2**-8
    for got, expected, bound in zip(forward_and_backward(fp8_linear, arguments, d_out), exact, bounds, strict=True):
        assert (got - expected).norm() <= bound * expected.norm()


@needs_fp8
def test_zeros_stay_zero_and_nan_is_not_hidden():
    x, weight = torch.zeros(3, 16, device=DEVICE).bfloat16(), torch.ones(16, 16, device=DEVICE)
    assert not fp8_linear(x, weight).any()
    x[0, 0] = torch.nan
    assert fp8_linear(x, weight)[0].isnan().all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"multiples of 16, not \[20, 16\]"):
        fp8_linear(torch.zeros(3, 16).half(), torch.zeros(20, 16))
    with pytest.raises(TypeError, match="half-precision input or autocast"):
        fp8_linear(torch.zeros(3, 16), torch.zeros(16, 16))
