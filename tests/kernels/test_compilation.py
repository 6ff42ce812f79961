"""Every shipped tile compiles for the RTX A6000 and the H100, fits, and does not spill. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tvlt_kernels.backend.op import OPS

ROOT = Path(__file__).parents[2]
SHARED_BYTES = {86: 101_376, 90: 232_448}


def compiling_python(*arguments):
    """A new process, since this one may have defined its kernels for the interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment, text=True)


def defined_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("tvlt_kernels.device_code.")]
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, triton.KernelInterface)
    }


@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("options", ["--dtype=bfloat16 --all-tiles", "--dtype=float16"])
def test_kernels_compile_and_fit(architecture, options):
    rows = json.loads(compiling_python("-m", "bench.resources", str(architecture), "--json", *options.split()))
    assert {row["kernel"] for row in rows} == defined_kernels()
    assert len(defined_kernels()) >= len(OPS)
    assert [row for row in rows if row["shared_bytes"] > SHARED_BYTES[architecture] or row["spilled_bytes"]] == []
    with_products = [row for row in rows if {"DEPTH", "KEYS"} & set(row["constants"])]
    assert with_products
    assert all(row["tensor_cores"] for row in with_products)


LENGTHS_CHANGE = """
import torch
from bench.resources import compiling_for
from tvlt_kernels.backend.measure import draw_output_gradients, forward_and_backward
from tvlt_kernels.backend.op import OPS, Draw
from tvlt_kernels.backend.tiles import default_tiles
from tvlt_kernels.backend.trial import with_tiles

with compiling_for(86) as compiled:
    for tokens in (50, 1, 64, 577):
        for op in OPS.values():
            if not op.extension:
                variant = op.base_variants[-1]
                arguments = op.example(Draw("cpu", torch.bfloat16), variant, tokens)
                kernel = with_tiles(op, default_tiles(op.name, variant, 86))
                forward_and_backward(kernel, arguments, draw_output_gradients(op.reference, arguments))
        print(len(compiled))
"""


def test_new_lengths_compile_nothing_new():
    first, *later = map(int, compiling_python("-c", LENGTHS_CHANGE).split())
    assert first > 0
    assert later == [first] * 3
