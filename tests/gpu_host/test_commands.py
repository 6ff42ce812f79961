"""`doctor`, `tune`, `predict`, `Predictor` and `accelerate` on a GPU's host code."""

import dataclasses
import json
import os
from unittest import mock

import pytest
import torch
from torch import nn

import tvlt_fast
import tvlt_kernels as ops
from tests import null_gpu
from tests.train.support import cli, flags
from tvlt_fast.benchmark.workload import Workload

pytestmark = null_gpu.marks
both_architectures = pytest.mark.parametrize("sm", [86, 90])


def tune_and_see_the_doctor(folder):
    tuned = cli("tune", "pretrain-tiny").stdout
    toy = Workload(2, 1, 64, tiny=True)
    # A toy model and eager peers, as inductor would take minutes.
    with (
        mock.patch.object(Workload, "__init__", lambda self, _batch: vars(self).update(dataclasses.asdict(toy))),
        mock.patch.object(torch, "compile", lambda function, **_options: function),
    ):
        shown = cli("doctor", "--benchmark", "--out", folder / "report.json").stdout
    refused = cli("doctor", "--benchmark", "--out", folder / "report.json", status=1).output
    return tuned, shown, refused


@both_architectures
def test_tune_and_doctor_try_every_kernel_and_the_benchmark_is_saved(tmp_path, sm):
    tuned, shown, refused = null_gpu.call(tune_and_see_the_doctor, tmp_path, sm=sm, TORCH_HOME=tmp_path)
    assert "pretrain-tiny will use micro-batch" in tuned
    assert "FAILED" not in tuned + shown
    assert "pass --overwrite" in refused
    report = json.loads((tmp_path / "report.json").read_text())
    assert f"sm_{sm}" in report["versions"]["device"]
    scores = report["ops"][next(label for label in report["ops"] if label.startswith("attention-64-long-even"))][
        "scores"
    ]
    assert all(scores[name]["milliseconds"] for name in ("triton-two-pass", "flash", "cudnn"))
    assert report["step"]["failed_peers"] == {}
    assert [peer["speedup"] > 0 for peer in report["step"]["peers"].values()] == [True, True]


def infer(run, clips):
    """Return what the GPU saw in a later call of each interface, and the back ends."""

    def later_call(function):
        function()
        before = null_gpu.counts()
        function()
        return null_gpu.counts().since(before)

    rows = json.loads(cli("predict", run, clips, "--json", "--workers", 0).stdout)
    predictor = tvlt_fast.Predictor(tvlt_fast.Tvlt.from_pretrained(run).cuda())
    clip = tvlt_fast.load_clip(clips.parent / rows[0]["file"], num_frames=1)
    seen = {"Predictor": later_call(lambda: predictor(clip.frames, clip.waveform))}
    inference_labels = set(ops.backend_choices())

    layer = nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True, norm_first=True)
    model = tvlt_fast.accelerate(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).cuda())
    tokens = torch.zeros(8192, 1024, 64, device="cuda")  # a small batch would keep its own code

    def train():
        with torch.autocast("cuda", torch.bfloat16):
            out = model(tokens)
        out.sum().backward()

    seen["accelerate"] = later_call(train)
    seen["in all"] = null_gpu.counts()
    return len(rows), seen, inference_labels, os.getpid()


@both_architectures
def test_inference_runs_checked_kernels_and_tries_no_backward(clips, tmp_path, sm):
    run = tmp_path / "run"
    cli("train", "classify-tiny", *flags(data=clips, out=run, steps=1, batch=2, workers=0, device="cpu"))
    log = tmp_path / "kernels"
    rows, seen, labels, process = null_gpu.call(infer, run, clips, sm=sm, TORCH_HOME=tmp_path, NULL_GPU_KERNEL_LOG=log)
    assert rows == 32
    assert all("-inference" in label for label in labels if not label.startswith("log_mel"))
    assert null_gpu.unchecked_binaries(log, process) == set()
    assert (seen["Predictor"].graph_replays, seen["Predictor"].triton_launches) == (1, 0)
    assert seen["in all"].faults_in_capture == 0
    assert seen["accelerate"].triton_launches > 0
    assert seen["accelerate"].synchronisations == 0


def compile_a_first_use():
    def normed(x):
        return ops.add_layer_norm(x, None, None, vector, vector)[1]

    vector = torch.ones(32, device="cuda")
    x = torch.ones(4, 32, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        out = torch.compile(normed, fullgraph=True, backend="aot_eager")(x)
    out.sum().backward()
    return ops.backend_choices(), os.getpid()


def test_a_first_use_under_torch_compile_has_its_trial(tmp_path):
    choices, process = null_gpu.call(compile_a_first_use, TORCH_HOME=tmp_path, NULL_GPU_KERNEL_LOG=tmp_path / "kernels")
    assert [("inference" in label, choice.backend) for label, choice in choices.items()] == [(False, "triton")]
    assert null_gpu.unchecked_binaries(tmp_path / "kernels", process) == set()
