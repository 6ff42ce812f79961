"""A GPU whose kernels do nothing, on which the CUDA host code runs anywhere. See docs/reference/null-gpu.md."""

import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from . import build

ROOT = Path(__file__).parents[2]
MEMORY_MIB = {75: 15_100, 80: 81_000, 86: 48_600, 89: 24_200, 90: 81_000, 100: 182_000, 120: 32_100}
CALL = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(function(*arguments)))
"""

# For a test module's `pytestmark`.
marks = [pytest.mark.slow, pytest.mark.skipif(build.obstacle() is not None, reason=str(build.obstacle()))]


class Counts(NamedTuple):
    launches: int
    triton_launches: int
    synchronisations: int
    pageable_copies: int
    faults_in_capture: int
    graph_replays: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts() -> Counts:
    """What the null GPU has seen so far in this process, which must be running on it."""
    return Counts(*(ctypes.c_long * len(Counts._fields)).in_dll(ctypes.CDLL(None), "null_gpu_counts"))


def environment(sm: int = 86, **variables: object) -> dict[str, str]:
    """The environment of a process on the null GPU. `variables` are added to it."""
    library = build.library()
    paths = Path(__file__).with_name("startup"), ROOT, ROOT / "kernels", os.environ.get("PYTHONPATH")
    defaults = {"NULL_GPU_MIB": MEMORY_MIB[sm], "NULL_GPU_COUNT": 1}
    own = {
        "NULL_GPU_SM": sm,
        "LD_PRELOAD": library,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TRITON_INTERPRET": 0,
        "TRITON_LIBCUDA_PATH": library.parent,
        "TRITON_CACHE_DIR": build.folder() / "triton",
        "TORCH_HOME": library.parent / "torch",  # its trials must never be taken for a real GPU's
    }
    return {name: str(value) for name, value in (defaults | dict(os.environ) | own | variables).items()}


def python(*arguments: object, sm: int = 86, status: int = 0, **variables: object) -> subprocess.CompletedProcess[str]:
    """Run Python with these arguments on the null GPU, and check its exit status."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment(sm, **variables), capture_output=True, text=True)
    assert result.returncode == status, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def call(function: Callable[..., Any], *arguments: object, sm: int = 86, **variables: object) -> Any:
    """Call a module-level function in a new process on the null GPU, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "call.pickle")
        path.write_bytes(pickle.dumps((function, arguments)))
        python("-c", CALL, path, sm=sm, status=0, **variables)
        return pickle.loads(path.read_bytes())


def unchecked_binaries(log: Path, process: int) -> set[str]:
    """The Triton binaries in a NULL_GPU_KERNEL_LOG that `process` loaded, and that none of its trials did."""
    loads = [line.split(maxsplit=1) for line in log.read_text().splitlines()]
    own = {binary for loader, binary in loads if int(loader) == process}
    assert own, "the process ran no Triton kernel"
    return own - {binary for loader, binary in loads if int(loader) != process}
