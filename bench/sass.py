"""Reads a compiled kernel's machine code."""

import collections
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

# Their first operand is no register that they write. HGMMA's is, but the hardware orders those writes.
NO_RESULT = ("BAR", "BRA", "HGMMA", "LDGSTS", "RED", "REDG", "ST", "STG", "STL", "STS", "STSM", "WARPSYNC")
MOST_GROUPS = 12  # in flight at once; the limit keeps the search finite


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def target(self) -> int:
        """Of a branch."""
        return int(self.operands[-1].rpartition("0x")[2], 16)


def cuobjdump(binary: Any, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def parse(listing: str) -> list[Instruction]:
    instructions = []
    for address, predicate, opcode, operands in re.findall(r"/\*(\w{4,})\*/\s+(@\S+\s+)?([\w.]+)([^;]*);", listing):
        name, *modifiers = opcode.split(".")
        instructions.append(
            Instruction(int(address, 16), bool(predicate), name, modifiers, operands.strip().split(", "))
        )
    return instructions


def busiest_loop(code: list[Instruction]) -> collections.Counter:
    """The instructions, by name, of the loop that has the most tensor-core ones and holds no other such loop."""
    last_exit = max(line.address for line in code if line.name == "EXIT")  # retries of waits come after it
    loops = [
        collections.Counter(line.name for line in code if branch.target <= line.address <= branch.address)
        for branch in code
        if branch.name == "BRA" and branch.address < last_exit
    ]
    return max(loops, key=lambda loop: loop["HMMA"] + loop["HGMMA"], default=collections.Counter())


def wgmma_races(code: list[Instruction]) -> list[int]:
    """The addresses that, on some path, write a register of one of Hopper's products while it is still in flight.

    Triton can pipeline a product whose left operand is in registers in this way (triton-lang/triton#9433). The result
    is wrong only now and then, so no check of the values can be trusted to show it.
    """
    by_address = {line.address: line for line in code}
    races = set()
    seen = set()
    # A state is an address, the registers of each committed group of products, and those of the open group.
    waiting = [(0, (), frozenset())]
    while waiting:
        state = waiting.pop()
        if state in seen or state[0] not in by_address:
            continue
        seen.add(state)
        address, committed, uncommitted = state
        line = by_address[address]
        if line.name == "HGMMA":
            columns = int(line.modifiers[0].split("x")[1])
            uncommitted |= _registers(line.operands[0], columns // 2) | _registers(line.operands[1], 4)
            if "gsb0" in line.operands[-1]:
                committed = (*committed, uncommitted)[-MOST_GROUPS:]
                uncommitted = frozenset()
        elif line.name == "WARPGROUP" and "DEPBAR" in line.modifiers:
            pending = int(line.operands[-1], 16)
            committed = committed[-pending:] if pending else ()
        elif _written(line) & uncommitted.union(*committed):
            races.add(address)
        waiting += [(successor, committed, uncommitted) for successor in _successors(line)]
    return sorted(races)


def _registers(operand: str, count: int) -> frozenset[int]:
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(line: Instruction) -> frozenset[int]:
    if line.name in NO_RESULT:
        return frozenset()
    modifiers = set(line.modifiers)
    if line.name == "HMMA" or modifiers & {"128", "4"}:
        count = 4
    elif modifiers & {"64", "2", "WIDE"} or (line.name == "CS2R" and "32" not in modifiers):
        count = 2
    else:
        count = 1
    has_predicate_first = line.name in ("ATOMG", "LOP3", "SHFL") and line.operands[0].startswith("P")
    return _registers(line.operands[1 if has_predicate_first else 0], count)


def _successors(line: Instruction) -> list[int]:
    following = line.address + 16
    if line.name == "BRA":
        is_conditional = line.is_predicated or len(line.operands) > 1
        return [line.target, following] if is_conditional else [line.target]
    return [] if line.name == "EXIT" and not line.is_predicated else [following]
