import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from click.testing import CliRunner

from tvlt_fast.cli import main

PRELOADED = ["tvlt_fast.cli.train", "tvlt_fast.cli.eval", "torch._dynamo", "torch.utils.tensorboard"]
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


class Forked:
    """The command line in a process and a session of its own, like `start`, but without importing torch again."""

    def __init__(self, arguments, prepare=None, **variables):
        """`prepare` is a module-level function that the process calls first, and `variables` join its environment."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        environment = dict(os.environ) | {name: str(value) for name, value in variables.items()}
        details = list(map(str, arguments)), prepare, environment, Path(self._folder.name)
        self._process = context.Process(target=_run_forked, args=details)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        self._process.kill()
        with self._folder as folder:
            return tuple(Path(folder, name).read_text() for name in ("out", "messages"))


def _run_forked(arguments, prepare, environment, folder):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in (1, "out"), (2, "messages"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    main(arguments)


def fork_ranks(*arguments_by_rank, prepare=None):
    """A job whose ranks get the variables that torchrun would give them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    job = {"WORLD_SIZE": len(arguments_by_rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [Forked(arguments, prepare, RANK=rank, **job) for rank, arguments in enumerate(arguments_by_rank)]


def on_two_ranks(arguments, prepare=None, status=0):
    """Return each rank's output and messages."""
    return [finish(rank, status) for rank in fork_ranks(arguments, arguments, prepare=prepare)]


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
        time.sleep(0.005)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
