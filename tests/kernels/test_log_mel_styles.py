"""Whisper's and AST's features, against transformers' feature extractors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tests.kernels.support import DEVICE, seeds
from tvlt_kernels import log_mel
from tvlt_kernels.backend.op import Problem
from tvlt_kernels.mel import STYLES as SETTINGS
from tvlt_kernels.ops.log_mel import _needs_fft_size, _variant

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter has all zero values")

RATE = 16_000
STYLES = ["whisper", "whisper-large-v3", "ast"]


def voice(samples, gain=1.0):
    """Harmonics that glide and swell, over faint noise and an offset, with a stretch of digital silence."""
    seconds = torch.arange(samples, dtype=torch.float64) / RATE
    phase = 2 * math.pi * (140 * seconds + 8 * torch.sin(3 * seconds))
    tone = sum(torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)) * torch.sin(5 * seconds).square()
    clip = gain * (0.2 * tone.float() + 2e-3 * torch.randn(samples) + 0.01)
    clip[samples // 3 : samples // 2] = 0
    return clip


def extracted(clip, style, **options):
    """[frames, bands] of one clip."""
    if style == "ast":
        extractor = transformers.ASTFeatureExtractor(**options)
        return extractor(clip.numpy(), sampling_rate=RATE, return_tensors="pt").input_values[0]
    extractor = transformers.WhisperFeatureExtractor(80 if style == "whisper" else 128)
    return extractor(clip.numpy(), sampling_rate=RATE, return_tensors="pt", **options).input_features[0].T


def batched(clips, style):
    padded = pad_sequence(clips, batch_first=True, padding_value=math.nan)  # the padding must never be read
    mel, frames = log_mel(padded.to(DEVICE), [len(clip) for clip in clips], style=style)
    return mel.cpu(), frames.tolist()


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=4)
@given(st.lists(st.integers(400, 40_000), min_size=1, max_size=3), seeds)
def test_a_batch_equals_the_extractor_on_each_clip(style, lengths, seed):
    torch.manual_seed(seed)
    clips = [voice(length, gain) for length, gain in zip(lengths, (1.0, 1e-3, 4.0), strict=False)]
    expected = torch.stack([extracted(clip, style) for clip in clips])
    torch.testing.assert_close(batched(clips, style)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("length", [0, 1, 150, 479_700, 479_990, 480_000])
def test_whisper_at_either_end_of_its_30_seconds(length):
    clip = voice(length)
    mel, frames = batched([clip], "whisper")
    torch.testing.assert_close(mel[0], extracted(clip, "whisper"), atol=1e-3, rtol=0)
    mask = transformers.WhisperFeatureExtractor()([clip.numpy()], return_attention_mask=True, sampling_rate=RATE)
    assert frames == [mask.attention_mask.sum()]


def test_whisper_keeps_all_of_a_longer_clip_and_leaves_its_neighbours_alone():
    clips = [voice(500_050), voice(479_990), voice(20_000)]
    mel, frames = batched(clips, "whisper")
    assert frames == [3125, 3000, 125]
    whole = extracted(clips[0], "whisper", truncation=False, padding="longest")
    torch.testing.assert_close(mel[0], whole, atol=1e-3, rtol=0)
    for row in (1, 2):
        torch.testing.assert_close(mel[row, :3000], extracted(clips[row], "whisper"), atol=1e-3, rtol=0)
        assert (mel[row, 3000:] == mel[row].min()).all()


def test_ast_keeps_all_of_a_longer_clip_and_has_no_frame_for_under_25_ms():
    clips = [voice(170_000), voice(400), voice(399), voice(0)]
    mel, frames = batched(clips, "ast")
    assert frames == [1061, 1, 0, 0]
    torch.testing.assert_close(mel[0], extracted(clips[0], "ast", max_length=1061), atol=1e-3, rtol=0)
    assert (mel[2:] == mel[1, -1, 0]).all()
    assert torch.equal(batched(clips[2:], "ast")[0], mel[2:, :1024])


@pytest.mark.parametrize("style", STYLES)
def test_the_cuda_kernel_is_not_offered_these(style):
    problem = Problem(_variant(SETTINGS[style]), DEVICE, torch.float32)
    assert _needs_fft_size(problem) == "it takes FFTs of 2048 only"


@pytest.mark.parametrize(("style", "shape"), [("whisper", (0, 3000, 80)), ("ast", (0, 1024, 128))])
def test_an_empty_batch(style, shape):
    assert log_mel(torch.zeros(0, 1000, device=DEVICE), style=style)[0].shape == shape


@pytest.mark.parametrize("style", ["whisper", "ast"])
def test_autocast_compilation_and_gradients(style):
    waveforms = torch.stack([voice(3000), voice(3000)]).to(DEVICE)
    lengths = torch.tensor([3000, 1000])
    expected = log_mel(waveforms, lengths, style)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(log_mel(waveforms, lengths, style), expected, atol=0, rtol=0)
    torch.compiler.reset()
    compiled = torch.compile(log_mel, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(waveforms, lengths, style), expected, atol=1e-4, rtol=0)
    (gradient,) = torch.autograd.grad(log_mel(waveforms.requires_grad_(), lengths, style)[0].sum(), waveforms)
    assert gradient.isfinite().all()
    assert gradient[1, :1000].any()
    assert not gradient[1, 1000:].any()
