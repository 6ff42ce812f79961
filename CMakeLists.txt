cmake_minimum_required(VERSION 3.24)
project(tvlt_kernels LANGUAGES CXX)

set(EXTENSION _cpu CACHE STRING "The module to build: _cpu or _cuda")
set(CMAKE_CXX_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Neither links libtorch, so they build in seconds and outlive torch upgrades.
if(EXTENSION STREQUAL "_cuda")
  # Machine code for Ampere, Ada and Hopper, and PTX for the cards after them.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/binding.cpp csrc/log_mel.cu)
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
else()
  # torch has loaded libgomp by the time this module is, so the two share their threads.
  find_package(OpenMP REQUIRED)
  set(KERNELS csrc/cpu/attention.cpp csrc/cpu/dot_products.cpp csrc/cpu/quantize.cpp)
  set_source_files_properties(
    ${KERNELS} PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma")
  # The binding comes first, so that where both have a copy of an inline function, the portable one is kept.
  pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/binding.cpp ${KERNELS})
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
