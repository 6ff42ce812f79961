import pytest

from tvlt_kernels import add_layer_norm
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.add_layer_norm import OP

from .support import DEVICE, DTYPE, OURS, PYTORCH, on_gpu


@pytest.mark.parametrize("contender", OURS + PYTORCH)
@pytest.mark.parametrize(
    ("tokens", "width"), [(520, 768), on_gpu(66_592, 768), on_gpu(66_560, 512), on_gpu(14_567, 1024)]
)
def test_add_layer_norm(race, tokens, width, direction, contender):
    arguments = OP.example(Draw(DEVICE, DTYPE), (width,), tokens)
    wide_and_narrow = (2, 2) if direction == "forward" else (5, 4)  # tensors read or written
    race(
        f"add_layer_norm: {tokens:,} x {width}, {direction}",
        contender,
        (lambda *arguments: add_layer_norm(*arguments[:6])) if contender in OURS else OP.reference,
        arguments,
        lambda: OP.reference(*arguments),
        backward=direction != "forward",
        traffic=tokens * width * (4 * wide_and_narrow[0] + DTYPE.itemsize * wide_and_narrow[1]),
    )
