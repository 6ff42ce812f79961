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


def by_torchaudio(device):
    """For whole clips only: it has no lengths to mask by, which is in its favour."""
    transforms = pytest.importorskip(
        "torchaudio.transforms", reason="torchaudio is not installed", exc_type=ImportError
    )
    settings = {"hop_length": 512, "n_mels": 128, "pad_mode": "constant", "norm": "slaney", "mel_scale": "slaney"}
    energy = transforms.MelSpectrogram(44_100, 2048, **settings).to(device)
    decibels = transforms.AmplitudeToDB(top_db=80)

    def run(waveforms):
        centred = waveforms - waveforms.mean(1, keepdim=True)
        return ((decibels(energy(centred[:, None]))[:, 0].mT - 20) / 40).clamp(-2, 0) + 1

    return run


def by_librosa(waveforms):
    librosa = pytest.importorskip("librosa", reason="librosa is not installed")
    samples = waveforms[0].numpy()
    decibels = librosa.power_to_db(librosa.feature.melspectrogram(y=samples - samples.mean(), sr=44_100))
    return ((torch.from_numpy(decibels.T[None]) - 20) / 40).clamp(-2, 0) + 1
