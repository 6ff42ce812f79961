cmake_minimum_required(VERSION 3.24)

# Machine code for Ampere, Ada and Hopper, and PTX for the cards after them.
set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
project(tvlt_kernels LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# No libtorch and a static CUDA runtime: the module builds in seconds and outlives torch upgrades.
pybind11_add_module(_cuda NO_EXTRAS csrc/binding.cpp csrc/log_mel.cu)
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
