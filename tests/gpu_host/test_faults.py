"""A kernel that crashes or hangs, a busy GPU or a missing compiler costs a user no run, and spoils no later one."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint

import tvlt_kernels as ops
from tests import null_gpu
from tests.train.support import metrics, train_arguments, wait_until

pytestmark = null_gpu.marks


def train_command(clips, run):
    return "-m", "tvlt_fast", *train_arguments(clips, run, steps=2, device="cuda")


def attend(for_cls=False):
    """Use attention three times, and return its choice and the log's records."""
    records = []
    logging.getLogger("tvlt_kernels").setLevel(logging.INFO)
    logging.getLogger("tvlt_kernels").addFilter(lambda record: records.append((record.levelname, record.getMessage())))
    qkv = torch.zeros(9, 3, 1, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    bounds = ops.cumulative_lengths([4, 5], "cuda")
    for _call in range(3):
        if for_cls:
            out = ops.subset_attention(qkv[:2, 0], ops.cumulative_lengths([1, 1], "cuda"), 1, qkv[:, 1:], bounds, 5)
        else:
            out = ops.attention(qkv, bounds, 5)
        out.sum().backward()
    (choice,) = ops.backend_choices().values()
    return choice, records


def saved_outcomes(home):
    return [path.stem for path in home.glob("tvlt_kernels/*/*/*.json")]


def test_a_run_goes_on_past_a_kernel_that_crashes_and_remembers_it(clips, tmp_path):
    variables = {"NULL_GPU_CRASH": "attention_key_gradient", "TORCH_HOME": tmp_path}
    first = null_gpu.python(*train_command(clips, tmp_path / "first"), **variables).stderr
    second = null_gpu.python(*train_command(clips, tmp_path / "second"), **variables).stderr
    for said in first, second:
        assert "runs on flash" in said
        assert "triton failed its check: it crashed: CUDA error: an illegal memory access" in said
        assert "triton-two-pass failed its check: it crashed" in said
        assert "mlp-32-128-gelu-bfloat16 runs on triton" in said
        assert "Traceback" not in said
    assert "Compiling, checking" in first
    assert "Compiling, checking" not in second
    assert metrics(tmp_path / "second")[-1]["step"] == 2


def test_a_hang_is_that_kernels_fault_and_a_waiting_process_gets_the_outcome(tmp_path):
    variables = {"NULL_GPU_HANG": "attention_finish", "TVLT_TRIAL_SECONDS": 10, "TORCH_HOME": tmp_path}
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: null_gpu.call(attend, **variables), range(2)))
    for choice, records in results:
        assert choice.backend == "triton-two-pass"
        assert choice.scores["triton"].fault == "it did not end within 10 s"
        assert [level for level, text in records if " runs on " in text] == ["WARNING"]
    assert sum("Compiling" in text for _choice, records in results for _level, text in records) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_a_run_whose_trial_hangs(clips, tmp_path, number):
    log = tmp_path / "kernels"
    log.touch()
    variables = {"NULL_GPU_HANG": "patch_embedding", "TVLT_TRIAL_SECONDS": 3000, "NULL_GPU_KERNEL_LOG": log}
    command = [sys.executable, *train_command(clips, tmp_path / "run")]
    environment = null_gpu.environment(TORCH_HOME=tmp_path, **variables)
    process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: log.read_text().endswith("\n"), process)
    time.sleep(0.5)
    process.send_signal(number)
    assert f"Stopped by {number.name}" in process.communicate(timeout=60)[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text().split()[0]), 0)
    assert not any("patch_embedding" in name for name in saved_outcomes(tmp_path))


def test_a_trial_on_a_busy_gpu_is_not_saved_and_doctor_fails(tmp_path):
    kernels = ",".join(f"{name}:triton" for name in ("attention", "mlp"))  # which take long to compile
    variables = {"NULL_GPU_MIB": 900, "TORCH_HOME": tmp_path, "TVLT_EXCLUDE": f"{kernels},attention:triton-two-pass"}
    result = null_gpu.python("-m", "tvlt_fast", "doctor", "--json", status=1, **variables)
    assert "trials could not run in full, and were not saved: too little GPU memory was free" in result.stderr
    choices = json.loads(result.stdout)["ops"]
    shortfalls = {label: choice["shortfall"] for label, choice in choices.items() if choice["shortfall"]}
    assert any("so it was timed on" in shortfall for shortfall in shortfalls.values())
    assert any(shortfall.endswith("free for the trial") for shortfall in shortfalls.values())
    assert saved_outcomes(tmp_path)
    assert not shortfalls.keys() & set(saved_outcomes(tmp_path))


@pytest.mark.parametrize(("excluded", "backend"), [("", "flash"), ("attention:flash", "reference")])
def test_without_memory_for_a_trial_a_library_runs_unless_it_is_excluded(tmp_path, excluded, backend):
    choice, records = null_gpu.call(attend, NULL_GPU_MIB=430, TORCH_HOME=tmp_path, TVLT_EXCLUDE=excluded)
    assert choice.backend == backend
    assert records[-1][0] == "WARNING"
    assert "run `tvlt-fast doctor`" in records[-1][1]
    assert not saved_outcomes(tmp_path)


def test_without_a_c_compiler_flash_runs_and_with_one_there_is_a_new_trial(tmp_path):
    without = {"CC": "no-such-compiler", "TRITON_CACHE_DIR": tmp_path / "triton"}
    choice, _records = null_gpu.call(attend, True, TORCH_HOME=tmp_path, **without)
    assert (choice.backend, choice.shortfall) == ("flash", None)
    assert "triton cannot run: Triton needs a C compiler" in choice.reason
    assert null_gpu.call(attend, True, TORCH_HOME=tmp_path)[0].route == "kernel"


def first_uses_under_the_callers_modes():
    def normed(x):
        return ops.add_layer_norm(x, None, None, vector, vector)[1]

    vector = torch.ones(32, device="cuda")
    x = torch.ones(4, 32, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        with torch.inference_mode():
            normed(x)
        # With reentrant checkpointing, the first use with gradients is inside a backward, on autograd's thread.
        out = torch.utils.checkpoint.checkpoint(normed, x, use_reentrant=True)
    out.sum().backward()
    return ops.backend_choices()


def test_a_trial_is_free_of_its_callers_modes_and_threads(tmp_path):
    choices = null_gpu.call(first_uses_under_the_callers_modes, TORCH_HOME=tmp_path)
    assert [("inference" in label, choice.backend) for label, choice in choices.items()] == [
        (True, "triton"),
        (False, "triton"),
    ]
