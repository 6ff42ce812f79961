import pytest
import torch
from hypothesis import strategies as st

from tvlt_kernels.backend.measure import Accuracy
from tvlt_kernels.backend.tiles import default_tiles
from tvlt_kernels.backend.trial import architecture, with_tiles

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")

BFLOAT16 = pytest.param(
    torch.bfloat16,
    marks=pytest.mark.skipif(not HAS_GPU, reason="the interpreter's bfloat16 is wrong; it is only compiled here"),
)
FLOAT32_DOT = pytest.param(
    torch.float32, marks=pytest.mark.skipif(HAS_GPU, reason="on a GPU this kernel takes half precision only")
)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16], ids=str)
every_dot_dtype = pytest.mark.parametrize("dtype", [FLOAT32_DOT, torch.float16, BFLOAT16], ids=str)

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


def assert_kernel_is_accurate(op, variant, arguments, *, scatter=False, tiles=None):
    """Outputs and gradients, against float64, within twice PyTorch's own error."""
    accuracy = Accuracy(op, arguments)
    if scatter:  # the same values, held to the same bar
        accuracy.arguments = tuple(map(strided, accuracy.arguments))
        accuracy.d_outputs = list(map(strided, accuracy.d_outputs))
    errors = accuracy.errors(with_tiles(op, tiles or default_tiles(op.name, variant, architecture(DEVICE))))
    assert all(error <= allowed for error, allowed in zip(errors, accuracy.allowed, strict=True)), (
        f"errors {errors}, allowed {accuracy.allowed}"
    )
