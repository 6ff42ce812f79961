import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, assert_kernel_is_accurate, every_dtype, seeds
from tvlt_kernels import unmask
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.unmask import OP


@every_dtype
@given(st.integers(0, 9), st.integers(1, 6), st.floats(0, 1), st.sampled_from([24, 512, 520]), st.booleans(), seeds)
@example(5, 3, 0.0, 24, False, 0)
@example(9, 3, 1.0, 520, True, 0)
def test_kernel_matches_reference(dtype, clips, slots, kept_share, width, scatter, seed):
    draw = Draw(DEVICE, dtype, seed)
    tokens = clips * slots * 3 // 4
    kept, rows = round(tokens * kept_share), draw.permutation(clips * slots).view(clips, slots)
    sources, targets = (kept - 1 - rows).clamp(min=-1), rows.where(rows < tokens, -1)
    tables = (draw.leaf(slots, width, dtype=torch.float32) for _ in range(2))
    assert_kernel_is_accurate(
        OP, (width,), (draw.leaf(kept, width), *tables, sources, targets, tokens), scatter=scatter
    )


TABLES = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [20.0]]), torch.tensor([[100.0], [200.0]])


def test_worked_example():
    out = unmask(*TABLES, torch.tensor([[1, -1], [0, -1]]), torch.tensor([[2, 0], [1, -1]]), 3)
    assert out.flatten().tolist() == [220, 101, 102]


@pytest.mark.parametrize(
    ("sources", "targets", "message"),
    [
        ([[1, -1], [1, -1]], [[2, 0], [1, -1]], "each row of kept once"),
        ([[1, -1], [0, -1]], [[3, 0], [1, -1]], "each row of the result once"),
        ([[1, -1], [0, -1]], [[2, -1], [1, -1]], "each row of the result once"),
        ([[1, -1], [-1, 0]], [[2, 0], [1, -1]], "needs a target"),
    ],
)
def test_a_plan_that_loses_or_repeats_a_row_is_refused(sources, targets, message):
    with pytest.raises(ValueError, match=message):
        unmask(*TABLES, torch.tensor(sources), torch.tensor(targets), 3)
