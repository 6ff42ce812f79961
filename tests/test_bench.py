"""The benchmarks' harness and baselines are right. Nothing here is timed."""

import json
from pathlib import Path

import pytest
import torch

from bench import report, step
from bench.baselines import Peer, authors_architecture
from bench.padded import pad_and_compile
from bench.workload import Workload
from tests.models.support import SMALL, random_yardstick
from tests.tasks.support import CPU, clips_of, task_of
from tvlt_fast.training.synthetic import full_batch

ROOT = Path(__file__).parents[1]


def test_the_workloads_have_their_stated_sizes():
    assert [sum(Workload(ragged=flag).mel_lengths) for flag in (False, True)] == [32_768, 19_200]


@pytest.mark.parametrize("more", [[], ["--encoder-only"]], ids=["pretraining", "fine-tuning"])
def test_the_steps_last_line_is_json(capsys, more):
    step.main(["--tiny", "--ragged", "--batch=2", "--frames=1", "--mel-frames=32", "--attention=flash", *more])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert {"samples_per_s", "peak_gib", "batch", "mel_frames"} <= result.keys()
    assert (result["batch"], result["mel_frames"], list(result["peers"])) == (2, 48, ["yardstick bf16 eager flash"])


def test_hugging_faces_model_takes_a_step():
    if not hasattr(pytest.importorskip("transformers", reason="transformers is not installed"), "TvltModel"):
        pytest.skip("transformers 5 has no TVLT")
    assert Peer("hugging-face", compiled=False).step(Workload(2, 1, 32, ragged=True, tiny=True), CPU)().isfinite()


def test_the_authors_architecture_computes_what_the_yardstick_does():
    plain, theirs = random_yardstick(), authors_architecture(**SMALL)
    theirs.load_state_dict(plain.state_dict())
    inputs = torch.randn(2, 1, 3, 224, 224), torch.randn(2, 1, 32, 128), torch.arange(16) < torch.tensor([[8], [16]])
    torch.testing.assert_close(theirs.match(*inputs), plain.match(*inputs))


@pytest.mark.parametrize("name", ["vatt-tiny", "merlot-tiny", "reserve-tiny"])
def test_the_padded_baseline_computes_what_the_packed_model_does(name):
    task = task_of(name)
    (losses,) = task.passes(full_batch(clips_of(name), 3, CPU))
    expected = losses()
    pad_and_compile(task.model, compiled=False)
    torch.testing.assert_close(losses(), expected, atol=1e-3, rtol=1e-4)


def test_the_results_page_is_drawn_from_the_committed_results(tmp_path):
    report.main(ROOT / "bench/results", tmp_path)
    assert (tmp_path / "results.md").read_text() == (ROOT / "docs/results.md").read_text()
