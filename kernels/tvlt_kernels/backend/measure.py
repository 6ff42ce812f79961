"""How accurate and how fast one route of an op is. The trial, the tests and the benchmarks all use these."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensors import compute_dtype
from .op import Draw, Op


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def forward_and_backward(route: Callable[..., Any], arguments: tuple, d_outputs: list[Tensor]) -> list[Tensor]:
    """The outputs, then the gradient of each argument that requires one."""
    outputs = as_tuple(route(*arguments))
    leaves = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    if not leaves:
        return list(outputs)
    seeds = [d_output.to(output.dtype) for d_output, output in zip(d_outputs, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)]


def draw_output_gradients(route: Callable[..., Any], arguments: tuple) -> list[Tensor]:
    with torch.no_grad():
        outputs = as_tuple(route(*arguments))
    return [Draw(each.device, each.dtype, seed).normal(*each.shape) for seed, each in enumerate(outputs, 1000)]


def _in_float64(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().double().requires_grad_(argument.requires_grad)
    return torch.float64 if isinstance(argument, torch.dtype) else argument


class Accuracy:
    """The bar for every route: against float64, at most twice the error of PyTorch in the same dtype."""

    def __init__(self, op: Op, arguments: tuple) -> None:
        self.arguments = arguments
        self.d_outputs = draw_output_gradients(op.reference, arguments)
        exact = forward_and_backward(op.reference, tuple(map(_in_float64, arguments)), self.d_outputs)
        self.exact = [each.detach() for each in exact]
        self.allowed = [max(2 * error, op.negligible_error) for error in self.errors(op.reference)]

    def errors(self, route: Callable[..., Any]) -> list[float]:
        """For each output and gradient, the largest error relative to the largest value; NaN counts as inf."""
        errors = []
        for got, exact in zip(forward_and_backward(route, self.arguments, self.d_outputs), self.exact, strict=True):
            if got.shape != exact.shape:
                raise ValueError(f"a result has shape {list(got.shape)}, not {list(exact.shape)}")
            if not exact.numel():
                errors.append(0.0)
                continue
            difference = (got.detach() - exact).abs().nan_to_num(torch.inf, torch.inf).max()
            largest = float(exact.abs().max())
            errors.append(float(difference) / (largest if largest > 1e-12 else 1))  # absolute, where all is zero
        return errors

    def share_used(self, route: Callable[..., Any]) -> float:
        """The worst result's error as a share of what is allowed: 1 or less passes."""
        return max(error / allowed for error, allowed in zip(self.errors(route), self.allowed, strict=True))


def median_milliseconds(work: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """Time on the device alone, as in a training step, where the host runs ahead of it."""

    def once() -> float:
        if device.type != "cuda":
            began = time.perf_counter()
            work()
            return 1e3 * (time.perf_counter() - began)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(10_000_000)  # cycles; the host queues all of `work` meanwhile
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    work()
    return statistics.median(once() for _ in range(repeats))


def matmul_flops_per_second(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The device's measured ceiling: a large product of random matrices, in autocast's dtype if that is on."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = Draw(device, dtype).normal(size, size)
    matrix = matrix.to(compute_dtype(matrix))
    return 2e3 * size**3 / median_milliseconds(lambda: matrix @ matrix, device, repeats=3)
