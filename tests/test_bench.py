"""The benchmarks' harness and baselines are right. Nothing here is timed."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import report, step
from bench.baselines import Peer, authors_architecture
from bench.card import __main__ as card
from bench.card.plan import TARGET_CASES, Job, jobs_of
from bench.card.record import Record
from bench.card.runner import Runner
from bench.card.targets import TARGETS
from bench.padded import pad_and_compile
from tests.models.support import SMALL, random_yardstick
from tests.tasks.support import CPU, clips_of, task_of
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.benchmark.yardstick import ATTENTION
from tvlt_fast.training.synthetic import full_batch
from tvlt_kernels.backend import tables
from tvlt_kernels.backend.survey import base_problems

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


def test_a_card_is_rehearsed_saved_resumed_and_reported(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under which pytest-benchmark times nothing
    rehearse = ["--tiny", f"--folder={tmp_path / 'cards'}", f"--copy-to={tmp_path / 'copy'}"]
    card.main([*rehearse, "check", "race", "--only=unmask"])
    card.main([*rehearse, "race", "targets", "--only=unmask"])
    assert capsys.readouterr().out.count("race unmask") == 1
    (table,) = (tmp_path / "cards/tables").glob("*.json")
    (tuned,) = json.loads(table.read_text())["configs"].values()
    assert tuned["triton"].keys() == {"forward", "backward"}
    assert len(list((tmp_path / "copy").iterdir())) == 3
    table.unlink()
    report.main(tmp_path / "cards", tmp_path)
    page = (tmp_path / "results.md").read_text()
    assert re.search(r"\| `unmask` \| the card's copy bandwidth \| 85% \| \d+% \|", page)
    assert "| step, full | the compiled yardstick on its fastest back end | 1.40x | not measured |" in page


def test_a_job_that_crashes_or_hangs_costs_only_itself_and_a_crashed_back_end_is_left_out(tmp_path):
    record = Record.open(CPU, {}, tmp_path, tmp_path)
    runner = Runner(record, tmp_path / "log", 10, record.save, 1, tmp_path)
    programs = {
        "check mlp:triton": "import os; os._exit(3)",
        "hangs": "import time; time.sleep(600)",
        "next": "import json, os; print(json.dumps(os.environ['TVLT_EXCLUDE']))",
    }
    runner.run(
        [
            Job(name, [sys.executable, "-c", code], minutes=0.01 if name == "hangs" else 5)
            for name, code in programs.items()
        ]
    )
    assert runner.failed == ["check mlp:triton", "hangs"]
    assert Record.open(CPU, {}, tmp_path, tmp_path).content["jobs"]["next"] == {"result": "mlp:triton"}
    assert Record.open(CPU, {"torch": "another"}, tmp_path, tmp_path).content["jobs"] == {}


def test_caches_are_filled_once_on_each_machine_and_only_while_they_are_needed(tmp_path):
    record = Record.open(CPU, {}, tmp_path, tmp_path)
    here, elsewhere = (Runner(record, tmp_path / "log", 10, record.save, 1, tmp_path / name) for name in "ab")
    command = [sys.executable, "-c", "print(1)"]
    fill = Job("compile", command, is_kept=False, serves="step")
    assert here.is_due(fill)
    here.run([fill])
    assert (here.is_due(fill), elsewhere.is_due(fill)) == (False, True)
    here.run([Job("step", command)])
    assert not elsewhere.is_due(fill)


def test_each_compiled_peer_is_for_a_job_that_exists():
    served = {job.serves for job in jobs_of("peers", CPU, tiny=False)}
    assert served == {job.name for job in jobs_of("targets", CPU, tiny=False) if job.name.startswith("step")}


def test_each_attention_back_end_of_a_peer_has_its_own_key_in_the_compilers_cache():
    keys = set()
    with torch.compiler.config.patch(cache_key_tag=""):
        for attention in ATTENTION:
            Peer(attention=attention).running(torch.sin, CPU)
            keys.add(torch.compiler.config.cache_key_tag)
    assert len(keys) == len(ATTENTION)


def test_a_target_is_the_worst_case_against_the_fastest_peer():
    times = {
        "a": {"tvlt-fast": 2, "tvlt-fast kernel": 1, "eager": 9, "SDPA cudnn": 3},
        "b": {"tvlt-fast": 2, "eager": 8},
    }
    rows = [
        {"group": f"attention: {group}, head 64, forward + backward", "contender": contender, "seconds": seconds}
        for group in times
        for contender, seconds in times[group].items()
    ]
    peers = {"flash": {"samples_per_s": 50, "peak_gib": 20}, "cudnn": {"samples_per_s": 80, "peak_gib": 40}}
    jobs = {
        "time attention": {"result": {"rows": rows}},
        "step ragged": {"result": {"samples_per_s": 100, "peak_gib": 10, "peers": peers}},
    }
    measured = {target.what: target.measure({"jobs": jobs}) for target in TARGETS}
    assert {what: value for what, value in measured.items() if value} == {
        "step, ragged": 1.25,
        "attention, head 64": 1.5,
    }


def test_each_of_a_cards_benchmark_jobs_selects_some_cases():
    listing = subprocess.check_output([sys.executable, "-m", "pytest", "bench", "--co", "-q"], cwd=ROOT, text=True)
    for stage, tiny in itertools.product(("targets", "more"), (False, True)):
        for job in jobs_of(stage, CPU, tiny):
            if job.name.startswith("time "):
                file, cases = job.command[-2:]
                chosen = [line for line in listing.splitlines() if line.startswith(file) and re.search(cases, line)]
                assert len(chosen) >= 2, job.name


def test_the_shipped_tables_name_only_configurations_that_exist():
    problems = base_problems(CPU, torch.bfloat16)
    tuned = [json.loads(path.read_bytes()) for path in tables.FOLDER.glob("*.json")]
    if not tuned:
        pytest.skip("no card has been measured yet")
    for table in tuned:
        for label, by_backend in table["configs"].items():
            op, problem = problems[label]
            for name, configs in by_backend.items():
                candidates = op.backend(name).candidates(problem.variant, table["architecture"])
                assert all(config in candidates[kernel] for kernel, config in configs.items()), label


def test_training_from_shards_is_stopped_and_carried_on():
    out = subprocess.check_output([sys.executable, "-m", "bench.train", "--tiny"], cwd=ROOT, text=True)
    result = json.loads(out.splitlines()[-1])
    assert 12 <= result["stopped_at"] < result["finished_at"] == 24


def test_a_card_can_be_measured_without_the_media_libraries():
    files = ["bench.card.__main__", "bench.card.work", "bench.step", "bench.conftest", "bench.test_siblings"]
    files += [f"bench.test_{name}" for name in TARGET_CASES]
    program = f"import sys; sys.modules.update(av=None, auditok=None, pillow_heif=None); import {', '.join(files)}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
