import json
import subprocess
import sys
import time

from click.testing import CliRunner

from tvlt_fast.cli import main

# Smaller still than the tiny recipe, for tests that start many runs.
QUICK = {
    "width": 32,
    "depth": 1,
    "heads": 1,
    "num_frames": 1,
    "window_samples": 16_000,
    "batch": 6,
    "audio_patch": "16x16",
    "device": "cpu",
}


def flags(**fields):
    return [part for name, value in fields.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def train_arguments(data, run, **fields):
    return ["train", "pretrain-tiny", *flags(data=data, out=run, **QUICK | {"workers": 0} | fields)]


def cli(*arguments, status=0):
    """In this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start(arguments, ranks=1, program=("-m", "tvlt_fast")):
    """In processes of their own, and in a session of their own, so that a test can signal them all."""
    launcher = f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}".split()
    command = [sys.executable, *(launcher if ranks > 1 else []), *map(str, (*program, *arguments))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def finish(process, status=0):
    out, messages = process.communicate(timeout=240)
    assert process.returncode == status, messages
    return out, messages


def metrics(run, name="metrics.jsonl"):
    path = run / name
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(run):
    return [(row["step"], row["loss"], row.get("validation_loss", 0.0)) for row in metrics(run)]


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
