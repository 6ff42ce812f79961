"""The Python functions on a model object, and what they leave behind."""

import signal

import numpy as np
import pytest
import torch

import tvlt_fast
from tests.inference.support import HERE
from tests.models.support import SMALL
from tvlt_kernels import log_mel


def test_a_loaded_model_answers_as_its_run_does(classifier, clips, recording):
    model = tvlt_fast.Tvlt.from_pretrained(classifier)
    assert tvlt_fast.predict(model, recording, workers=0) == tvlt_fast.predict(classifier, recording, **HERE)
    scores = [tvlt_fast.evaluate(weights, clips, **HERE) for weights in (model, classifier)]
    assert scores[0].metrics == scores[1].metrics
    assert (scores[0].scored, scores[0].training_rows) == (8, 0)
    vectors = [tvlt_fast.embed(weights, recording, **HERE).rows[0]["embedding"] for weights in (model, classifier)]
    np.testing.assert_array_equal(*vectors)


def test_a_model_is_used_as_it_is_now_even_inside_a_wrapper(classifier, clips):
    model = tvlt_fast.Tvlt.from_pretrained(classifier, labels=["no", "yes"])
    model.classifier.out.bias.data = torch.tensor([0.0, 20.0])
    (row,) = tvlt_fast.predict(torch.nn.DataParallel(model), clips.with_name("000.mp4"), workers=0).rows
    assert (row["label"], row["probability"]) == ("yes", pytest.approx(1))
    with pytest.raises(tvlt_fast.WeightsError, match="this Linear is not one of"):
        tvlt_fast.embed(torch.nn.Linear(1, 1), clips)


def test_a_peft_models_adapters_count(classifier, clips):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    config = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(tvlt_fast.Tvlt.from_pretrained(classifier), config)

    def vector(model):
        return tvlt_fast.embed(model, clips.with_name("000.mp4"), workers=0).rows[0]["embedding"]

    with_adapters = vector(adapted)
    assert np.abs(with_adapters - vector(classifier)).max() > 1e-2
    np.testing.assert_allclose(with_adapters, vector(adapted.merge_and_unload()), atol=1e-4)


def test_a_model_that_has_no_run_classifies_or_matches_and_has_no_record_of_rows(clips):
    video = clips.with_name("000.mp4")
    clip = tvlt_fast.load_clip(video)
    matcher = tvlt_fast.Tvlt(tvlt_fast.TvltConfig(**SMALL))
    (row,) = tvlt_fast.predict(matcher, video, workers=0).rows
    expected = matcher.match(clip.frames[None], *log_mel(clip.waveform[None])).sigmoid()
    assert row["match_probability"] == pytest.approx(expected.item(), abs=1e-5)
    model = tvlt_fast.Tvlt.untrained(["blue", "green", "red", "yellow"], **SMALL)
    scores = tvlt_fast.evaluate(model, clips, num_frames=1, workers=0)
    assert (scores.scored, scores.training_rows, scores.metrics["top5"]) == (8, None, 1)


def test_the_process_and_the_model_are_left_as_they_were(classifier, clips):
    model = tvlt_fast.Tvlt.from_pretrained(classifier).train()
    model.encoder.eval()

    def state():
        modes = [module.training for module in model.modules()]
        settings = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return modes, settings, signal.getsignal(signal.SIGCHLD), torch.get_rng_state().tolist()

    before = state()
    for weights in (classifier, model):
        tvlt_fast.predict(weights, clips.with_name("000.mp4"), workers=1)
        tvlt_fast.evaluate(weights, clips, workers=1)
        assert state() == before
