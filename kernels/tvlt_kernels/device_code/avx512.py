"""Calls the AVX-512 kernels in csrc/cpu/.

A matrix is four arguments: floats and three Nones, or the four fields of an int8 product.
"""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor

from .launch import divide_up, is_traced
from .registration import RegisteredOp

EXTENSION = "tvlt_kernels._cpu"
GROUP = 64  # channels that are rotated together
ACTIVATIONS = ("none", "gelu", "gelu_tanh", "quick_gelu", "relu")  # in the order of csrc/cpu/int8.h
NO_MATRIX = (0,) * 7


def has_cpu_extension() -> bool:
    return importlib.util.find_spec(EXTENSION) is not None


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module(EXTENSION)


@functools.cache
def obstacle() -> str | None:
    """Say why these kernels cannot run here, or return None if they can."""
    if not torch.cpu._is_vnni_supported():
        return "this processor lacks AVX-512 VNNI"
    if not has_cpu_extension():
        return "the CPU extension was not built; install g++, and then tvlt-fast again"
    if not hasattr(extension(), "dot_products"):  # as after `git pull` in an editable install
        return "the CPU extension is from an older release; install tvlt-fast again"
    return None


class _Addresses:
    """Turns tensors into what the extension takes, and keeps any copy that it makes alive for the call."""

    def __init__(self) -> None:
        self._alive: list[Tensor] = []

    def vector(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._alive.append(tensor.contiguous())
        return self._alive[-1].data_ptr()

    def matrix(self, values: Tensor, *vectors: Tensor | None) -> tuple[int, ...]:
        values = values if values.stride(1) == 1 else values.contiguous()
        self._alive.append(values)
        return values.data_ptr(), *values.shape, values.stride(0), *map(self.vector, vectors)


def _empty_quantized(like: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = like.shape
    values = like.new_empty((rows, divide_up(width, GROUP) * GROUP), dtype=torch.int8)
    return values, like.new_empty(rows, dtype=torch.float32)


@RegisteredOp
def quantize(
    x: Tensor, row_scales: Tensor | None, column_scales: Tensor | None, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    values, scales = _empty_quantized(x)
    if not is_traced(x):
        of = _Addresses()
        extension().quantize(
            of.matrix(x, row_scales, column_scales, bias), ACTIVATIONS.index(activation),
            values.data_ptr(), scales.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
    return values, scales


@RegisteredOp
def add_dequantize(
    residual: Tensor, sums: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None
) -> Tensor:
    stream = residual.new_empty(residual.shape)
    if not is_traced(residual):
        of = _Addresses()
        extension().add_dequantize(
            of.matrix(residual, None, None, None), of.matrix(sums, row_scales, column_scales, bias),
            stream.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
    return stream


@RegisteredOp
def add_norm_quantize(
    residual: Tensor, sums: Tensor | None, row_scales: Tensor | None, column_scales: Tensor | None,
    branch_bias: Tensor | None, weight: Tensor, bias: Tensor, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Without a branch the stream is empty, since an op may not return its input."""
    stream = residual.new_empty(0 if sums is None else residual.shape)
    values, scales = _empty_quantized(residual)
    if not is_traced(residual):
        of = _Addresses()
        branch = NO_MATRIX if sums is None else of.matrix(sums, row_scales, column_scales, branch_bias)
        extension().add_norm_quantize(
            of.matrix(residual, None, None, None), branch, of.vector(weight), of.vector(bias), eps,
            stream.data_ptr(), values.data_ptr(), scales.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
    return stream, values, scales


@RegisteredOp
def int8_attention(
    q: Tensor, q_row_scales: Tensor | None, q_column_scales: Tensor | None, q_bias: Tensor | None,
    kv: Tensor, kv_row_scales: Tensor | None, kv_column_scales: Tensor | None, kv_bias: Tensor | None,
    heads: int, cu_queries: Tensor, cu_keys: Tensor, key_weights: Tensor | None,
) -> Tensor:  # fmt: skip
    out = q.new_empty(q.shape, dtype=torch.float32)
    if not is_traced(q):
        of = _Addresses()
        key_bias = None if key_weights is None else key_weights.log()
        extension().attention(
            of.matrix(q, q_row_scales, q_column_scales, q_bias),
            of.matrix(kv, kv_row_scales, kv_column_scales, kv_bias),
            of.vector(cu_queries), of.vector(cu_keys), cu_keys.shape[0] - 1, heads, of.vector(key_bias),
            out.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
    return out


@RegisteredOp
def dot_products(vectors: Tensor, query: Tensor) -> Tensor:
    out = query.new_empty(vectors.shape[0])
    if not is_traced(vectors):
        of = _Addresses()
        extension().dot_products(
            of.vector(vectors), *vectors.shape, of.vector(query), out.data_ptr(), torch.get_num_threads()
        )
    return out
