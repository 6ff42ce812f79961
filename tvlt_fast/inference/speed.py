"""The two ways to trade a little accuracy for speed, int8 and merged patches, and `fast`, which turns on both."""

import contextlib
import copy
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import SettingError
from ..models import int8
from ..models.base import Model
from ..models.merging import merge_threshold_of
from ..models.transformer import Block

FAST_THRESHOLD = 6.0  # grey levels
SLOW_SECONDS = 20

logger = logging.getLogger("tvlt_fast")
AnyModel = TypeVar("AnyModel", bound=Model)


def apply_speed_options(model: AnyModel, options: dict[str, Any]) -> tuple[AnyModel, dict[str, Any]]:
    """Take `fast` and `merge_threshold` out of the options. Return a model that merges so, and the other options.

    `fast` only fills in what is not given, and leaves a threshold that the model was trained with. The model that is
    passed in stays as it is, and shares its weights with the one returned.
    """
    options = dict(options)
    can_merge = hasattr(model.config, "merge_threshold")
    threshold = options.pop("merge_threshold", None)
    if options.pop("fast", False):
        options.setdefault("precision", "int8")
        if threshold is None and can_merge:
            threshold = merge_threshold_of(model) or FAST_THRESHOLD
    if threshold is None or threshold == merge_threshold_of(model):
        return model, options
    if not can_merge:
        raise SettingError(f"merge_threshold is for TVLT, and this is a {model.name} model")
    merging = copy.copy(model)
    merging.config = dataclasses.replace(model.config, merge_threshold=threshold)
    return merging, options


def quantize_blocks(model: nn.Module, device: torch.device) -> list[Block]:
    """Make the model's blocks run in int8, with their weights as they are now, if this device gains by it.

    Returns those that now do. Setting a block's `quantized` to None undoes it.
    """
    if not int8.can_run(device):
        return []
    blocks = [module for module in model.modules() if isinstance(module, Block) and module.quantized is None]
    for block in blocks:
        block.quantized = block.to_int8()
    left = [block for block in blocks if block.quantized is None and not block.options.rms_norm]
    if left:
        logger.warning("%d blocks do not run in int8, as they have hooks or layers such as LoRA's", len(left))
    return [block for block in blocks if block.quantized is not None]


@contextlib.contextmanager
def in_int8(model: nn.Module, device: torch.device) -> Iterator[None]:
    blocks = quantize_blocks(model, device)
    try:
        yield
    finally:
        for block in blocks:
            block.quantized = None


class SlowJobHint:
    """Mentions `--fast`, once in a process, when a job that could use it has kept a CPU busy for a while."""

    def __init__(self, model: Model, precision: str, device: torch.device) -> None:
        can_merge_more = hasattr(model.config, "merge_threshold") and not merge_threshold_of(model)
        would_gain = can_merge_more or int8.is_faster_than_float32()
        self._applies = device.type == "cpu" and precision == "auto" and would_gain
        self._began = time.thread_time()  # which does not count a wait for the decoding

    def check(self) -> None:
        if self._applies and time.thread_time() - self._began > SLOW_SECONDS:
            _mention_fast()


@functools.cache
def _mention_fast() -> None:
    logger.warning(
        "On a CPU, --fast (fast=True) is several times faster, with nearly the same answers: see docs/cpu.md"
    )
