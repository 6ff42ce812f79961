import ctypes
import shutil
import subprocess
from pathlib import Path

import librosa
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, needs_gpu, seeds
from tvlt_kernels import backend_choices, log_mel, use_backend
from tvlt_kernels.mel import kernel_tables

pytestmark = pytest.mark.filterwarnings("ignore:n_fft=2048 is too large")

HERE = Path(__file__).parent


def by_librosa(waveform):
    samples = waveform.double().numpy()
    energy = librosa.feature.melspectrogram(y=samples - samples.mean(), sr=44_100, n_mels=128)
    return torch.from_numpy(np.clip((librosa.power_to_db(energy).T - 20) / 40, -2, 0) + 1).float()


def sound(samples, gain=1.0, seed=0):
    """A sweep over faint noise, off centre: it has bands at the peak, at the floor and in between."""
    time = torch.arange(samples, dtype=torch.float64) / 44_100
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(seed))
    return gain * (0.5 * torch.sin(2 * torch.pi * (200 + 900 * (time % 5)) * (time % 5)) + 1e-3 * noise + 0.1).float()


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("csrc") / "log_mel_on_host.so"
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run(["c++", *flags, HERE / "log_mel_on_host.cpp", "-o", library], check=True)
    return ctypes.CDLL(library)


class Clip(ctypes.Structure):
    _fields_ = (
        ("samples", ctypes.c_void_p),
        ("length", ctypes.c_int),
        ("mean", ctypes.c_float),
        ("reflects", ctypes.c_bool),
    )


def on_host(library, waveform, backwards=False, reflects=False):
    mel = torch.full((1 + len(waveform) // 512, 128), torch.nan)
    clip = Clip(waveform.data_ptr(), len(waveform), 0 if reflects else waveform.mean(), reflects)
    tables = (ctypes.c_void_p * 6)(*(table.data_ptr() for table in kernel_tables(torch.device("cpu"))))
    library.one_clip(ctypes.byref(clip), tables, ctypes.c_bool(backwards), ctypes.c_void_p(mel.data_ptr()))
    return mel


@pytest.fixture(params=["reference", pytest.param("kernel", marks=needs_gpu)])
def backend(request):
    with use_backend(request.param):
        yield
        assert {choice.route for name, choice in backend_choices().items() if "log_mel" in name} == {request.param}


@pytest.mark.usefixtures("backend")
def test_each_clip_of_a_batch_matches_librosa():
    lengths = [1, 2, 511, 512, 513, 1024, 2047, 2049, 30_000, 30_000, 30_000, 30_000, 524_287]
    gains = [1] * 8 + [30, 1e-2, 1e-4, 0, 1]
    clips = [sound(length, gain) for length, gain in zip(lengths, gains, strict=True)]
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    mel, mel_lengths = log_mel(padded.to(DEVICE), torch.tensor(lengths))
    assert mel.shape == (13, 1024, 128)
    assert mel_lengths.tolist() == [1 + length // 512 for length in lengths]
    for row, frames, clip in zip(mel.cpu(), mel_lengths, clips, strict=True):
        torch.testing.assert_close(row[:frames], by_librosa(clip), atol=1e-3, rtol=0)
        assert (row[frames:] == -1).all()


@pytest.mark.usefixtures("backend")
def test_ten_minutes_match_librosa():
    clip = sound(600 * 44_100)
    torch.testing.assert_close(log_mel(clip[None].to(DEVICE))[0][0].cpu(), by_librosa(clip), atol=1e-3, rtol=0)


@pytest.mark.usefixtures("backend")
def test_empty_input_strides_and_autocast():
    assert log_mel(torch.zeros(0, 600, device=DEVICE), [])[0].shape == (0, 2, 128)
    assert log_mel(torch.zeros(2, 0, device=DEVICE))[0].tolist() == [[[-1] * 128]] * 2
    waveforms = torch.randn(3000, 2, device=DEVICE).T
    expected, _ = log_mel(waveforms.contiguous(), [3000, 700])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(log_mel(waveforms, torch.tensor([3000, 700], device=DEVICE))[0], expected)


@pytest.mark.usefixtures("backend")
def test_hugging_faces_style_matches_their_feature_extractor(host_library):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, "TvltFeatureExtractor"):
        pytest.skip("transformers 5 has no TVLT")
    clips = [sound(length, gain) for length, gain in [(512, 1), (700, 1), (1025, 1), (9000, 1e-2), (20_000, 30)]]
    expected = transformers.TvltFeatureExtractor()([each.numpy() for each in clips], "pt", sampling_rate=44_100)
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    mel, lengths = log_mel(padded.to(DEVICE), [len(each) for each in clips], style="hugging-face")
    assert lengths.tolist() == [1, 1, 2, 17, 39]
    torch.testing.assert_close(mel.cpu(), expected["audio_values"][:, 0, :39], atol=1e-3, rtol=0)
    for clip, row, length in zip(clips, expected["audio_values"], lengths, strict=True):
        torch.testing.assert_close(on_host(host_library, clip, reflects=True)[:-1], row[0, :length], atol=1e-3, rtol=0)


def test_reserves_style_matches_librosa():
    clips = sound(110_250, 0.1), sound(5000, 3)
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    mel, lengths = log_mel(padded.to(DEVICE), [110_250, 5000], style="reserve")
    assert lengths.tolist() == [188, 9]
    settings = {"sr": 22_050, "n_fft": 1536, "hop_length": 588, "n_mels": 64, "fmin": 20, "pad_mode": "reflect"}
    for row, frames, clip in zip(mel.cpu(), lengths, clips, strict=True):
        energy = librosa.feature.melspectrogram(y=(clip / clip.abs().max()).numpy(), window=np.hanning, **settings)
        np.testing.assert_allclose(row[:frames], np.log1p(10 * energy.T), atol=1e-3)
        assert not row[frames:].any()


def test_waveforms_get_a_gradient_when_they_ask_for_one():
    waveforms = sound(3000)[None].to(DEVICE).requires_grad_()
    with use_backend("kernel"):
        log_mel(waveforms)[0].sum().backward()
    assert waveforms.grad.isfinite().all()
    assert waveforms.grad.any()


def test_cuda_butterflies_on_the_host(host_library):
    points, bins = torch.randn(32, dtype=torch.complex64), torch.empty(32, dtype=torch.complex64)
    host_library.fft(ctypes.c_void_p(points.data_ptr()), ctypes.c_void_p(bins.data_ptr()))
    torch.testing.assert_close(bins, torch.fft.fft(points))


@given(st.sampled_from([1, 511, 512, 1025, 2048, 2049, 9000, 200_000]), st.sampled_from([0, 1e-3, 1, 30]), seeds)
def test_cuda_frame_code_on_the_host_matches_librosa(host_library, samples, gain, seed):
    clip = sound(samples, gain, seed)
    mel = on_host(host_library, clip)
    torch.testing.assert_close(mel, by_librosa(clip), atol=1e-3, rtol=0)
    assert torch.equal(mel, on_host(host_library, clip, backwards=True))


def test_cuda_frame_code_on_the_host_gets_every_bin_right(host_library):
    clip = 0.05 * torch.randn(20_000)  # white, so that no band hides under the floor or the ceiling
    expected = by_librosa(clip)
    assert expected.abs().max() < 1
    torch.testing.assert_close(on_host(host_library, clip), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("waveforms", "lengths", "error", "message"),
    [
        (torch.zeros(100), [100], ValueError, r"shape \[clips, samples\]"),
        (torch.zeros(1, 100, dtype=torch.int16), [100], TypeError, "waveforms must have dtype"),
        (torch.zeros(1, 100), [101], ValueError, "lengths must lie within 0 to 100"),
        (torch.zeros(1, 100), [-1], ValueError, "lengths must lie within"),
        (torch.zeros(2, 100), [100], ValueError, r"lengths must have shape \[2\]"),
        (torch.zeros(1, 100), [0.5], TypeError, "lengths must have dtype"),
        (torch.zeros(1, 1).expand(1, 2**30 + 1), [1], ValueError, "at most 1073741824 samples"),
    ],
)
def test_bad_arguments_are_named(waveforms, lengths, error, message):
    with pytest.raises(error, match=message):
        log_mel(waveforms, lengths)
