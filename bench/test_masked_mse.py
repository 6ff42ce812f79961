import pytest

from tvlt_kernels import masked_mse
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.masked_mse import OP
from tvlt_kernels.ops.patches import AUDIO_PATCHES, VIDEO_PATCHES

from .support import DEVICE, DTYPE, OURS, PYTORCH, on_gpu


def ours(prediction, source, index, heights, patch_size):
    return masked_mse(prediction, source, index, patch_size, heights)


@pytest.mark.parametrize("contender", OURS + PYTORCH)
@pytest.mark.parametrize(("kind", "patches"), [("video", 1176), on_gpu("video", 37_632), on_gpu("audio", 12_288)])
def test_masked_mse(race, kind, patches, direction, contender):
    arguments = OP.example(Draw(DEVICE, DTYPE), VIDEO_PATCHES if kind == "video" else AUDIO_PATCHES, patches)
    prediction, source = arguments[:2]
    read = prediction.nbytes + prediction.numel() * source.itemsize
    race(
        f"masked_mse: {patches:,} {kind} patches, {direction}",
        contender,
        ours if contender in OURS else OP.reference,
        arguments,
        lambda: OP.reference(*arguments),
        backward=direction != "forward",
        traffic=read if direction == "forward" else 2 * read + prediction.nbytes,
    )
