import pytest
import torch

from tvlt_fast.ranks import pick_device

DEVICE = pick_device()
HAS_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32

# "tvlt-fast" is what users get, whichever route the trial chose; "tvlt-fast kernel" is always our kernel.
OURS = ["tvlt-fast", "tvlt-fast kernel"]
PYTORCH = ["eager", "compiled"]

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def on_gpu(*values, **options):
    return pytest.param(*values, marks=needs_gpu, **options)


def passes(direction):
    """Matrix products: the backward has two for each of the forward's."""
    return 1 if direction == "forward" else 3
