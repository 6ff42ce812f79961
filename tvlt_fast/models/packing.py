"""Packed tokens, [tokens, width], and the plans that say where each sequence lies in them.

A plan is made on the host, from lengths and masks. Running it never reads a value back from the device.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops


class Packing(NamedTuple):
    cu_seqlens: Tensor
    max_len: int
    key_weights: Tensor | None = None  # float32 [tokens]: how many patches each token stands for

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packing":
        return cls(ops.cumulative_lengths(lengths, device), max(lengths.tolist(), default=0))


class Subset(NamedTuple):
    """The tokens whose outputs are read. The last block spends nothing on the others beyond their keys and values."""

    rows: Tensor
    packing: Packing


def split_sequences(
    packing: Packing, subset: Subset | None, limit: int
) -> Iterator[tuple[slice, Packing, Subset | None]]:
    """Cut a batch on the host into parts of whole sequences: at most `limit` tokens, or one longer sequence."""
    bounds = packing.cu_seqlens.tolist()
    first = 0
    while first < len(bounds) - 1:
        last = max(bisect.bisect_right(bounds, bounds[first] + limit) - 1, first + 1)
        rows = slice(bounds[first], bounds[last])
        weights = None if packing.key_weights is None else packing.key_weights[rows]
        own_packing = Packing(packing.cu_seqlens[first : last + 1] - rows.start, packing.max_len, weights)
        own_subset = None
        if subset is not None:
            cu_queries = subset.packing.cu_seqlens[first : last + 1]
            own_rows = subset.rows[cu_queries[0] : cu_queries[-1]] - rows.start
            own_subset = Subset(own_rows, Packing(cu_queries - cu_queries[0], subset.packing.max_len))
        yield rows, own_packing, own_subset
        first = last


class StackPlan(NamedTuple):
    """What a Transformer needs beside its tokens."""

    packing: Packing
    subset: Subset | None
    lengths: Tensor  # of the sequences, where they were planned
    query_lengths: Tensor  # how many outputs are read of each
    layers: tuple[int, ...] | None = None  # the blocks whose outputs are returned too, in rising order
    drop_noise: Tensor | None = None  # uniform [sequences, depth, 2] for stochastic depth; else torch draws it


def plan_stack(lengths: Tensor, device: torch.device, wanted: Tensor | None = None) -> StackPlan:
    """`lengths` and `wanted` are on the host. Given `wanted`, one flag a token, only those tokens are returned."""
    packing = Packing.of(lengths, device)
    if wanted is None:
        return StackPlan(packing, None, lengths, lengths)
    wanted_before = F.pad(wanted.cumsum(0), (1, 0))
    query_lengths = wanted_before[F.pad(lengths.cumsum(0), (1, 0))].diff()
    rows = ops.to_device(wanted.nonzero()[:, 0], device)
    return StackPlan(packing, Subset(rows, Packing.of(query_lengths, device)), lengths, query_lengths)


def plan_join(
    counts: Sequence[Tensor], device: torch.device, read: Sequence[bool | Tensor] | None = None
) -> tuple[Tensor, StackPlan]:
    """For joining several parts, each with `counts` tokens a clip, into one sequence a clip.

    Returns the `places` for `join`, on the host, and the plan of the result. `read` says whose outputs are wanted:
    for each part, all its tokens, none, or a flag for each.
    """
    owners = [torch.repeat_interleave(part) for part in counts]
    order = torch.cat(owners).argsort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cpu"))
    wanted = None
    if read is not None:
        flags = [torch.as_tensor(flag, device="cpu").expand(len(part)) for flag, part in zip(read, owners, strict=True)]
        wanted = torch.cat(flags)[order]
    return places, plan_stack(torch.stack(list(counts)).sum(0), device, wanted)


def join(parts: Sequence[Tensor], places: Tensor) -> Tensor:
    """A scatter, whose backward is a plain gather. A gather's would fill with zeros and then add atomically."""
    apart = torch.cat(list(parts))
    return torch.empty_like(apart).index_copy_(0, ops.to_device(places, apart.device), apart)


class PackedTokens(NamedTuple):
    tokens: Tensor
    counts: Tensor  # of each clip's tokens, on the host

    @classmethod
    def repeated(cls, tokens: Tensor, clips: int) -> "PackedTokens":
        """The same token, or the same few, for every clip."""
        tokens = torch.atleast_2d(tokens)
        return cls(tokens.repeat(clips, 1), torch.full((clips,), len(tokens)))

    @classmethod
    def even(cls, tokens: Tensor) -> "PackedTokens":
        """From [clips, count, width]."""
        return cls(tokens.flatten(0, 1), torch.full(tokens.shape[:1], tokens.shape[1]))


def interleave(parts: Sequence[PackedTokens], read: Sequence[bool | Tensor] | None = None) -> tuple[Tensor, StackPlan]:
    """`plan_join` and `join` at once: the arguments of a Transformer."""
    places, plan = plan_join([part.counts for part in parts], parts[0].tokens.device, read)
    return join([part.tokens for part in parts], places), plan


def number_cells(flags: Tensor) -> Tensor:
    """0, 1, 2, ... in the flagged cells, row by row, and -1 in the others."""
    return (flags.flatten().long().cumsum(0) - 1).view_as(flags).where(flags, -1)
