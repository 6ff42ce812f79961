"""The trial for every op of the base model at once, as `doctor` and `tune` show it."""

from collections.abc import Iterator

import torch

from .choice import label, tried
from .op import OPS
from .trial import Choice


def survey(device: torch.device, dtype: torch.dtype, tune: bool = False) -> Iterator[tuple[str, Choice]]:
    """Run each trial anew and store its outcome. Without `tune`, tiles that were tuned before are kept."""
    for op in OPS.values():
        for variant in op.base_variants:
            its_dtype = op.dtype or dtype
            yield label(op.name, variant, its_dtype), tried(op, variant, device, its_dtype, refresh=True, tune=tune)
