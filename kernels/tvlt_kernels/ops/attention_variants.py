"""The kinds of attention call that get a trial of their own, and inputs like a real step's for each."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend.op import Draw, Variant

TYPICAL_LENGTHS = {"short": 197, "medium": 520, "long": 2081}
FEW_QUERIES = 16


class AttentionVariant(NamedTuple):
    head_dim: int
    length: str  # a key of TYPICAL_LENGTHS
    packing: str  # "even" or "ragged" for self-attention; "subset" or "cls" for many or few separate queries
    order: str = "any"  # "fixed" where gradients must be summed in the same order every time
    keys: str = "plain"  # or "weighted"


BASE_VARIANTS = tuple(
    AttentionVariant(*variant)
    for variant in [
        (64, "long", "even"),  # matching
        (64, "long", "ragged"),
        (64, "long", "cls"),
        (64, "medium", "even"),  # the masked encoder
        (64, "medium", "ragged"),
        (32, "long", "ragged"),  # the decoder, whose audio and video differ in length
        (32, "long", "subset"),
    ]
)
OTHER_VARIANTS = AttentionVariant(16, "short", "ragged"), AttentionVariant(64, "medium", "ragged", keys="weighted")


def is_even(tokens: int, sequences: int, max_len: int) -> bool:
    """Whether the batch can go to a library as a dense one. Two kinds count as ragged all the same.

    After a lone sequence, the next call's will have another length. And at 64 mod 128, cuDNN's dense backward gives
    NaN for very negative scores, which would cost it the trial for every other length too.
    """
    return sequences > 1 and tokens == sequences * max_len and max_len % 128 != 64


def variant_of(
    tokens: int, head_dim: int, sequences: int, max_keys: int, max_queries: int | None, is_weighted: bool = False
) -> Variant:
    """`max_queries` is None for self-attention."""
    order = "fixed" if torch.are_deterministic_algorithms_enabled() else "any"
    keys = "weighted" if is_weighted else "plain"
    if torch.compiler.is_exporting():  # comparing a dynamic size would tie the export to the outcome
        return head_dim, "long", "ragged" if max_queries is None else "subset", order, keys
    length = "long" if max_keys > 1024 else "medium" if max_keys > 256 else "short"
    if max_queries is None:
        packing = "even" if is_even(tokens, sequences, max_keys) else "ragged"
    else:
        packing = "cls" if max_queries <= FEW_QUERIES else "subset"
    return head_dim, length, packing, order, keys


def timed_tokens(variant: Variant) -> int:
    return 32 * max(TYPICAL_LENGTHS[AttentionVariant(*variant).length], 520)


def example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    """Self-attention gets a QKV bias, as in a model: our kernels always sum its gradient, so libraries must too."""
    head_dim, length, packing, _order, _keys = AttentionVariant(*variant)
    longest = TYPICAL_LENGTHS[length]
    if packing == "even":
        longest = max(min(longest, tokens // 2), 1)
        return _arguments(draw, variant, [longest] * max(tokens // longest, 2), has_bias=True)
    is_decoder = head_dim == 32 and length == "long"
    pattern = [1568, 512, 1568, 300] if is_decoder else [longest * share // 100 for share in (80, 100, 86, 93)]
    ends = itertools.accumulate(itertools.cycle([size - draw.seed % 16 for size in pattern]), initial=0)
    bounds = [*itertools.takewhile(lambda end: end < tokens, ends), tokens]
    return _arguments(draw, variant, [end - start for start, end in itertools.pairwise(bounds)], has_bias=True)


def hard_examples(draw: Draw, variant: Variant) -> list[tuple]:
    """Logits that are very sharp, and far below zero, on the lengths that have broken other kernels."""
    packing = AttentionVariant(*variant).packing
    lengths = [161, 161] if packing == "even" else [192, 0, 130, 1, 70]
    if packing == "cls":
        lengths *= FEW_QUERIES  # over a handful of queries, the ratio of two largest errors is left to chance
    sharp = _arguments(draw, variant, lengths)
    negative = _arguments(draw, variant, lengths)
    with torch.no_grad():
        for part in _queries_and_keys(sharp):
            part.mul_(6)
        queries, keys = _queries_and_keys(negative)
        queries.add_(5)
        keys.sub_(5)
    return [sharp, negative]


def _queries_and_keys(arguments: tuple) -> tuple[Tensor, Tensor]:
    packed, queries = arguments[:2]
    return packed[:, 0] if queries is None else queries, packed[:, -2]


def _arguments(draw: Draw, variant: Variant, lengths: list[int], has_bias: bool = False) -> tuple:
    head_dim, _length, packing, _order, keys = AttentionVariant(*variant)
    heads = {64: 12, 32: 16}.get(head_dim, 4)  # the base encoder's and decoder's
    cu_keys = _bounds(lengths, draw.device)
    longest = max(lengths, default=0)
    weights = draw.normal(sum(lengths), dtype=torch.float32).exp() if keys == "weighted" else None
    if packing in ("even", "ragged"):
        qkv = draw.leaf(sum(lengths), 3, heads, head_dim)
        qkv_bias = draw.leaf(3 * heads * head_dim, dtype=torch.float32) if has_bias else None
        return qkv, None, cu_keys, cu_keys, longest, longest, qkv_bias, weights
    counts = [1 if packing == "cls" else 3 * length // 4 for length in lengths]
    packed = draw.leaf(sum(lengths), 2, heads, head_dim)
    queries = draw.leaf(sum(counts), heads, head_dim)
    return packed, queries, cu_keys, _bounds(counts, draw.device), longest, max(counts, default=0), None, weights


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
