"""`cu_seqlens`: where each sequence of a packed batch starts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import INTEGERS, Lengths, check_tensor, check_values, host_lengths, to_device

MAX_TOKENS = 2**31 - 1


def cumulative_lengths(lengths: Lengths, device: torch.device | str) -> Tensor:
    """The `cu_seqlens` of sequences with these lengths, on `device`."""
    lengths = host_lengths("lengths", lengths, len(lengths), 0, MAX_TOKENS)
    ends = F.pad(lengths.cumsum(0), (1, 0))
    check_values(ends <= MAX_TOKENS, f"a batch holds at most {MAX_TOKENS} tokens")
    if torch.compiler.is_compiling():
        return to_device(ends.int(), torch.device(device))
    with torch.inference_mode(False):  # so that it counts its changes
        cu_seqlens = to_device(ends.int(), torch.device(device))
    _remember_check(cu_seqlens, int(ends[-1]), max(lengths.tolist(), default=0))
    return cu_seqlens


def checked_packing(name: str, bounds: Tensor, limit_name: str, limit: int, tokens: Tensor) -> Tensor:
    """`bounds` as int32, if it divides the rows of `tokens` into sequences of at most `limit`."""
    check_tensor(name, bounds, ("sequences + 1",), INTEGERS, tokens.device)
    if not isinstance(limit, int | torch.SymInt):
        raise TypeError(f"{limit_name} must be an int, not {type(limit).__name__}")
    if bounds.shape[0] == 0 or limit < 0:
        raise ValueError(f"{name} must not be empty, and {limit_name} must not be negative")
    if not _was_checked(bounds, tokens.shape[0], limit):
        lengths = bounds.diff()
        rises = (bounds[0] == 0) & (bounds[-1] == tokens.shape[0]) & (lengths >= 0).all()
        check_values(rises, f"{name} must rise from 0 to the number of tokens")
        check_values(lengths <= limit, f"{limit_name} is less than the longest sequence in {name}")
        _remember_check(bounds, tokens.shape[0], limit)
    return bounds.int()


def _state(bounds: Tensor, tokens: int, limit: int) -> tuple | None:
    """All that a check's outcome rests on, or None where it cannot be relied on later.

    Every layer of a model passes the same tensor, and on a GPU each check is several launches. A CUDA graph needs a
    check of its own, since its inputs are refilled between replays.
    """
    if torch.compiler.is_compiling() or bounds.is_cpu or bounds.is_inference():
        return None
    is_captured = bounds.is_cuda and torch.cuda.is_current_stream_capturing()
    return bounds._version, bounds.data_ptr() if bounds.is_cuda else 0, is_captured, tokens, limit


def _was_checked(bounds: Tensor, tokens: int, limit: int) -> bool:
    state = _state(bounds, tokens, limit)
    return state is not None and getattr(bounds, "_checked_state", None) == state


def _remember_check(bounds: Tensor, tokens: int, limit: int) -> None:
    state = _state(bounds, tokens, limit)
    if state is not None:
        bounds._checked_state = state  # type: ignore[attr-defined]
