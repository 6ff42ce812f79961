import pytest
import torch

from tvlt_kernels import log_mel
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.log_mel import OP

from .support import DEVICE, OURS, by_torchaudio, on_gpu


@pytest.mark.parametrize("contender", [*OURS, "torchaudio", "compiled torchaudio"])
@pytest.mark.parametrize(("clips", "samples"), [(1, 88_200), (1, 524_287), on_gpu(32, 524_287), on_gpu(7, 882_000)])
def test_log_mel(race, clips, samples, contender):
    waveforms = Draw(DEVICE, torch.float32).normal(clips, samples, scale=0.1)
    race(
        f"log_mel: {clips} x {samples / 44_100:.1f} s",
        contender,
        log_mel if contender in OURS else by_torchaudio(DEVICE),
        (waveforms,),
        lambda: OP.reference(waveforms, torch.full((clips,), samples, device=DEVICE)),
        traffic=waveforms.nbytes * 1.25,
    )
