"""The ops as PyTorch sees them: opcheck, torch.compile, CUDA graphs, streams and devices."""

import json
import subprocess
import sys

import pytest
import torch

import tvlt_kernels
from tests.kernels.support import DEVICE, HAS_GPU, needs_gpu
from tvlt_kernels.backend.measure import draw_output_gradients, forward_and_backward
from tvlt_kernels.backend.op import OPS, Draw

SMALL = {
    "add_layer_norm": (64,),
    "add_layer_norm_folded": (32,),
    "attention": (32, "short", "ragged"),
    "log_mel": (),
    "masked_mse": (1, 128, 16, 16, 4),
    "mlp": (32, 128, "gelu"),
    "patch_embedding": (3, 32, 16, 16, 1, 32),
    "unmask": (32,),
}
# From the example's arguments, which are the reference's, to the public function's.
PUBLIC = {
    "add_layer_norm": lambda *arguments: tvlt_kernels.add_layer_norm(*arguments[:6]),
    "attention": lambda qkv, _q, bounds, _b, longest, *_: tvlt_kernels.attention(qkv, bounds, longest),
    "add_layer_norm_folded": lambda *arguments: normed_linear(*arguments[:7]),
    "log_mel": lambda *arguments: tvlt_kernels.log_mel(*arguments)[0],
    "masked_mse": lambda guess, source, index, heights, size: tvlt_kernels.masked_mse(
        guess, source, index, size, heights
    ),
    "mlp": tvlt_kernels.mlp,
    "patch_embedding": lambda source, index, heights, *tables: tvlt_kernels.patch_embedding(
        source, index, *tables, heights
    ),
    "unmask": tvlt_kernels.unmask,
}
every_op = pytest.mark.parametrize("name", sorted(OPS.keys() - {"weight_gradient", "norm_gradient"}))  # not public


def normed_linear(*arguments):
    with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
        stream, *operands = tvlt_kernels.add_layer_norm_folded(*arguments)
        return stream, tvlt_kernels.linear(*operands)


def example(name, tokens=36, device=DEVICE, seed=0):
    dtype = OPS[name].dtype or (torch.float16 if HAS_GPU else torch.float32)
    return OPS[name].example(Draw(device, dtype, seed), SMALL[name], tokens)


def assert_same(got, expected):
    tolerance = 1e-2 if HAS_GPU else 1e-4
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, check_device=False)


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) if name == "log_mel" else name for name in SMALL])
def test_opcheck(name):
    arguments = example(name)
    configs = json.dumps(OPS[name].backends[0].default_configs(SMALL[name], 86))
    if name == "add_layer_norm_folded":
        name = "fold_norm"
        arguments = *arguments[5:7], *arguments[3:5], arguments[8]
    elif name == "log_mel":
        arguments = *arguments[:2], False
    else:
        arguments = (*arguments, True, configs) if name == "mlp" else (*arguments, configs)
    report = torch.library.opcheck(getattr(torch.ops.tvlt_kernels, name), arguments)
    assert set(report.values()) == {"SUCCESS"}


@every_op
@pytest.mark.parametrize("backend", ["kernel", "auto"])
def test_compiles_to_one_graph(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(PUBLIC[name], fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    with tvlt_kernels.use_backend(backend):
        for tokens in (36, 44):  # the second size makes the shapes symbolic
            arguments = example(name, tokens)
            d_outputs = draw_output_gradients(PUBLIC[name], arguments)
            assert_same(*(forward_and_backward(each, arguments, d_outputs) for each in (compiled, PUBLIC[name])))


@needs_gpu
@every_op
def test_replays_in_a_cuda_graph_captured_on_a_side_stream(name):
    arguments, graph, stream = example(name), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with tvlt_kernels.use_backend("kernel"):
        with torch.cuda.stream(stream):
            d_outputs = draw_output_gradients(PUBLIC[name], arguments)
            forward_and_backward(PUBLIC[name], arguments, d_outputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = forward_and_backward(PUBLIC[name], arguments, d_outputs)
        fresh = example(name, seed=1)
        for old, new in zip(arguments, fresh, strict=True):
            if isinstance(old, torch.Tensor):
                old.detach().copy_(new.detach())
        graph.replay()
        assert_same(captured, forward_and_backward(PUBLIC[name], fresh, d_outputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_runs_on_the_tensors_device_not_the_current_one(name):
    arguments = example(name, device="cuda:1")
    with tvlt_kernels.use_backend("kernel"):
        got = PUBLIC[name](*arguments)
    assert torch.cuda.current_device() == 0
    with tvlt_kernels.use_backend("reference"):
        assert_same(got, PUBLIC[name](*arguments))


def test_a_second_derivative_of_a_kernel_is_an_error_not_a_zero():
    arguments = example("mlp")
    with tvlt_kernels.use_backend("kernel"):
        (gradient,) = torch.autograd.grad(tvlt_kernels.mlp(*arguments).square().sum(), arguments[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


def test_importing_the_ops_does_not_import_the_compiler():
    program = f"import sys; sys.path[:0] = {sys.path!r}; import tvlt_kernels; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
