"""Builds the CUDA and CPU extensions with CMake. Everything else is in pyproject.toml.

The CUDA compiler is the system's nvcc. Where there is none, the isolated build fetches NVIDIA's from PyPI, and the
install goes on without the extension if that one cannot build it. The CPU extension needs only a C++ compiler, and the
install goes on without it too.
"""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

TOOLKIT_BIN = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
SYSTEM_NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=TOOLKIT_BIN)
# Each part is named, as nvcc's own requirements would let their versions differ.
NVCC_WHEELS = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")]
HAS_WHEELS = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
IS_WANTED = os.environ.get("TVLT_BUILD_CUDA") != "0"
FETCHES_NVCC = IS_WANTED and not SYSTEM_NVCC and HAS_WHEELS and shutil.which("g++") is not None


def cuda_settings() -> dict[str, object]:
    if SYSTEM_NVCC:
        return {"CMAKE_CUDA_COMPILER": SYSTEM_NVCC}
    toolkit = Path(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13"))
    # nvcc looks for its libraries in lib64, and the wheels keep them in lib.
    return {"CMAKE_CUDA_COMPILER": toolkit / "bin/nvcc", "CMAKE_CUDA_FLAGS": f'-L"{toolkit / "lib"}"'}


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        module = extension.name.rpartition(".")[2]
        folder = Path(self.build_temp, module)
        settings = {
            "EXTENSION": module,
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        try:
            settings |= cuda_settings() if extension is CUDA else {}
            flags = [f"-D{name}={value}" for name, value in settings.items()]
            # --fresh: pip's build environment, whose paths CMake would cache, is new each time.
            subprocess.run(["cmake", "--fresh", "-GNinja", "-S.", f"-B{folder}", *flags], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)
        except (subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError) as error:
            if extension is CPU:
                raise CompileError("the CPU extension needs g++ with OpenMP; int8 is slower without it") from error
            raise CompileError(
                f"{SYSTEM_NVCC or 'nvcc'} could not build the CUDA extension, which needs CUDA 11.8 or later. "
                "Set TVLT_BUILD_CUDA=0 to install without it."
            ) from error


CUDA = Extension("tvlt_kernels._cuda", sources=[], optional=FETCHES_NVCC)
CPU = Extension("tvlt_kernels._cpu", sources=[], optional=True)
BUILDS_CUDA = FETCHES_NVCC or (SYSTEM_NVCC and IS_WANTED)
BUILDS_CPU = sys.platform == "linux" and platform.machine() == "x86_64"
setup(
    ext_modules=([CUDA] if BUILDS_CUDA else []) + ([CPU] if BUILDS_CPU else []),
    setup_requires=NVCC_WHEELS if FETCHES_NVCC else [],
    cmdclass={"build_ext": CMakeBuild},
)
