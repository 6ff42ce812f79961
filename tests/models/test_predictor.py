import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.dropin.support import stirred
from tests.kernels.support import DEVICE, needs_gpu
from tests.models.support import SMALL
from tvlt_fast import Predictor, Tvlt, TvltConfig
from tvlt_fast.inference import predictor as predictor_module
from tvlt_kernels import log_mel, use_backend


def random_clip(samples, frames=1):
    return torch.randint(256, (frames, 3, 224, 224), dtype=torch.uint8), 0.1 * torch.randn(samples)


@torch.no_grad()
def expected(method, frames, waveform):
    mel, lengths = log_mel(waveform[None].to(DEVICE))
    return method(frames[None].to(DEVICE), mel, lengths * (len(waveform) > 0)).flatten()


@pytest.mark.parametrize("audio_patch", ["16x16", "2x128"])
@given(st.lists(st.integers(0, 140_000), min_size=2, max_size=2))
@example([65_535, 0])
@example([65_536, 1])
@settings(max_examples=3)
def test_what_a_graph_holds_is_right_for_any_length(audio_patch, lengths):
    """Run without capture, so anywhere. Each slot still holds the sound of the clip before."""
    model = stirred(Tvlt(TvltConfig(**SMALL, audio_patch=audio_patch))).to(DEVICE)
    predictor = Predictor(model, "embed")
    for clip in map(random_clip, lengths):
        got = predictor._compute(predictor._filled_slot(*clip))
        torch.testing.assert_close(got, expected(model.embed, *clip), atol=0.15 if predictor._half else 1e-4, rtol=0)


def test_the_kernels_take_a_graphs_plan():
    model, clip = stirred(Tvlt(TvltConfig(**SMALL | {"depth": 1}))).to(DEVICE), random_clip(9000)
    predictor = Predictor(model, "embed")
    with use_backend("kernel"):
        got = predictor._compute(predictor._filled_slot(*clip))
    torch.testing.assert_close(got, expected(model.embed, *clip), atol=0.15 if predictor._half else 1e-4, rtol=0)


@pytest.mark.parametrize("config", [{}, {"separate_encoders": True}], ids=str)
def test_each_output_and_a_clip_without_sound(config):
    model = stirred(Tvlt(TvltConfig(**SMALL, outputs=3, **config))).to(DEVICE)
    frames, waveform = random_clip(30_000, 2)
    for output in ("match", "classify"):
        predictor = Predictor(model, output)
        tolerance = {"atol": 0.1 if predictor._half else 1e-5, "rtol": 0}
        torch.testing.assert_close(
            predictor(frames, waveform), expected(getattr(model, output), frames, waveform), **tolerance
        )
        torch.testing.assert_close(
            predictor(frames, None), expected(getattr(model, output), frames, waveform[:0]), **tolerance
        )
    assert model.decoder is not None
    assert all(each.requires_grad and each.dtype == torch.float32 for each in model.parameters())


@needs_gpu
def test_one_graph_serves_a_bucket_and_results_outlive_the_next_call():
    predictor, clips = Predictor(Tvlt().to(DEVICE), "embed"), [random_clip(n, 4) for n in (400_000, 441_000, 30_000)]
    first, again = ([predictor(*clip) for clip in clips] for _ in range(2))
    assert len(predictor._slots) == 2
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first[0], first[1])


@pytest.mark.parametrize("path", ["__call__", "_graphed"])
def test_threads_get_their_own_answers(path, monkeypatch):
    """The clips share one slot. Without a GPU, its locking is tested with no streams and no capture."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(predictor_module, "_on_shared_stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _tensor, _stream: None, raising=False)
    model = stirred(Tvlt(TvltConfig(**SMALL))).to(DEVICE)
    predict = getattr(Predictor(model, "embed"), path)
    clips = [random_clip(9000 + 500 * number) for number in range(16)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda clip: predict(*clip), clips))
    torch.testing.assert_close(together, [predict(*clip) for clip in clips], atol=1e-5, rtol=0)


def test_bad_arguments_are_named():
    model = Tvlt(TvltConfig(**SMALL, max_audio_steps=2))
    with pytest.raises(ValueError, match="one of match, embed, not 'classify'"):
        Predictor(model, "classify")
    with pytest.raises(ValueError, match="frames must have shape"):
        Predictor(model)(torch.zeros(1, 1, 3, 224, 224, dtype=torch.uint8), None)
    with pytest.raises(ValueError, match="has positions for 32"):
        Predictor(model)(*random_clip(20_000))
