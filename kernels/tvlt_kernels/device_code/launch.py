"""What all kernels share on the host."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.torch_version import TorchVersion
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend.op import Config
from ..backend.requirements import architecture

OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)
_is_compiling_only = False


@functools.cache
def read_configs(configs: str) -> dict[str, Config]:
    return json.loads(configs)


def is_traced(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def use_safe_assembler(architecture: int) -> None:
    """On Hopper, make Triton assemble with the newer of its two ptxas, for the rest of this process.

    Before 13.3, ptxas can corrupt a product that is in flight (triton-lang/triton#9433). The newer one's binaries
    need a driver for CUDA 13, which a torch that was built for CUDA 13 needs too.
    """
    if architecture != 90 or "TRITON_PTXAS_PATH" in os.environ or TorchVersion(torch.version.cuda or "0") < "13":
        return
    newer = triton.knobs.nvidia.ptxas_blackwell
    if TorchVersion(newer.version) >= "13.3":
        triton.knobs.nvidia.ptxas = newer.path


@functools.cache
def _set_up(device: torch.device) -> None:
    use_safe_assembler(architecture(device))


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, a launch only queues its kernel's compilation. They run on all cores, and are done when this ends."""
    global _is_compiling_only
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        _is_compiling_only = True
        try:
            yield
        finally:
            _is_compiling_only = False


def launch(kernel: Any, programs: int, first: Tensor, /, *others: object, **constants: object) -> None:
    """Run a Triton kernel on `first`'s device and that device's current stream."""
    if is_traced(first) or programs == 0:
        return
    _set_up(first.device)
    # The kernels' instruction counts rest on fused multiply-adds, which are not every Triton's default.
    with torch.cuda.device_of(first):
        kernel.run(first, *others, grid=(programs,), warmup=_is_compiling_only, enable_fp_fusion=True, **constants)


def descriptor(matrix: Tensor, block_rows: int, block_columns: int) -> TensorDescriptor | None:
    """For TMA. None where the copy engine cannot address the matrix, and a kernel then uses pointers."""
    if is_traced(matrix) or matrix.numel() == 0:
        return None
    if matrix.data_ptr() % 16 or matrix.stride(0) * matrix.itemsize % 16:
        return None
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [block_rows, block_columns])


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two_above(size: int) -> int:
    return 1 << (int(size) - 1).bit_length()


def contiguous(tensor: OptionalTensor) -> OptionalTensor:
    """Dense, and aligned to 16 bytes. For any other address Triton would compile a binary that no trial has checked."""
    if tensor is None:
        return None
    dense = tensor.contiguous()
    return dense if is_traced(dense) or dense.data_ptr() % 16 == 0 else dense.clone()


def count_tiles(rows: int, width: int, config: Config) -> int:
    """The programs that a kernel built on `locate_tile` needs."""
    return divide_up(rows, config["BLOCK_M"]) * divide_up(width, config["BLOCK_N"])
