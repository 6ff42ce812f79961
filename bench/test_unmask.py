import pytest

from tvlt_kernels import unmask
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.unmask import OP

from .support import DEVICE, DTYPE, OURS, PYTORCH, on_gpu


@pytest.mark.parametrize("contender", OURS + PYTORCH)
@pytest.mark.parametrize("tokens", [2080, on_gpu(14_567), on_gpu(66_560)])
def test_unmask(race, tokens, direction, contender):
    arguments = OP.example(Draw(DEVICE, DTYPE), (512,), tokens)
    race(
        f"unmask: {tokens:,} x 512, {direction}",
        contender,
        unmask if contender in OURS else OP.reference,
        arguments,
        lambda: OP.reference(*arguments),
        backward=direction != "forward",
        traffic=(1 if direction == "forward" else 2)
        * (4 * 512 * tokens + sum(tensor.nbytes for tensor in arguments[:3])),
    )
