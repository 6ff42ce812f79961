import pytest
import torch

from tests.kernels.support import DEVICE
from tvlt_fast import hugging_face_audio_features


@pytest.mark.parametrize("options", [{}, {"spectrogram_length": 20}, {"patch_size": (2, 128)}], ids=str)
def test_audio_features_are_the_feature_extractors(options):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, "TvltFeatureExtractor"):
        pytest.skip("transformers 5 has no TVLT")
    waveforms, lengths = 0.1 * torch.randn(3, 30_000) + 0.05, [18_000, 8192, 600]
    clips = [row[:length].numpy() for row, length in zip(waveforms, lengths, strict=True)]
    expected = dict(transformers.TvltFeatureExtractor(**options)(clips, "pt", sampling_rate=44_100))
    got = hugging_face_audio_features(waveforms.to(DEVICE), lengths, **options)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0, check_device=False)
