"""`fused_gradient_accumulation` gives the gradients that autograd does."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, every_dot_dtype
from tvlt_fast.models.packing import plan_stack
from tvlt_fast.models.transformer import BlockOptions, Transformer
from tvlt_kernels import fused_gradient_accumulation, linear, use_backend
from tvlt_kernels.backend.op import OPS, Draw
from tvlt_kernels.device_code import fold_norm

LENGTHS = torch.tensor([20, 3])
HALF = torch.float16


def stack(**style):
    model = Transformer(32, 2, 1, BlockOptions(**style)).to(DEVICE)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def gradients(model, backend, dtype, scope, steps=1):
    """Of two micro-batches a step, the second of which reads only some tokens. Steps add up, as nothing is zeroed."""
    model = copy.deepcopy(model)
    draw = Draw(DEVICE, torch.float32)
    for _step in range(steps):
        with use_backend(backend), scope():
            for wanted in (None, torch.arange(23) % 2 == 0):
                with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
                    out = model(draw.normal(23, 32), plan_stack(LENGTHS, DEVICE, wanted))
                (out * draw.normal(*out.shape)).sum().backward()
        for parameter in model.parameters():
            parameter.data *= 1.1  # an update that does not count as a change, like a fused optimiser's
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def distance(got, expected):
    assert [name for name in got if got[name] is None] == [name for name in expected if expected[name] is None]
    names = [name for name in expected if expected[name] is not None]
    return max(float((got[name] - expected[name]).norm() / expected[name].norm()) for name in names)


@pytest.mark.parametrize("backend", ["kernel", "reference"])
@pytest.mark.parametrize("case", ["plain", "recompute", "frozen norm", "frozen weight", "no biases"])
def test_gradients_match_autograds_over_two_steps(backend, case):
    model = stack(input_biases=False, output_biases=False, rms_norm=True) if case == "no biases" else stack()
    model.activation_checkpointing = case == "recompute"
    model.blocks[0].mlp_norm.weight.requires_grad_(case != "frozen norm")
    model.blocks[0].qkv.weight.requires_grad_(case != "frozen weight")
    model.blocks[0].down.weight.requires_grad_(case != "frozen weight")
    exact = gradients(model, "reference", None, contextlib.nullcontext, steps=2)
    allowed = 2 * distance(gradients(model, "reference", HALF, contextlib.nullcontext, steps=2), exact)
    assert distance(gradients(model, backend, HALF, fused_gradient_accumulation, steps=2), exact) <= allowed


@pytest.mark.skipif(HAS_GPU, reason="needs float32, which the kernels take only under the interpreter")
def test_in_float32_the_gradients_are_the_same_but_for_rounding():
    model = stack()
    exact = gradients(model, "reference", None, contextlib.nullcontext)
    assert distance(gradients(model, "kernel", None, fused_gradient_accumulation), exact) < 1e-5


def test_each_norm_is_folded_once_a_step():
    with mock.patch.object(fold_norm, "fold_norm", wraps=fold_norm.fold_norm) as fold:
        gradients(stack(), "kernel", HALF, fused_gradient_accumulation)
    assert fold.call_count == 4


def test_small_gradients_are_not_lost_beside_a_large_one():
    weight = torch.nn.Parameter(torch.ones(16, 16, device=DEVICE))
    x = torch.ones(1, 16, device=DEVICE)
    with use_backend("kernel"), fused_gradient_accumulation():
        for scale in [1024, *[1] * 8]:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                out = linear(x, weight)
            (scale * out).sum().backward()
    assert weight.grad.unique().tolist() == [1032]


@every_dot_dtype
def test_the_gemm_that_accumulates_matches_its_reference(dtype):
    op = OPS["weight_gradient"]
    assert_kernel_is_accurate(op, (), op.example(Draw(DEVICE, dtype), (), 40))


def test_it_does_not_nest_and_ends_with_an_error():
    with pytest.raises(RuntimeError, match="does not nest"), fused_gradient_accumulation():
        fused_gradient_accumulation().__enter__()
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.autocast("cpu"):
        assert torch.autograd.grad(linear(torch.ones(1, 2), weight).sum(), weight)[0].eq(1).all()
