"""Compile the Triton kernels for a card that need not be present, and report what each one uses.

python -m bench.resources 86 [--dtype float16] [--all-tiles] [--op attention] [--loops] [--json]
"""

import argparse
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tvlt_kernels.backend.measure import training_work
from tvlt_kernels.backend.op import OPS, Backend, Config, Draw, Op, Variant
from tvlt_kernels.device_code.launch import use_safe_assembler

from . import sass

SHARED_BYTES = {86: 101_376, 90: 232_448}  # the most that a block may have


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[dict[str, Any]]:
    """Turn every launch into a compilation, specialised as the real one would be. Yields {hash: kernel}."""
    use_safe_assembler(architecture)
    compiled = {}
    run = JITFunction.run

    def compile_only(kernel: JITFunction, *arguments: Any, warmup: bool, **constants: Any) -> None:
        binary = run(kernel, *arguments, warmup=True, **constants)
        binary.constants = {
            name: value for name, value in constants.items() if name not in ("grid", "enable_fp_fusion")
        }
        compiled[binary.hash] = binary

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled


def machine_code(binary: Any) -> list[sass.Instruction]:
    return sass.parse(sass.cuobjdump(binary, "-sass"))


def describe(binary: Any) -> dict[str, Any]:
    counts = dict(re.findall(r"(REG|STACK):(\d+)", sass.cuobjdump(binary, "-res-usage")))
    has_wgmma = "wgmma" in binary.asm["ptx"]
    code = machine_code(binary) if has_wgmma or int(counts["STACK"]) else []
    main_loop = sass.busiest_loop(code) if code else collections.Counter()
    return {
        "kernel": binary.name,
        "constants": binary.constants,
        "registers": int(counts["REG"]),
        "spilled_bytes": int(counts["STACK"]),
        "spills_in_main_loop": main_loop["LDL"] + main_loop["STL"],
        "shared_bytes": binary.metadata.shared,
        "tensor_cores": "mma." in binary.asm["ptx"],
        "tma": "cp.async.bulk.tensor" in binary.asm["ptx"],
        "races": sass.wgmma_races(code) if has_wgmma else [],
    }


def configurations(
    op: Op, architecture: int, every_candidate: bool
) -> Iterator[tuple[Variant, Backend, dict[str, Config]]]:
    """Each Triton back end's defaults on each variant, and on the base variants each other candidate in their midst."""
    for variant, backend in itertools.product((*op.base_variants, *op.other_variants), op.backends):
        if backend.candidates:
            defaults = backend.default_configs(variant, architecture)
            yield variant, backend, defaults
            if every_candidate and variant in op.base_variants:
                for kernel, configs in backend.candidates(variant, architecture).items():
                    for config in configs[1:]:
                        yield variant, backend, defaults | {kernel: config}


def compile_ops(
    architecture: int, dtype: torch.dtype, names: list[str], every_candidate: bool, share: slice = slice(None)
) -> dict[str, Any]:
    """Fills Triton's cache too. Several processes can each take a `share` of the configurations."""
    jobs = [(OPS[name], *job) for name in names for job in configurations(OPS[name], architecture, every_candidate)]
    with compiling_for(architecture) as compiled:
        for op, variant, backend, configs in jobs[share]:
            for arguments in op.examples(Draw("cpu", dtype), variant, 50):
                training_work(op.observed(backend.configured(configs)), arguments)()
    return compiled


def triton_ops() -> list[str]:
    return [name for name, op in OPS.items() if any(backend.candidates for backend in op.backends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", type=int, help="86 for the RTX A6000, 90 for the H100")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--op", choices=triton_ops(), action="append")
    parser.add_argument("--all-tiles", action="store_true", help="the candidates for tuning too")
    parser.add_argument("--loops", action="store_true", help="also count the instructions of each kernel's main loop")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    compiled = compile_ops(args.architecture, getattr(torch, args.dtype), args.op or triton_ops(), args.all_tiles)
    rows = [describe(binary) for binary in compiled.values()]
    if args.json:
        print(json.dumps(rows))
        return
    print(f"{'kernel':34}registers  spilled   shared  constants")
    for row, binary in zip(rows, compiled.values(), strict=True):
        constants = " ".join(f"{name}={value}" for name, value in row["constants"].items())
        print(f"{row['kernel']:34}{row['registers']:9}{row['spilled_bytes']:9}{row['shared_bytes']:9}  {constants}")
        if row["races"]:
            print(f"    overwrites a product in flight at {', '.join(map(hex, row['races']))}")
        if args.loops and row["tensor_cores"]:
            loop = sass.busiest_loop(machine_code(binary))
            commonest = ", ".join(f"{count} {name}" for name, count in loop.most_common(14))
            print(f"    {loop.total()} instructions: {commonest}")


if __name__ == "__main__":
    main()
