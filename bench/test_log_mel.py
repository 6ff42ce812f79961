import pytest
import torch

from tvlt_kernels import log_mel
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops.log_mel import OP

from .support import DEVICE, OURS, on_gpu


def by_torchaudio(device):
    """For whole clips only: it has no lengths to mask by, which is in its favour."""
    transforms = pytest.importorskip(
        "torchaudio.transforms", reason="torchaudio is not installed", exc_type=ImportError
    )
    settings = {"hop_length": 512, "n_mels": 128, "pad_mode": "constant", "norm": "slaney", "mel_scale": "slaney"}
    energy, decibels = (
        transforms.MelSpectrogram(44_100, 2048, **settings).to(device),
        transforms.AmplitudeToDB(top_db=80),
    )

    def run(waveforms):
        centred = waveforms - waveforms.mean(1, keepdim=True)
        return ((decibels(energy(centred[:, None]))[:, 0].mT - 20) / 40).clamp(-2, 0) + 1

    return run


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
