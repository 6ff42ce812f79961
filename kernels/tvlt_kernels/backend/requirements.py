"""What a back end can ask of the GPU, the dtype and the installation. Each returns why it is not met."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
import triton

from .op import Problem, Requirement

HALF = (torch.float16, torch.bfloat16)


def architecture(device: torch.device) -> int:
    """86 for sm_86, which is also what the interpreter gets."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 6)
    return 10 * major + minor


def is_interpreted() -> bool:
    return triton.knobs.runtime.interpret


def is_nvidia_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def needs_gpu(problem: Problem) -> str | None:
    if not is_nvidia_gpu(problem.device):
        return "it needs an NVIDIA GPU"
    if architecture(problem.device) < 80:
        return f"it needs sm_80 or later, and this GPU is sm_{architecture(problem.device)}"
    return None


def needs_gpu_or_interpreter(problem: Problem) -> str | None:
    return None if is_interpreted() else needs_gpu(problem)


def needs_half(problem: Problem) -> str | None:
    return None if problem.dtype in HALF else f"it does not take {problem.dtype}"


def needs_tensor_core_dtype(problem: Problem) -> str | None:
    """The interpreter multiplies in float32 too, which lets a test see a small mistake."""
    return None if is_interpreted() else needs_half(problem)


def needs_32_bits_or_fewer(problem: Problem) -> str | None:
    return None if problem.dtype != torch.float64 else f"it does not take {problem.dtype}"


def needs_c_compiler(_problem: Problem) -> str | None:
    """Triton builds its launchers from C when a kernel first runs."""
    if is_interpreted():
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler and there is no {' or '.join(compilers)}; install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python.h; install Python's development package, such as python3-dev"
    return None


def needs_module(module: str, reason: str) -> Requirement:
    is_installed = functools.cache(lambda: importlib.util.find_spec(module) is not None)
    return lambda _problem: None if is_installed() else reason


TRITON: tuple[Requirement, ...] = (needs_gpu_or_interpreter, needs_32_bits_or_fewer, needs_c_compiler)
TRITON_DOT: tuple[Requirement, ...] = (*TRITON, needs_tensor_core_dtype)
