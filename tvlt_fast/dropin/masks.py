"""The ways in which other projects spell an attention mask, and which keys a given mask keeps."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import Keys, pack_keys

ROWS = "[batch, length]"
KEYS = "[batch, 1, 1, length]"
PAIRS = "[batch, 1, length, length]"
KEEPS = "true keeps"
HIDES = "true hides"
ADDS = "added to the scores"
HIDDEN = -9e3  # BERT's -10,000, as bf16 rounds it, and anything lower leaves a key no weight


class MaskKind(NamedTuple):
    shape: str
    dtype: torch.dtype  # bool, or the widest of its sort
    meaning: str


KINDS = (
    MaskKind(ROWS, torch.bool, KEEPS),
    MaskKind(ROWS, torch.int64, KEEPS),
    MaskKind(ROWS, torch.float64, KEEPS),
    MaskKind(ROWS, torch.bool, HIDES),
    MaskKind(ROWS, torch.float64, ADDS),
    MaskKind(KEYS, torch.bool, KEEPS),
    MaskKind(KEYS, torch.float64, ADDS),
    MaskKind(PAIRS, torch.bool, KEEPS),
    MaskKind(PAIRS, torch.float64, ADDS),
)


class Reading(NamedTuple):
    only_hides_keys: bool  # the same ones from every query, and never all of a row's
    keys: Keys | None  # None if it hides none


# Every block of a model is given the same mask, though activation checkpointing passes each a new alias of it.
_readings: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[tuple, Reading]] = weakref.WeakKeyDictionary()


def kind_of(mask: object, kinds: tuple[MaskKind, ...], batch: int, length: int) -> MaskKind | None:
    if not isinstance(mask, Tensor) or mask.requires_grad:
        return None
    dtype = torch.bool if mask.dtype == torch.bool else torch.float64 if mask.is_floating_point() else torch.int64
    shapes = {ROWS: (batch, length), KEYS: (batch, 1, 1, length), PAIRS: (batch, 1, length, length)}
    for kind in kinds:
        if kind.dtype == dtype and mask.shape == shapes[kind.shape]:
            return kind
    return None


def spell(kept: Tensor, kind: MaskKind) -> Tensor:
    """Write `kept`, [batch, length], as a mask of this kind."""
    if kind.shape != ROWS:
        kept = kept[:, None, None].repeat(1, 1, kept.shape[1] if kind.shape == PAIRS else 1, 1)
    if kind.meaning == ADDS:
        return (~kept).to(kind.dtype) * torch.finfo(kind.dtype).min
    return (kept if kind.meaning == KEEPS else ~kept).to(kind.dtype)


def for_sdpa(mask: Tensor, kind: MaskKind) -> Tensor:
    mask = mask[:, None, None] if kind.shape == ROWS else mask
    return mask if kind.meaning == ADDS else mask.bool() if kind.meaning == KEEPS else ~mask


def is_captured(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def in_graph(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or is_captured(tensor)


def waits(mask: Tensor) -> bool:
    """Whether reading it makes the host wait for a device."""
    return not mask.is_cpu


def is_readable(mask: Tensor) -> bool:
    """Whether to read a mask back. Not in a graph, nor in inference mode, where every block would have to wait."""
    return not in_graph(mask) and not (waits(mask) and mask.is_inference())


def read(mask: Tensor, kind: MaskKind) -> Reading:
    if not waits(mask):
        return _read(mask, kind)
    storage = mask.untyped_storage()
    view = mask.storage_offset(), mask.shape, mask.stride(), mask.dtype
    state = view, kind, mask._version, torch.is_inference_mode_enabled()
    if storage not in _readings or _readings[storage][0] != state:
        _readings[storage] = state, _read(mask, kind)
    return _readings[storage][1]


def _read(mask: Tensor, kind: MaskKind) -> Reading:
    by_query = mask[:, None] if kind.shape == ROWS else mask[:, 0]
    row = by_query[:, 0]
    kept = row == (1 if kind.meaning == KEEPS else 0)
    hidden = row <= HIDDEN if kind.meaning == ADDS else row == (0 if kind.meaning == KEEPS else 1)
    only_hides_keys = (kept | hidden).all() & kept.any(1).all()
    if by_query.shape[1] > 1 and by_query.stride(1) != 0:
        only_hides_keys &= (by_query == row[:, None]).all()
    is_key_mask, keeps_all = torch.stack([only_hides_keys, kept.all()]).tolist()
    return Reading(is_key_mask, pack_keys(kept) if is_key_mask and not keeps_all else None)
