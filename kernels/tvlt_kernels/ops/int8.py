"""Linear layers in int8, for inference on a CPU, and the passes over the tokens that lie between them.

Tokens and weights are quantised alike, row by row, and need no calibration. Each group of 64 channels is rotated
first, which spreads an outlier over the group and leaves every product as it was.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Problem, Variant, define_for_cpu
from ..device_code import avx512 as kernels
from ..tensors import check_tensor
from .mlp import ACTIVATIONS

CPU = torch.device("cpu")
FLOAT32 = (torch.float32,)


class Quantized(NamedTuple):
    """Rotated rows, filled up with zeros to a multiple of 64 channels."""

    values: Tensor  # int8 [rows, channels]
    scales: Tensor  # float32 [rows]


class Product(NamedTuple):
    """A linear layer's output, which the next op dequantises on its way."""

    sums: Tensor  # int32 [tokens, outputs]
    row_scales: Tensor
    column_scales: Tensor
    bias: Tensor | None

    def dequantized(self) -> Tensor:
        return dequantized(*self)

    def columns(self, start: int, end: int | None = None) -> "Product":
        bias = None if self.bias is None else self.bias[start:end]
        return Product(self.sums[:, start:end], self.row_scales, self.column_scales[start:end], bias)


def quantize(x: Tensor | Product, activation: str = "none") -> Quantized:
    """Quantise activation(x), for float32 tokens or weights [rows, width], or for a layer's output."""
    if activation not in kernels.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(kernels.ACTIVATIONS)}, not {activation!r}")
    return Quantized(*run(QUANTIZE, (activation,), CPU, torch.float32, *checked_matrix("x", x), activation))


def int8_linear(x: Quantized, weight: Quantized, bias: Tensor | None = None, out: Tensor | None = None) -> Product:
    """x @ weight.T + bias, by oneDNN. The sums go into `out`, int32 [tokens, outputs], if that is given."""
    return Product(torch._int_mm(x.values, weight.values.T, out=out), x.scales, weight.scales, bias)


def add_dequantize(residual: Tensor, branch: Product) -> Tensor:
    """residual + branch, in float32."""
    checked_matrix("residual", residual)
    return run(ADD_DEQUANTIZE, (), CPU, torch.float32, residual, *checked_matrix("branch", branch, residual.shape))


def add_norm_quantize(
    residual: Tensor, branch: Product | None, weight: Tensor, bias: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Quantized]:
    """Return stream = residual + branch, and its LayerNorm quantised."""
    checked_matrix("residual", residual)
    check_tensor("weight", weight, residual.shape[1:], FLOAT32, CPU)
    check_tensor("bias", bias, residual.shape[1:], FLOAT32, CPU)
    fields = (None,) * 4 if branch is None else checked_matrix("branch", branch, residual.shape)
    stream, *normed = run(ADD_NORM_QUANTIZE, (), CPU, torch.float32, residual, *fields, weight, bias, eps)
    return residual if branch is None else stream, Quantized(*normed)


def checked_matrix(name: str, x: Tensor | Product, shape: tuple[int | str, ...] = ("rows", "width")) -> tuple:
    """The four arguments that stand for a matrix in the references and the kernels."""
    if isinstance(x, Product):
        check_tensor(name, x.sums, shape, (torch.int32,), CPU)
        rows, columns = x.sums.shape
        check_tensor("row_scales", x.row_scales, (rows,), FLOAT32, CPU)
        check_tensor("column_scales", x.column_scales, (columns,), FLOAT32, CPU)
        if x.bias is not None:
            check_tensor("bias", x.bias, (columns,), FLOAT32, CPU)
        return x
    check_tensor(name, x, shape, FLOAT32, CPU)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"int8 has no gradient, and {name} requires one; use torch.no_grad()")
    return x, None, None, None


def dequantized(x: Tensor, row_scales: Tensor | None, column_scales: Tensor | None, bias: Tensor | None) -> Tensor:
    if row_scales is None or column_scales is None:
        return x
    scaled = (x * row_scales[:, None]).mul_(column_scales)
    return scaled if bias is None else scaled.add_(bias)


def rotation(dtype: torch.dtype) -> Tensor:
    """A Hadamard matrix. Its rows' signs are a bent function, so that a constant is spread evenly too."""
    hadamard = torch.tensor([[1, 1], [1, -1]], dtype=dtype, device=CPU)
    signs = hadamard.flatten()
    return functools.reduce(torch.kron, [signs] * 3)[:, None] * functools.reduce(torch.kron, [hadamard] * 6) / 8


def quantize_reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    *matrix, activation = arguments
    x = dequantized(*matrix)
    x = x if activation == "none" else ACTIVATIONS[activation](x)
    groups = F.pad(x, (0, -x.shape[1] % kernels.GROUP)).unflatten(1, (-1, kernels.GROUP))
    with torch.autocast("cpu", enabled=False):
        rotated = (groups @ rotation(x.dtype)).flatten(1)
    scales = rotated.abs().amax(1) / 127
    return rotated.div_(scales[:, None].clamp(min=1e-30)).round_().to(torch.int8), scales


def add_dequantize_reference(residual: Tensor, *branch: Any) -> Tensor:
    return residual + dequantized(*branch)


def add_norm_quantize_reference(residual: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *branch, weight, bias, eps = arguments
    stream = residual if branch[0] is None else add_dequantize_reference(residual, *branch)
    normed = F.layer_norm(stream, weight.shape, weight, bias, eps)
    return stream, *quantize_reference(normed, None, None, None, "none")


def example_product(draw: Draw, tokens: int, width: int) -> Product:
    """Its values are near a standard normal."""
    sums = draw.normal(tokens, width, scale=1e4).int()
    row_scales, column_scales = (0.01 * draw.normal(count, scale=0.2).exp() for count in (tokens, width))
    return Product(sums, row_scales, column_scales, draw.normal(width, scale=0.3))


def avx512(launcher: Callable[..., Any]) -> tuple[Backend]:
    def needs_kernels(_problem: Problem) -> str | None:
        return kernels.obstacle()

    return (Backend("avx512", "kernel", launcher, (needs_kernels,)),)


def _as_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the check, which compares what the last two results stand for."""

    def observed(*arguments: Any) -> tuple[Tensor, ...]:
        *others, values, scales = function(*arguments)
        return *others, values * scales[:, None]

    return observed


def _norm_example(draw: Draw, _variant: Variant, tokens: int) -> tuple:
    return draw.normal(tokens, WIDTH), *example_product(draw, tokens, WIDTH), *draw.normal(2, WIDTH), 1e-6


WIDTH = 200  # of the checks' examples: whole groups, and part of one
ONE_STEP = 1.01 / 127  # a value halfway between two steps may round either way
QUANTIZE = define_for_cpu(
    Op(
        "quantize",
        quantize_reference,
        avx512(kernels.quantize),
        lambda draw, variant, tokens: (*example_product(draw, tokens, WIDTH), *variant),
        base_variants=(("none",), ("gelu",)),
        checked_tokens=16,
        observed=_as_floats,
        negligible_error=ONE_STEP,
    )
)
ADD_DEQUANTIZE = define_for_cpu(
    Op(
        "add_dequantize",
        add_dequantize_reference,
        avx512(kernels.add_dequantize),
        lambda draw, variant, tokens: _norm_example(draw, variant, tokens)[:5],
        base_variants=((),),
        checked_tokens=16,
    )
)
ADD_NORM_QUANTIZE = define_for_cpu(
    Op(
        "add_norm_quantize",
        add_norm_quantize_reference,
        avx512(kernels.add_norm_quantize),
        _norm_example,
        base_variants=((),),
        checked_tokens=16,
        observed=_as_floats,
        negligible_error=ONE_STEP,
    )
)
