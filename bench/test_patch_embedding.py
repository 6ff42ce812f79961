import pytest
import torch
import torch.nn.functional as F

from tvlt_kernels import patch_embedding
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.patch_embedding import OP

from .support import DEVICE, DTYPE, OURS, on_gpu


def embed_then_gather(video, index, weight, positions):
    every = F.conv2d((video.flatten(0, 1) / 127.5 - 1).to(weight.dtype), weight, stride=16).flatten(2).mT
    return (every.reshape(len(video), -1, len(weight)) + positions).flatten(0, 1).index_select(0, index)


def gather_then_embed(video, index, weight, positions):
    return OP.reference(video, index, None, weight, positions)


CONTENDERS = dict.fromkeys(OURS, patch_embedding) | {
    "eager embed, then gather": embed_then_gather,
    "compiled embed, then gather": embed_then_gather,
    "compiled gather, then embed": gather_then_embed,
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(
    ("clips", "frames", "kept"), [(1, 8, 49), on_gpu(32, 8, 49), on_gpu(32, 8, 196), on_gpu(7, 16, 49)]
)
def test_patch_embedding(race, clips, frames, kept, direction, contender):
    draw = Draw(DEVICE, DTYPE)
    index = draw.normal(clips * frames, 196, dtype=torch.float32).argsort(1)[:, :kept].sort().values
    index = (index + 196 * torch.arange(clips * frames, device=DEVICE)[:, None]).flatten()
    tables = draw.leaf(768, 3, 16, 16, scale=0.05), draw.leaf(frames * 196, 768, dtype=torch.float32)
    arguments = draw.pixels(clips, frames, 3, 224, 224), index, *tables
    race(
        f"patch_embedding: {clips} x {frames} frames, {kept} of 196 kept, {direction}",
        contender,
        CONTENDERS[contender],
        arguments,
        lambda: gather_then_embed(*arguments),
        backward=direction != "forward",
        flops=(1 if direction == "forward" else 2) * 2 * len(index) * 768 * 768,
    )
