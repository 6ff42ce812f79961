import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.benchmark.yardstick import ATTENTION
from tvlt_kernels import attention, cumulative_lengths
from tvlt_kernels.backend.op import Draw, Problem
from tvlt_kernels.ops.attention import OP
from tvlt_kernels.ops.attention_variants import variant_of

from .support import DEVICE, DTYPE, OURS, on_gpu, passes

RAGGED_AUDIO = [frames // 2 for frames in Workload(ragged=True).mel_lengths]
GPU_PEERS = ["SDPA cudnn", "SDPA flash", "varlen_attn", "packed flash", "packed flash-3", "xformers"]
SHAPES = {
    "1 x 520, head 64": ([520], 12, 64),
    "1 x 512, head 32": ([512], 16, 32),
    "32 x 2,081, head 64": ([2081] * 32, 12, 64),
    "32 x 520, head 64": ([520] * 32, 12, 64),
    "32 x 1,568, head 32": ([1568] * 32, 16, 32),
    "32 ragged, head 64": ([1569 + audio for audio in RAGGED_AUDIO], 12, 64),
    "64 ragged, head 32": ([1568] * 32 + RAGGED_AUDIO, 16, 32),
    "7 x 4,001, head 64": ([4001] * 7, 12, 64),
}


def dense(lengths, attend):
    if len(set(lengths)) > 1:
        pytest.skip("this peer does not take packed sequences")

    def run(qkv):
        q, k, v = qkv.unflatten(0, (len(lengths), -1)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v).transpose(1, 2).flatten(0, 1)

    return run


def contender_for(name, lengths, dim, bounds):
    longest = max(lengths)
    if name in OURS:
        return lambda qkv: attention(qkv, bounds, longest)
    if name.startswith("packed "):
        backend = OP.backend(name.removeprefix("packed "))
        variant = variant_of(sum(lengths), dim, len(lengths), longest, None, None)
        if refusal := backend.refusal(Problem(variant, DEVICE, DTYPE)):
            pytest.skip(f"{name}: {refusal}")
        return lambda qkv: backend.run(qkv, None, bounds, bounds, longest, longest, None, None)
    if name == "varlen_attn":
        return lambda qkv: varlen_attn(*qkv.unbind(1), bounds, bounds, longest, longest)
    if name == "xformers":
        xformers = pytest.importorskip("xformers.ops", reason="xformers is not installed")
        blocks = xformers.fmha.attn_bias.BlockDiagonalMask.from_seqlens(lengths)
        return lambda qkv: xformers.memory_efficient_attention(*xformers.unbind(qkv[None], 2), blocks)[0]
    if name.startswith("SDPA "):
        return dense(lengths, sdpa_kernel(ATTENTION[name.removeprefix("SDPA ")])(F.scaled_dot_product_attention))
    return dense(lengths, F.scaled_dot_product_attention)


@pytest.mark.parametrize("contender", [*OURS, "eager", "compiled", *map(on_gpu, GPU_PEERS)])
@pytest.mark.parametrize("shape", [name if name.startswith("1 x") else on_gpu(name) for name in SHAPES])
def test_attention(race, shape, direction, contender):
    lengths, heads, dim = SHAPES[shape]
    qkv = Draw(DEVICE, DTYPE).leaf(sum(lengths), 3, heads, dim)
    bounds = cumulative_lengths(lengths, DEVICE)
    race(
        f"attention: {shape}, {direction}",
        contender,
        contender_for(contender, lengths, dim, bounds),
        (qkv,),
        lambda: OP.reference(qkv, None, bounds, bounds, 0, 0, None, None),
        backward=direction != "forward",
        flops=passes(direction) * 4 * heads * dim * int(torch.tensor(lengths).square().sum()),
    )
