import dataclasses

import pytest
import torch
from hypothesis import strategies as st

from bench.resources import configurations
from tvlt_kernels.backend.measure import Accuracy
from tvlt_kernels.backend.requirements import architecture

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")

FLOAT32_DOT = pytest.param(
    torch.float32, marks=pytest.mark.skipif(HAS_GPU, reason="on a GPU this kernel takes half precision only")
)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
every_dot_dtype = pytest.mark.parametrize("dtype", [FLOAT32_DOT, torch.float16, torch.bfloat16], ids=str)

seeds = st.integers(0, 2**16)
# Nothing, one, and either side of every tile size.
token_counts = st.sampled_from([0, 1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 150])
# Video as uint8 and as floats, both shapes of audio patch, and a patch that fills no tile.
patch_variants = st.sampled_from(
    [(3, 224, 16, 16, 1), (3, 32, 16, 16, 4), (1, 128, 16, 16, 4), (1, 128, 2, 128, 2), (3, 28, 7, 7, 1)]
)


def strided(tensor):
    """The same values, with no dimension dense."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
        return tensor
    return torch.stack([tensor.detach()] * 2, -1)[..., 1].requires_grad_(tensor.requires_grad)


def every_candidate(op, variant):
    """(back end, configurations) for each candidate of each kernel, amid the defaults of its architecture."""
    narrowed = dataclasses.replace(op, base_variants=[variant], other_variants=[])
    seen = []
    for card in (86, 90):
        marks = pytest.mark.skipif(HAS_GPU and card == 90 != architecture(DEVICE), reason="needs Hopper's TMA")
        for _variant, backend, configs in configurations(narrowed, card, True):
            if (backend.name, configs) not in seen:
                seen.append((backend.name, configs))
                yield pytest.param(variant, backend.name, configs, marks=marks, id=f"{variant}-{card}-{len(seen)}")


def assert_kernel_is_accurate(op, variant, arguments, *, scatter=False, backend=None, configs=None):
    """Outputs and gradients, against float64, within twice PyTorch's own error."""
    accuracy = Accuracy(op, arguments)
    if scatter:  # the same values, held to the same bar
        accuracy.arguments = tuple(map(strided, accuracy.arguments))
        accuracy.d_outputs = list(map(strided, accuracy.d_outputs))
    backend = op.backend(backend) if backend else op.backends[0]
    configs = configs or backend.default_configs(variant, architecture(DEVICE))
    errors = accuracy.errors(op.observed(backend.configured(configs)))
    assert all(error <= allowed for error, allowed in zip(errors, accuracy.allowed, strict=True)), (
        f"errors {errors}, allowed {accuracy.allowed}"
    )
