import pytest

from tvlt_kernels import mlp
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.mlp import OP

from .support import DEVICE, DTYPE, OURS, PYTORCH, on_gpu, passes


@pytest.mark.parametrize("contender", OURS + PYTORCH)
@pytest.mark.parametrize(
    ("tokens", "width"), [(520, 768), on_gpu(66_592, 768), on_gpu(66_560, 512), on_gpu(14_567, 1024)]
)
def test_mlp(race, tokens, width, direction, contender):
    arguments = OP.example(Draw(DEVICE, DTYPE), (width, 4 * width, "gelu"), tokens)
    race(
        f"mlp: {tokens:,} x {width}, {direction}",
        contender,
        mlp if contender in OURS else OP.reference,
        arguments,
        lambda: OP.reference(*arguments),
        backward=direction != "forward",
        flops=passes(direction) * 16 * tokens * width**2,
    )
