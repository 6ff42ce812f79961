"""Compile the Triton kernels for a card that need not be present, and report what each one uses.

python -m bench.resources 86 [--dtype float16] [--all-tiles] [--op attention] [--json]
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tvlt_kernels.backend.measure import draw_output_gradients, forward_and_backward
from tvlt_kernels.backend.op import OPS, Draw
from tvlt_kernels.backend.tiles import candidate_tiles, default_tiles
from tvlt_kernels.backend.trial import with_tiles


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[dict[str, Any]]:
    """Turn every launch into a compilation, specialised as the real one would be. Yields {hash: kernel}."""
    compiled, run = {}, JITFunction.run

    def compile_only(kernel: JITFunction, *arguments: Any, warmup: bool, **constants: Any) -> None:
        binary = run(kernel, *arguments, warmup=True, **constants)
        binary.constants = {name: value for name, value in constants.items() if name != "grid"}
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


def describe(binary: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    counts = {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}
    return {
        "kernel": binary.name,
        "constants": binary.constants,
        "registers": counts["REG"],
        "spilled_bytes": counts["STACK"],
        "shared_bytes": binary.metadata.shared,
        "tensor_cores": "mma." in binary.asm["ptx"],
    }


def compile_ops(architecture: int, dtype: torch.dtype, names: list[str], all_tiles: bool) -> dict[str, Any]:
    with compiling_for(architecture) as compiled:
        for op in (OPS[name] for name in names):
            for variant in op.base_variants:
                arguments = op.example(Draw("cpu", dtype), variant, 50)
                d_outputs = draw_output_gradients(op.reference, arguments)
                defaults = default_tiles(op.name, variant, architecture)
                for kernel, tiles in candidate_tiles(op.name, variant, architecture).items():
                    for tile in tiles if all_tiles else tiles[:1]:
                        forward_and_backward(with_tiles(op, defaults | {kernel: tile}), arguments, d_outputs)
    return compiled


def main() -> None:
    triton_ops = [name for name, op in OPS.items() if not op.extension]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", type=int, help="86 for the RTX A6000, 90 for the H100")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--op", choices=triton_ops, action="append")
    parser.add_argument("--all-tiles", action="store_true", help="the candidates for tuning too")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    compiled = compile_ops(args.architecture, getattr(torch, args.dtype), args.op or triton_ops, args.all_tiles)
    rows = [describe(binary) for binary in compiled.values()]
    if args.json:
        print(json.dumps(rows))
        return
    print(f"{'kernel':34}registers  spilled   shared  constants")
    for row in rows:
        constants = " ".join(f"{name}={value}" for name, value in row["constants"].items())
        print(f"{row['kernel']:34}{row['registers']:9}{row['spilled_bytes']:9}{row['shared_bytes']:9}  {constants}")


if __name__ == "__main__":
    main()
