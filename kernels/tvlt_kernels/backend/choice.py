"""The one place that picks an op's route: its kernel, a PyTorch library call, or its reference."""

import contextlib
import json
import logging
import operator
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from .cache import cache_folder, remembered
from .op import OPS, Op, Variant
from .tiles import default_tiles
from .trial import HALF, Choice, architecture, obstacle, run_trial

BACKENDS = ("auto", "kernel", "library", "reference")

logger = logging.getLogger("tvlt_kernels")
_backend = os.environ.get("TVLT_BACKEND", "auto")
_choices: dict[tuple[str, Variant, torch.device, torch.dtype, str], Choice] = {}


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Override the trial for all threads. "kernel" runs the default tiles unchecked, wherever they apply."""
    global _backend
    previous, _backend = _backend, _checked(backend)
    try:
        yield
    finally:
        _backend = previous


def backend_choices() -> dict[str, Choice]:
    """The route of every op that has run in this process under the current back end, with the reason."""
    return {
        f"{label(name, variant, dtype)} on {device}": choice
        for (name, variant, device, dtype, backend), choice in _choices.items()
        if backend == _backend
    }


def label(name: str, variant: Variant, dtype: torch.dtype) -> str:
    return "-".join([name, *map(str, variant), str(dtype).removeprefix("torch.")])


def run(op: Op, variant: Sequence[int], device: torch.device, dtype: torch.dtype, *arguments: Any) -> Any:
    # `operator.index` pins a size that torch.compile would otherwise leave symbolic.
    route, tiles = _route(op.name, tuple(operator.index(size) for size in variant), device, dtype, _backend)
    if route == "kernel":
        return op.kernel(*arguments, tiles)
    return (op.library if route == "library" and op.library else op.reference)(*arguments)


def tried(
    op: Op, variant: Variant, device: torch.device, dtype: torch.dtype, refresh: bool = False, tune: bool = False
) -> Choice:
    """The outcome of the trial on this card, from disk unless `refresh`; or why there can be no trial."""
    if reason := obstacle(op, variant, device, dtype):
        return Choice("reference", reason)

    def on_this_card(tiles: dict) -> Choice:
        with torch.cuda.device(device):
            return run_trial(op, variant, device, dtype, tiles=tiles, tune=tune)

    def in_isolation(stored: Choice | None) -> Choice:
        logger.info("Trying the kernel for %s on this card", label(op.name, variant, dtype))
        # A new thread is free of the caller's autocast, no_grad, inference mode and saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(on_this_card, json.loads(stored.tiles) if stored and not tune else {}).result()

    path = cache_folder(torch.cuda.get_device_name(device)) / f"{label(op.name, variant, dtype)}.json"
    return remembered(path, in_isolation, refresh)


def _checked(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"the back end (TVLT_BACKEND) must be one of {', '.join(BACKENDS)}, not {backend!r}")
    return backend


def _untried(op: Op, device: torch.device, dtype: torch.dtype, reason: str) -> Choice:
    has_library = op.library and device.type == "cuda" and dtype in HALF and architecture(device) >= 80
    return Choice("library" if has_library else "reference", reason)


def _decide(op: Op, variant: Variant, device: torch.device, dtype: torch.dtype, backend: str) -> Choice:
    if _checked(backend) == "reference":
        return Choice("reference", "asked for")
    if backend == "library":
        return _untried(op, device, dtype, "asked for")
    if backend == "kernel":
        interpreted = triton.knobs.runtime.interpret and not op.extension and dtype != torch.float64
        if reason := op.refuses(variant) if interpreted else obstacle(op, variant, device, dtype):
            return Choice("reference", reason)
        return Choice("kernel", "asked for", json.dumps(default_tiles(op.name, variant, architecture(device))))
    try:
        return tried(op, variant, device, dtype)
    except torch.OutOfMemoryError:
        return _untried(op, device, dtype, "too little memory was free for the trial; run `tvlt-fast doctor`")


@torch.compiler.assume_constant_result
def _route(name: str, variant: Variant, device: torch.device, dtype: torch.dtype, backend: str) -> tuple[str, str]:
    key = name, variant, device, dtype, backend
    choice = _choices.get(key)
    if choice is None:
        if backend == "auto" and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{name} must run once before it is captured in a CUDA graph")
        choice = _choices[key] = _decide(OPS[name], variant, device, dtype, backend)
        if device.type == "cuda" and choice.route != "kernel" and backend in ("auto", "kernel"):
            logger.warning("%s runs on PyTorch: %s", label(name, variant, dtype), choice.reason)
    return choice.route, choice.tiles
