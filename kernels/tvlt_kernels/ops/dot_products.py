"""One query against many float16 vectors on a CPU, as fast as memory delivers them."""

import torch
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Draw, Op, Variant, define_for_cpu
from ..device_code import avx512 as kernels
from ..tensors import check_tensor
from .int8 import CPU, FLOAT32, WIDTH, avx512


def dot_products(vectors: Tensor, query: Tensor) -> Tensor:
    """vectors @ query, from float16 [rows, width] and float32 [width] to float32 [rows], with float16's precision."""
    check_tensor("vectors", vectors, ("rows", "width"), (torch.float16,), CPU)
    check_tensor("query", query, vectors.shape[1:], FLOAT32, CPU)
    return run(OP, (), CPU, torch.float32, vectors, query)


def reference(vectors: Tensor, query: Tensor) -> Tensor:
    """It rounds the query, as widening the vectors instead would copy them all."""
    with torch.autocast("cpu", enabled=False):
        return (vectors @ query.to(vectors.dtype)).to(query.dtype)


def _example(draw: Draw, _variant: Variant, rows: int) -> tuple:
    return draw.normal(rows, WIDTH, dtype=torch.float16), draw.normal(WIDTH)


OP = define_for_cpu(
    Op("dot_products", reference, avx512(kernels.dot_products), _example, base_variants=((),), checked_tokens=16)
)
