"""torch.compile, torch.export and ONNX take the whole model."""

import pytest
import torch

from tests.dropin.support import stirred
from tests.models.support import SMALL, random_clips
from tvlt_fast import Tvlt, TvltConfig

DYNAMIC = torch.export.Dim.DYNAMIC
SHAPES = {0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC}


@pytest.fixture
def model():
    torch.compiler.reset()
    return stirred(Tvlt(TvltConfig(**SMALL | {"outputs": 3, "decoder_depth": 0}))).eval()


def clips(lengths, frames=2):
    video, mel, _ = random_clips(lengths, frames)
    return video, mel, torch.tensor(lengths)


def test_one_graph_serves_any_lengths_with_eagers_gradients(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    video, mel, _ = clips([40, 40])
    parameters = list(model.encoder.parameters())
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in torch.tensor([[40, 7], [0, 20]]):
            got = compiled(video, mel, lengths)
            expected = model(video, mel, lengths)
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
            gradients = [torch.autograd.grad(logits.sum(), parameters) for logits in (got, expected)]
            torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("given", ["no lengths", "a list", "video alone", "a plan"])
def test_other_calls_compile_whole(model, given):
    video, mel, lengths = random_clips([40, 7], 1)
    arguments = {
        "no lengths": {"video": video / 127.5 - 1, "mel": mel},
        "a list": {"video": video, "mel": mel, "mel_lengths": lengths},
        "video alone": {"video": video},
        "a plan": {"plan": model.plan(video, mel, lengths)},
    }[given]
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(**arguments), model(**arguments))


def test_encode_compiles_whole(model):
    inputs = clips([40, 7], 1)
    got = torch.compile(model.encode, fullgraph=True, backend="eager")(*inputs, layers=[0])
    torch.testing.assert_close(got, model.encode(*inputs, layers=[0]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_only_pytorchs_ops_and_takes_other_sizes(model, strict):
    program = torch.export.export(model, clips([40, 7]), dynamic_shapes=SHAPES, strict=strict)
    assert "tvlt_kernels" not in program.graph_module.code
    for inputs in (clips([40, 7]), clips([0, 64, 33], 3), clips([900, 5], 8), clips([17], 1)):
        torch.testing.assert_close(program.module()(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_onnx_runtime_gives_the_same_logits_at_other_sizes(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    torch.onnx.export(model, clips([40, 7]), tmp_path / "model.onnx", dynamic_shapes=SHAPES)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for inputs in (clips([40, 7]), clips([0, 64, 33], 3), clips([10], 1)):
        feed = {name: tensor.numpy() for name, tensor in zip(("video", "mel", "mel_lengths"), inputs, strict=True)}
        torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*inputs), atol=1e-4, rtol=1e-4)
