"""torch.compile, torch.export and ONNX take the whole model."""

import pytest
import torch

from tests.dropin.support import stirred
from tests.models.support import SMALL, random_clips
from tvlt_fast import Tvlt, TvltConfig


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


def test_an_export_of_fixed_sizes_takes_other_lengths(model):
    video, mel, lengths = clips([40, 7])
    program = torch.export.export(model, (video, mel, lengths)).module()
    others = torch.tensor([0, 33])
    torch.testing.assert_close(program(video, mel, others), model(video, mel, others), atol=1e-4, rtol=1e-4)
