"""The probe's verdict on each kind of block, kept by fingerprint, and what each accelerated block last did."""

import dataclasses
import functools
import logging
import threading
import weakref

import torch
from torch import nn

from .fingerprint import STATUS, fingerprint
from .int8 import QuantizedCopy
from .layouts import LAYOUTS
from .probe import Declined, Plan, probe
from .snapshot import Snapshot

MAX_PROBES = 32  # of one block. A setting that changes at every step would otherwise cost a probe a step.

logger = logging.getLogger("tvlt_fast")
blocks: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # all that are accelerated

_verdicts: dict[tuple, Plan | str] = {}
_probing = threading.Lock()  # a probe seeds the global generator, and DataParallel calls blocks from several threads


@dataclasses.dataclass
class Status:
    layout_name: str
    always: bool  # run on our ops even where they gain nothing
    plan: Plan  # when it was accelerated
    wants_int8: bool = False
    quantized: QuantizedCopy | None = None
    obstacle: str | None = None  # why its last call ran its own code
    verdict: Plan | str | None = None  # at its last call in a forward pass
    snapshot: Snapshot | None = None  # of the block as it was for that verdict
    probes: int = 0


def status_of(block: nn.Module) -> Status | None:
    return getattr(block, STATUS, None)


def plan_for(block: nn.Module, layout_name: str) -> Plan | str:
    """Decide how to run the block as it is now, or say why it must keep its own code."""
    return _verdict(fingerprint(block, layout_name), block)


def plan_for_call(block: nn.Module, status: Status) -> Plan | str:
    if torch.compiler.is_compiling():
        return _constant_verdict(fingerprint(block, status.layout_name))
    # Activation checkpointing must see the same code again, though a hook that records attention maps may be gone.
    is_recomputing = torch._C._current_graph_task_id() != -1
    if is_recomputing and isinstance(status.verdict, str):
        return status.verdict
    if status.verdict is None or status.snapshot is None or not status.snapshot.matches(block):
        status.verdict = plan_for(block, status.layout_name)
        snapshot = Snapshot(block, LAYOUTS[status.layout_name])
        status.snapshot = snapshot if snapshot.can_be_kept else None
    return status.verdict


def note_call(block: nn.Module, status: Status, obstacle: str | None) -> None:
    if not torch.compiler.is_compiling():
        _note(block, obstacle)
    elif obstacle is not None:  # else the verdict has noted it, and a fingerprint is slow to trace
        _note_compiled_call(fingerprint(block, status.layout_name), obstacle)


def _verdict(key: tuple, block: nn.Module) -> Plan | str:
    verdict = _verdicts.get(key)
    status = status_of(block)
    if verdict is None:
        if status is not None:
            if status.probes == MAX_PROBES:
                return "its settings keep changing"
            status.probes += 1
        with _probing:
            try:
                verdict = _verdicts.get(key) or probe(block, key[0])
            except Declined as reason:
                verdict = str(reason)
            _verdicts[key] = verdict
    return verdict


def _note(block: nn.Module, obstacle: str | None) -> None:
    getattr(block, STATUS).obstacle = obstacle
    if obstacle is not None:
        _warn_once(type(block).__name__, obstacle)


@functools.cache
def _warn_once(kind: str, obstacle: str) -> None:
    logger.warning("%s runs its own code: %s", kind, obstacle)


@functools.cache
def warn_not_int8(kind: str, obstacle: str) -> None:
    logger.warning("%s does not run in int8: %s", kind, obstacle)


# These two run while torch.compile traces. Given the block itself, it would tie the graph to that one block,
# and blocks that are compiled one by one could not share a graph.


@torch.compiler.assume_constant_result
def _constant_verdict(key: tuple) -> Plan | str:
    alike = _blocks_like(key)
    for block in alike:
        _note(block, None)
    return _verdict(key, alike[0]) if alike else "it is changed inside the compiled code"


@torch.compiler.assume_constant_result
def _note_compiled_call(key: tuple, obstacle: str | None) -> bool:
    for block in _blocks_like(key):
        _note(block, obstacle)
    return True


def _blocks_like(key: tuple) -> list[nn.Module]:
    layout_name = key[0]
    same_layout = [block for block in blocks if getattr(block, STATUS).layout_name == layout_name]
    return [block for block in same_layout if fingerprint(block, layout_name) == key]
