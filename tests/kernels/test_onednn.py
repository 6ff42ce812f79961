import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import tvlt_kernels as ops
from tests.kernels.support import seeds, strided
from tvlt_kernels import onednn
from tvlt_kernels.backend.op import Draw

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
sizes = st.sampled_from([1, 5, 64, 130])


@pytest.fixture(scope="module", autouse=True)
def always_chosen():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "BEATS_MKL", True)
        patch.setattr(onednn, "MIN_MULTIPLICATIONS", 1)
        yield


@given(seeds, sizes, sizes, sizes, st.booleans(), st.sampled_from([torch.clone, strided]))
def test_outputs_and_two_orders_of_gradients_are_torchs(seed, tokens, inputs, outputs, has_bias, laid_out):
    draw = Draw("cpu", torch.float32, seed)
    shapes = [(tokens, inputs), (outputs, inputs), (outputs,)][: 2 + has_bias]
    tensors = [draw.normal(*shape, scale=0.3) for shape in shapes]

    def results(linear, dtype):
        leaves = [laid_out(tensor.to(dtype)).detach().requires_grad_() for tensor in tensors]
        out = linear(*leaves)
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return out, *first, *torch.autograd.grad(sum(each.square().mean() for each in first), leaves)

    got = results(ops.linear, torch.float32)
    assert isinstance(got[0].grad_fn, onednn._Linear._backward_cls)
    torch.testing.assert_close(got, results(F.linear, torch.float64), rtol=1e-4, atol=1e-4, check_dtype=False)


def test_transforms_and_flop_counters_get_the_usual_op():
    x, weight = Draw("cpu", torch.float32).normal(2, 8, 8)
    with FlopCounterMode(display=False) as counter:
        ops.linear(x, weight)
    assert counter.get_total_flops() == 2 * 8**3
    gradient = torch.func.grad(lambda x: ops.linear(x, weight).sum())(x)
    torch.testing.assert_close(gradient, weight.sum(0).expand(8, 8))
