"""Every configuration that tuning can pick is right, Hopper's included, which the interpreter can run too."""

import pytest
import torch

from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, every_candidate
from tvlt_kernels import cumulative_lengths
from tvlt_kernels.backend.op import OPS, Draw

# On a CPU, sizes that are quick to interpret and still fill a tile and start another.
SMALL = {
    "add_layer_norm": [(96,)],
    "add_layer_norm_folded": [(96,)],
    "attention": [(64, "long", "ragged"), (32, "long", "ragged")],
    "masked_mse": [(1, 128, 16, 16, 4)],
    "mlp": [(72, 264, "gelu")],
    "patch_embedding": [(1, 128, 16, 16, 4, 32)],
    "unmask": [(32,)],
}


def cases():
    for name, small in SMALL.items():
        for variant in OPS[name].base_variants if HAS_GPU else small:
            for case in every_candidate(OPS[name], variant):
                yield pytest.param(name, *case.values, marks=case.marks, id=f"{name}-{case.id}")


def test_no_op_with_candidates_is_left_out():
    assert SMALL.keys() == {name for name, op in OPS.items() if op.backends[0].candidates}


@pytest.mark.parametrize(("name", "variant", "backend", "configs"), list(cases()))
def test_every_candidate_is_right(name, variant, backend, configs):
    draw = Draw(DEVICE, torch.bfloat16)
    arguments = OPS[name].example(draw, variant, 4500 if HAS_GPU else 270 if name == "mlp" else 70)
    if name == "attention" and not HAS_GPU:
        bounds = cumulative_lengths([3, 147], DEVICE)
        arguments = draw.leaf(150, 3, 2, variant[0]), None, bounds, bounds, 147, 147, None, None
    assert_kernel_is_accurate(OPS[name], variant, arguments, backend=backend, configs=configs)
