import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, every_dot_dtype, seeds, token_counts
from tvlt_kernels import ACTIVATIONS, mlp, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.device_code.activations import activate
from tvlt_kernels.ops.mlp import OP

shapes = st.sampled_from([(32, 128), (48, 200), (64, 256), (20, 36)])


@every_dot_dtype
@pytest.mark.parametrize("backend", [backend.name for backend in OP.backends])
@given(token_counts, shapes, st.sampled_from(list(ACTIVATIONS)), st.booleans(), seeds)
@example(0, (32, 128), "gelu", False, 0)
@example(20, (32, 64), "relu", False, 0)  # whole parts of a tile lie past the last column
@example(129, (48, 200), "gelu", True, 0)
def test_kernel_matches_reference(backend, dtype, tokens, shape, activation, scatter, seed):
    variant = *shape, activation
    arguments = OP.example(Draw(DEVICE, dtype, seed), variant, tokens)
    assert_kernel_is_accurate(OP, variant, arguments, scatter=scatter, backend=backend)


@pytest.mark.skipif(HAS_GPU, reason="needs float32, which this kernel takes only under the interpreter")
def test_gelu_and_its_slope_are_the_erf_ones_over_the_whole_range():
    x = torch.linspace(-12, 12, 128 * 32).view(128, 32).requires_grad_()
    with use_backend("kernel"):
        out = mlp(x, torch.eye(32), torch.zeros(32), torch.eye(32))
    exact = F.gelu(x.double())
    torch.testing.assert_close(out, exact.float(), atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, exact)), atol=1e-6, rtol=0)


@triton.jit
def as_for_bfloat16(X, OUT, SLOPE, ACTIVATION: tl.constexpr):
    at = tl.arange(0, 4096)
    out, slope = activate(tl.load(X + at), ACTIVATION, tl.bfloat16)
    tl.store(OUT + at, out)
    tl.store(SLOPE + at, slope)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_formulas_for_bfloat16_hold_over_the_whole_range(activation):
    x = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([-1e4, -50, 50, 1e4])]).to(DEVICE)
    out, slope = torch.empty(2, 4096, device=DEVICE)
    as_for_bfloat16[(1,)](x, out, slope, activation)
    x = x.double().requires_grad_()
    exact = ACTIVATIONS[activation](x)
    hardware = 2**-11 * x.abs().clamp(1, 12) * HAS_GPU  # what PTX allows its tanh
    assert ((out - exact).abs() <= 3.6e-5 + hardware).all()
    assert ((slope - torch.autograd.grad(exact.sum(), x)[0]).abs() <= 1.1e-4 + 4 * hardware).all()


def test_inference_gives_the_training_result():
    arguments = OP.example(Draw(DEVICE, torch.float16), (32, 128, "gelu"), 20)
    with use_backend("kernel"):
        training = mlp(*arguments)
        with torch.inference_mode():
            assert torch.equal(mlp(*arguments), training)


def test_bad_arguments_are_named():
    x, up, bias, down, _ = OP.example(Draw("cpu", torch.float32), (8, 32, "gelu"), 3)
    with pytest.raises(ValueError, match=r"down_weight must have shape \[8, 32\]"):
        mlp(x, up, bias, down.T)
    with pytest.raises(TypeError, match="weights must have x's dtype"):
        mlp(x.half(), up, bias, down)
    with pytest.raises(ValueError, match="activation must be one of gelu, "):
        mlp(x, up, bias, down, "swish")


@pytest.mark.skipif(HAS_GPU, reason="on a GPU, compute-sanitizer does this")
def test_the_interpreter_reports_an_access_out_of_bounds():
    x, out, slope = torch.zeros(3, 4096)
    with pytest.raises(Exception, match="out of bounds"):
        as_for_bfloat16[(1,)](x, out[:-1], slope, "relu")
