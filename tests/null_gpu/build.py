"""Compiles driver.cpp into a library that is loaded in place of NVIDIA's."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock
import torch
import triton

SOURCE = Path(__file__).with_name("driver.cpp")
TORCH = Path(torch.__file__).parent
# The runtime's headers come with torch's wheels, and those that they include from crt/ with Triton's.
HEADERS = TORCH.parent / "nvidia/cu13/include", Path(triton.__file__).parent / "backends/nvidia/include"
TORCH_LIBRARIES = "torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc"
USED_BY_TRITON = (
    "cuInit cuCtxGetLimit cuCtxSetLimit cuOccupancyMaxActiveClusters cuTensorMapEncodeIm2col cuPointerGetAttributes"
)
REPLACED = re.compile(r"cuda[A-Z]|cu[A-Z]|cublas|cufft|cudnn(Backend|Set|Destroy)")
KEPT = re.compile(r"GetError(String|Name)|cuFile|GetVersion")


def obstacle() -> str | None:
    """Say why the null GPU cannot be built here, if it cannot."""
    if not (torch.version.cuda or "").startswith("13.") or not HEADERS[0].exists():
        return "the null GPU needs torch's wheel for CUDA 13"
    if not all(map(shutil.which, ("g++", "nm"))):
        return "the null GPU needs g++ and nm"
    return None


def folder() -> Path:
    """Where the library and the caches are kept from one run to the next, apart from a real GPU's."""
    path = Path(tempfile.gettempdir(), f"tvlt-null-gpu-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return path


def _symbols(*arguments: object) -> set[str]:
    lines = subprocess.check_output(["nm", *map(str, arguments)], text=True).splitlines()
    return set(re.findall(r" [A-Za-z] (\w+)", "\n".join(lines)))


@functools.cache
def library() -> Path:
    built = folder() / hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    built.mkdir(exist_ok=True)
    with filelock.FileLock(built / "lock"):
        if not (built / "libcuda.so").exists():
            run = functools.partial(subprocess.run, cwd=built, check=True)
            run(["g++", "-std=c++17", "-fPIC", "-c", SOURCE, *(f"-I{path}" for path in HEADERS)])
            used = _symbols("-D", "-u", *(TORCH / f"lib/lib{name}.so" for name in TORCH_LIBRARIES))
            names = {name for name in used if REPLACED.match(name) and not KEPT.search(name)}
            names = names.union(USED_BY_TRITON.split()) - _symbols("--defined-only", built / "driver.o")
            (built / "rest.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in names))
            run(["g++", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "driver.o", "rest.cpp"])
            (built / "libcuda.so").symlink_to("libcuda.so.1")
    return built / "libcuda.so.1"
