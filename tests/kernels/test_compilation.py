"""Every shipped tile compiles for the RTX A6000 and the H100, fits, and neither races nor spills in its loop."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from bench import sass
from bench.resources import SHARED_BYTES
from tests.null_gpu import build
from tvlt_kernels.backend.op import OPS

ROOT = Path(__file__).parents[2]


def compiling_python(*arguments):
    """A new process, since this one may have defined its kernels for the interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TRITON_CACHE_DIR"] = str(build.folder() / "triton")  # the null GPU's tests need the same binaries
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment, text=True)


def defined_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("tvlt_kernels.device_code.")]
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, triton.KernelInterface)
    }


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("options", ["--dtype=bfloat16 --all-tiles", "--dtype=float16"])
def test_kernels_compile_and_fit(architecture, options):
    rows = json.loads(compiling_python("-m", "bench.resources", str(architecture), "--json", *options.split()))
    assert {row["kernel"] for row in rows} == defined_kernels()
    assert len(defined_kernels()) >= len(OPS)
    assert [row for row in rows if row["shared_bytes"] > SHARED_BYTES[architecture]] == []
    # Attention's largest tiles spill a few registers, outside the loop that takes the time.
    assert [row for row in rows if row["spilled_bytes"] > (64 if "attention" in row["kernel"] else 0)] == []
    assert [row for row in rows if row["spills_in_main_loop"]] == []
    assert [row for row in rows if row["races"]] == []
    with_products = [row for row in rows if "BLOCK_K" in row["constants"] or "_gradient_" in row["kernel"]]
    with_products += [row for row in rows if row["kernel"] == "attention_forward_kernel"]
    assert with_products
    assert all(row["tensor_cores"] for row in with_products)
    assert any(row["tma"] for row in rows) == (architecture == 90)


PIPELINED_LOOP = """
/*0000*/ LDSM.16.M88.4 R{first}, [R2] ;
/*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
/*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
/*0030*/ @P0 BRA 0x0 ;
/*0040*/ EXIT ;
"""


@pytest.mark.parametrize(("first", "pending", "races"), [(8, 1, [0]), (28, 1, [0]), (12, 1, []), (8, 0, [])])
def test_a_write_under_the_last_iterations_product_is_a_race(first, pending, races):
    assert sass.wgmma_races(sass.parse(PIPELINED_LOOP.format(first=first, pending=pending))) == races


LENGTHS_CHANGE = """
import torch
from bench.resources import compiling_for, configurations
from tvlt_kernels.backend.measure import training_work
from tvlt_kernels.backend.op import OPS, Draw

with compiling_for(90) as compiled:
    for tokens in (50, 2, 64, 577):
        for op in OPS.values():
            for variant, backend, configs in configurations(op, 90, every_candidate=False):
                arguments = op.example(Draw("cpu", torch.bfloat16), variant, tokens)
                training_work(op.observed(backend.configured(configs)), arguments)()
        print(len(compiled))
"""


@pytest.mark.slow
def test_new_lengths_compile_nothing_new():
    first, *later = map(int, compiling_python("-c", LENGTHS_CHANGE).split())
    assert first > 0
    assert later == [first] * 3
