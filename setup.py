"""Builds the CUDA extension with CMake where nvcc exists. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TOOLKIT_BIN = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=TOOLKIT_BIN)
WANTED = os.environ.get("TVLT_BUILD_CUDA") != "0"


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": NVCC,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        try:
            # --fresh: pip's build environment, whose paths CMake would cache, is new each time.
            subprocess.run(["cmake", "--fresh", "-GNinja", "-S.", f"-B{self.build_temp}", *flags], check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except subprocess.CalledProcessError as error:
            raise SystemExit(
                f"{NVCC} could not build the CUDA extension, which needs CUDA 11.8 or later. "
                "Set TVLT_BUILD_CUDA=0 to install without it."
            ) from error


setup(
    ext_modules=[Extension("tvlt_kernels._cuda", sources=[])] if NVCC and WANTED else [],
    cmdclass={"build_ext": CMakeBuild},
)
