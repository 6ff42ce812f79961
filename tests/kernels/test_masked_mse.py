import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, assert_kernel_is_accurate, every_dtype, patch_variants, seeds, token_counts
from tvlt_kernels import masked_mse
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.masked_mse import OP


@every_dtype
@given(token_counts, patch_variants, st.booleans(), seeds)
@example(0, (3, 224, 16, 16, 1), False, 0)
@example(600, (1, 128, 16, 16, 4), True, 0)
@example(17, (3, 28, 7, 7, 1), False, 0)
def test_kernel_matches_reference(dtype, tokens, variant, scatter, seed):
    assert_kernel_is_accurate(OP, variant, OP.example(Draw(DEVICE, dtype, seed), variant, tokens), scatter=scatter)


def test_worked_example():
    source = torch.tensor([[0, 0, 255, 255, 0, 255]], dtype=torch.uint8).view(1, 1, 1, 1, 6)
    prediction = torch.tensor([[1.0, 0.0], [1.0, 1.0]])  # against [-1, 1] and [1, 1]
    assert masked_mse(prediction, source, torch.tensor([2, 1]), (1, 2)) == pytest.approx((4 + 1) / 2)


def test_prediction_must_have_a_row_for_each_patch():
    with pytest.raises(ValueError, match=r"prediction must have shape \[1, 768\]"):
        masked_mse(torch.zeros(2, 768), torch.zeros(1, 1, 3, 32, 32), torch.tensor([0]), (16, 16))
