"""A masked autoencoder's decoder input: encoded tokens where patches were kept, mask tokens elsewhere."""

import torch
from torch import Tensor

from ..backend import requirements
from ..backend.choice import run
from ..backend.op import Backend, Draw, Op, Variant, define
from ..device_code import unmask as kernels
from ..device_code.launch import divide_up
from ..tensors import INTEGERS, check_tensor, check_values, to_device


def unmask(
    kept: Tensor, mask_tokens: Tensor, positions: Tensor, sources: Tensor, targets: Tensor, tokens: int
) -> Tensor:
    """Returns [tokens, width] in the dtype of `positions`.

    `sources` and `targets` are [clips, slots], best on the host. Row targets[clip, slot] of the result is
    positions[slot] plus kept[sources[clip, slot]], or plus mask_tokens[slot] where that source is -1.
    A slot that a clip lacks has -1 in both. Each row of `kept` and of the result is named exactly once.
    """
    check_tensor("kept", kept, ("kept tokens", "width"))
    check_tensor("positions", positions, ("slots", kept.shape[1]), device=kept.device)
    check_tensor("mask_tokens", mask_tokens, positions.shape, device=kept.device)
    check_tensor("sources", sources, ("clips", positions.shape[0]), INTEGERS)
    check_tensor("targets", targets, sources.shape, INTEGERS, sources.device)
    _check_names_each_row_once(sources, kept.shape[0], "sources must name each row of kept once, or hold -1")
    _check_names_each_row_once(targets, tokens, "targets must name each row of the result once, or hold -1")
    check_values((sources < 0) | (targets >= 0), "a slot with a source needs a target")
    plan = to_device(sources.long(), kept.device), to_device(targets.long(), kept.device)
    return run(OP, kept.shape[1:], kept.device, kept.dtype, kept, mask_tokens, positions, *plan, tokens)


def _check_names_each_row_once(rows: Tensor, count: int, message: str) -> None:
    rows = rows.flatten().long()
    check_values((rows >= -1) & (rows < count), message)
    check_values(rows.new_zeros(count + 1).scatter_add(0, rows + 1, torch.ones_like(rows))[1:] == 1, message)


def reference(
    kept: Tensor, mask_tokens: Tensor, positions: Tensor, sources: Tensor, targets: Tensor, tokens: int
) -> Tensor:
    # Inverting `targets` by a scatter, with a spare row for the -1s, keeps every shape known in advance.
    cells = torch.arange(targets.numel(), device=targets.device)
    cell = cells.new_empty(tokens + 1).scatter(0, targets.flatten() + 1, cells)[1:]
    source = sources.flatten()[cell]
    slot = cell % targets.shape[1]
    choices = torch.cat([kept.to(positions.dtype), mask_tokens.to(positions.dtype)])
    chosen = choices.index_select(0, torch.where(source >= 0, source, kept.shape[0] + slot))
    return chosen + positions.index_select(0, slot)


def _example(draw: Draw, variant: Variant, tokens: int) -> tuple:
    slots = min(divide_up(tokens, 3), 1568)
    cells = divide_up(tokens, slots) * slots
    rows = draw.permutation(cells).view(-1, slots)
    sources = rows.where(rows < tokens // 4, -1)
    targets = rows.where(rows < tokens, -1)
    tables = (draw.leaf(slots, *variant, dtype=torch.float32) for _ in range(2))
    return draw.leaf(tokens // 4, *variant), *tables, sources, targets, tokens


BACKENDS = (Backend("triton", "kernel", kernels.unmask, requirements.TRITON, kernels.candidates),)
OP = define(Op("unmask", reference, BACKENDS, _example, base_variants=((512,),)))
