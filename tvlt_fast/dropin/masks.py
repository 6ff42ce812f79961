"""A padded batch's key mask, holes and all, as packed sequences of a size that is known in advance.

Each row becomes two sequences: its kept keys with all its queries, then its masked keys with none.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tvlt_kernels.tensors import check_values

FLAGS, BOOLEAN, ADDITIVE = "flags", "boolean", "additive"  # [batch, length]; the others are [batch, 1, 1, length]
INEXACT = "the mask does more than hide keys, or hides all of a row's keys"


class Keys(NamedTuple):
    order: Tensor  # of the flattened tokens
    cu_keys: Tensor
    cu_queries: Tensor


_last_read = WeakTensorKeyDictionary()  # every block of a model is given the same mask


def even_bounds(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of a batch without a mask. Attention checks each such tensor only once, so they are kept."""
    return (_even_bounds if torch.compiler.is_compiling() else _kept_bounds)(batch, length, device)


def _even_bounds(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=device)


_kept_bounds = functools.cache(torch.inference_mode(False)(_even_bounds))  # a later call may be for training


def kind_of(mask: object, x: Tensor) -> str | None:
    if not isinstance(mask, Tensor) or mask.requires_grad or mask.device != x.device:
        return None
    if mask.shape == (x.shape[0], 1, 1, x.shape[1]):
        return BOOLEAN if mask.dtype == torch.bool else ADDITIVE if mask.is_floating_point() else None
    return FLAGS if mask.shape == x.shape[:2] else None


def as_kind(kept: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    if kind == ADDITIVE:
        return (~kept[:, None, None]).to(dtype) * torch.finfo(dtype).min
    return kept if kind == FLAGS else kept[:, None, None]


def read_mask(mask: Tensor, kind: str) -> Keys | None:
    """None if the mask is INEXACT. Where that cannot be waited for, as in a compiled graph, it is an error."""
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        kept, is_exact = _kept(mask, kind)
        check_values(is_exact, f"tvlt_fast.accelerate: {INEXACT}, which needs eager mode")
        return _keys(kept)
    # An inference tensor does not count its changes, so it is read every time.
    state = object() if mask.is_inference() else (mask._version, torch.is_inference_mode_enabled())
    if _last_read.get(mask, (None,))[0] != state:
        kept, is_exact = _kept(mask, kind)
        _last_read[mask] = state, _keys(kept) if is_exact else None
    return _last_read[mask][1]


def _kept(mask: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    mask = mask.flatten(1)
    kept, hidden = (mask == 0, mask <= torch.finfo(mask.dtype).min / 2) if kind == ADDITIVE else (mask == 1, mask == 0)
    return kept, (kept | hidden).all() & kept.any(1).all()


def _keys(kept: Tensor) -> Keys:
    batch, length = kept.shape
    starts = torch.arange(batch, device=kept.device) * length
    order = (~kept).to(torch.uint8).argsort(dim=1, stable=True) + starts[:, None]
    cu_keys, cu_queries = (
        F.pad(torch.stack([middle, starts + length], 1).flatten(), (1, 0)).int()
        for middle in (starts + kept.sum(1), starts + length)
    )
    return Keys(order.flatten(), cu_keys, cu_queries)
