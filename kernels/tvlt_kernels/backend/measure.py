"""How accurate and how fast one back end of an op is. The trial, the tests and the benchmarks all use these."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable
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
    leaves = _leaves(arguments)
    if not leaves:
        return list(outputs)
    seeds = [d_output.to(output.dtype) for d_output, output in zip(d_outputs, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)]


def draw_output_gradients(route: Callable[..., Any], arguments: tuple) -> list[Tensor]:
    with torch.no_grad():
        outputs = as_tuple(route(*arguments))
    return [Draw(out.device, out.dtype, seed).normal(*out.shape) for seed, out in enumerate(outputs, 1000)]


def training_work(function: Callable[..., Any], arguments: tuple) -> Callable[[], object]:
    """Forward and backward, ready to be timed. `function` does not run before then, so it has planned nothing."""

    def work() -> None:
        outputs = as_tuple(function(*arguments))
        leaves = _leaves(arguments)
        if leaves:
            torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs], allow_unused=True)

    return work


def _leaves(arguments: tuple) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]


def _in_float64(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().double().requires_grad_(argument.requires_grad)
    return torch.float64 if isinstance(argument, torch.dtype) else argument


class Accuracy:
    """The bar for every back end: against float64, at most twice the error of PyTorch in the same dtype."""

    def __init__(self, op: Op, arguments: tuple) -> None:
        self.arguments = arguments
        reference = op.observed(op.reference)
        self.d_outputs = draw_output_gradients(reference, arguments)
        exact = forward_and_backward(reference, tuple(map(_in_float64, arguments)), self.d_outputs)
        self.exact = [result.detach() for result in exact]
        self.allowed = [max(2 * error, op.negligible_error) for error in self.errors(reference)]
        if torch.inf in self.allowed:
            raise ArithmeticError(f"the reference of {op.name} is not finite here, so it sets no bar")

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


def _elapsed_milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """From when the device reaches this point in its queue until it has finished `work`."""
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - began)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def device_milliseconds(work: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """Time on the device alone, as in a training step, where the host runs ahead of it."""

    def once() -> float:
        if device.type == "cuda":
            torch.cuda._sleep(10_000_000)  # cycles; the host queues all of `work` meanwhile
        return _elapsed_milliseconds(work, device)

    work()
    return statistics.median(once() for _ in range(repeats))


def synchronised_clock() -> float:
    """Seconds, once the current GPU, if one is in use, has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def wall_milliseconds(
    batches: Iterable[Callable[[], object]], device: torch.device, warm_up: int, layers: int = 3
) -> float:
    """The median time of a call, the host's included. Each batch goes through a few `layers`, as in a model."""

    def repeat(work: Callable[[], object]) -> None:
        for _ in range(layers):
            work()

    times = []
    for work in batches:
        synchronised_clock()
        times.append(_elapsed_milliseconds(functools.partial(repeat, work), device) / layers)
    return statistics.median(times[warm_up:])


def matmul_flops_per_second(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The device's measured ceiling: a large product of random matrices, in autocast's dtype if that is on."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = Draw(device, dtype).normal(size, size)
    matrix = matrix.to(compute_dtype(matrix))
    return 2e3 * size**3 / device_milliseconds(lambda: matrix @ matrix, device, repeats=3)
