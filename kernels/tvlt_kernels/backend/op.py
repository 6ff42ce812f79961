"""What the dispatch needs to know about an op and its back ends in order to run, check and time them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# What sets one use of an op apart from another, such as attention's head size. Each gets a trial of its own.
Variant = tuple[Any, ...]
# One kernel's compile-time constants and launch options.
Config = dict[str, int]
# For each kernel of a back end, the configurations worth timing. The first is the default.
Candidates = dict[str, list[Config]]
Route = Literal["kernel", "library", "reference"]


class Draw:
    """Seeded random inputs that leave the global generator alone."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.seed = seed
        self._generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float32)
        return values.mul_(scale).to(dtype or self.dtype)

    def leaf(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape, scale=scale, dtype=dtype).requires_grad_()

    def pixels(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self._generator, device=self.device, dtype=torch.uint8)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)


class Problem(NamedTuple):
    """All that the choice of a back end depends on."""

    variant: Variant
    device: torch.device
    dtype: torch.dtype
    is_inference: bool = False  # no gradient is needed, so the trial runs no backward
    # Each argument's dtype, or None where it is no tensor. Triton compiles another binary for each such signature, so
    # each has a trial of its own. Empty for the example's own.
    signature: tuple[torch.dtype | None, ...] = ()


# Says why a back end cannot take a problem, or returns None if it can.
Requirement = Callable[[Problem], str | None]


@dataclass(frozen=True)
class Backend:
    name: str
    route: Route
    run: Callable[..., Any]  # takes the reference's arguments, and then its configurations if it has any
    requirements: Sequence[Requirement] = ()
    candidates: Callable[[Variant, int], Candidates] | None = None  # by variant and architecture, 86 for sm_86
    is_reserve: bool = False  # a first use tries it only if no back end before it has passed

    def refusal(self, problem: Problem) -> str | None:
        reasons = (requirement(problem) for requirement in self.requirements)
        return next(filter(None, reasons), None)

    def default_configs(self, variant: Variant, architecture: int) -> dict[str, Config]:
        candidates = self.candidates(variant, architecture) if self.candidates else {}
        return {kernel: configs[0] for kernel, configs in candidates.items()}

    def configured(self, configs: dict[str, Config]) -> Callable[..., Any]:
        """A function of the reference's arguments alone."""
        if not self.candidates:
            return self.run
        encoded = json.dumps(configs)  # an op's schema has no type for a mapping
        return lambda *arguments: self.run(*arguments, encoded)


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable[..., Any]  # plain PyTorch; the CPU path
    backends: tuple[Backend, ...]  # the first of a route is the one that runs when that route is asked for
    example: Callable[[Draw, Variant, int], tuple]  # arguments for about that many tokens
    base_variants: tuple[Variant, ...]  # those of the base TVLT model
    other_variants: tuple[Variant, ...] = ()  # other models' uses that compile to other code; checked, but not raced
    checked_tokens: int = 2000
    timed_tokens: Callable[[Variant], int] = lambda _variant: 32 * 2081  # as in a step of the base model
    hard_examples: Callable[[Draw, Variant], list[tuple]] = lambda _draw, _variant: []  # checked, but not timed
    # Wraps a back end for the trial, where its own results are not what has to match the reference's.
    observed: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    # Adds the optional tensors that an example lacks. None where the variant alone decides which binaries run.
    completed: Callable[[Draw, tuple], tuple] | None = lambda _draw, arguments: arguments
    has_backward: bool = True
    races_reference: bool = True  # if not, the reference runs only where no other back end is right
    dtype: torch.dtype | None = None  # what it computes in, where that does not follow autocast
    # Errors this small, relative to the largest value, pass whatever PyTorch's own is: in float32 the
    # ratio of two errors says only in which order the sums were taken.
    negligible_error: float = 2e-6

    def backend(self, name: str) -> Backend:
        for backend in self.backends:
            if backend.name == name:
                return backend
        if name != "reference":
            raise KeyError(f"{self.name} has no back end {name!r}")
        return Backend("reference", "reference", self.reference)

    def examples(self, draw: Draw, variant: Variant, tokens: int) -> list[tuple]:
        """All that a back end is checked on."""
        return [self.example(draw, variant, tokens), *self.hard_examples(draw, variant)]

    def conformed(self, draw: Draw, arguments: tuple, problem: Problem) -> tuple:
        """An example, changed to have the problem's signature, and to need no gradient in inference."""

        def conform(argument: Any, dtype: torch.dtype | None) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            if dtype is None:
                return None
            return argument.detach().to(dtype).requires_grad_(argument.requires_grad and not problem.is_inference)

        signature = problem.signature or [getattr(argument, "dtype", None) for argument in arguments]
        if problem.signature and self.completed:
            arguments = self.completed(draw, arguments)
        return tuple(conform(argument, dtype) for argument, dtype in zip(arguments, signature, strict=True))

    def label(self, problem: Problem, with_signature: bool = False) -> str:
        parts = [self.name, *map(str, problem.variant), str(problem.dtype).removeprefix("torch.")]
        if problem.is_inference:
            parts.append("inference")
        if with_signature and problem.signature:
            parts.append(hashlib.sha256(str(problem.signature).encode()).hexdigest()[:8])
        return "-".join(parts)


def needs_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments)


OPS: dict[str, Op] = {}
CPU_OPS: dict[str, Op] = {}  # for inference on a CPU, each with one kernel; see cpu.py


def define(op: Op) -> Op:
    OPS[op.name] = op
    return op


def define_for_cpu(op: Op) -> Op:
    CPU_OPS[op.name] = op
    return op


def config_table(header: str, *rows: tuple[int, ...]) -> list[Config]:
    return [dict(zip(header.split(), row, strict=True)) for row in rows]
