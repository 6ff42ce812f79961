"""int8, merged patches and `fast`, through what users call."""

import logging
from unittest import mock

import pytest
import torch

import tvlt_fast
import tvlt_kernels as ops
from tests.dropin.support import stirred
from tests.inference.support import HERE
from tests.models.support import SMALL
from tests.models.test_merging import partly_still, whole_and_merging
from tests.tasks.support import as_json, clips_of, task_of
from tvlt_fast import Predictor, Tvlt, TvltConfig
from tvlt_fast.batch import Batch, ClipInfo
from tvlt_fast.errors import SettingError
from tvlt_fast.inference import speed
from tvlt_fast.models import int8
from tvlt_fast.tasks.inputs import embed_clips
from tvlt_fast.tasks.matching import MatchRanker

CPU = torch.device("cpu")
needs_kernels = pytest.mark.skipif(ops.int8_obstacle() is not None, reason=str(ops.int8_obstacle()))


def assert_near_but_not_equal(got, expected):
    assert not torch.equal(got, expected)
    assert torch.cosine_similarity(got.float(), expected, -1).min() > 0.998


def batch_of(video, samples=9000):
    clips = [ClipInfo(place, place, samples - 2000 * place, text="red") for place in range(len(video))]
    return Batch(clips, video, [video.shape[1]] * len(video), torch.randn(len(video), samples), [], video.shape[1])


@needs_kernels
@pytest.mark.parametrize("recipe", ["pretrain-tiny", "vatt-tiny", "merlot-tiny", "reserve-tiny"])
@torch.no_grad()
def test_every_model_runs_in_int8_and_is_left_as_it_was(recipe):
    task = task_of(recipe)
    clips = clips_of(recipe)
    model = stirred(task.model).eval()
    batch = batch_of(torch.randint(256, (2, clips.num_frames, 3, clips.frame_height, clips.frame_width)).byte())
    expected = embed_clips(model, batch)
    with speed.in_int8(model, CPU), ops.recorded_choices() as choices:
        assert_near_but_not_equal(embed_clips(model, batch), expected)
    assert choices["int8_attention"].backend == "avx512"
    assert "mlp" not in choices
    assert torch.equal(embed_clips(model, batch), expected)


@needs_kernels
@pytest.mark.parametrize("method", ["embed", "encode"])
@torch.no_grad()
def test_a_batch_in_parts_gives_the_same_result(monkeypatch, method):
    _whole, model = whole_and_merging()
    video, mel, *_lengths = partly_still(clips=5)
    inputs = video, mel, [40, 3, 0, 17, 40]
    expected = getattr(model, method)(*inputs)
    with speed.in_int8(model, CPU):
        whole = getattr(model, method)(*inputs)
        monkeypatch.setattr(int8, "CHUNK_TOKENS", 60 // torch.get_num_threads())
        torch.testing.assert_close(getattr(model, method)(*inputs)[:3], whole[:3], rtol=0, atol=0)
    assert_near_but_not_equal(whole[0], expected[0])


@needs_kernels
def test_predictor_takes_both_and_leaves_the_model_alone():
    model, _merging = whole_and_merging()
    clip = partly_still()[0][0], torch.randn(9000)
    expected = Predictor(model, "embed")(*clip)
    both = Predictor(model, "embed", precision="int8", merge_threshold=6)(*clip)
    assert_near_but_not_equal(both, expected)
    assert not torch.equal(both, Predictor(model, "embed", precision="int8")(*clip))
    assert torch.equal(both, Predictor(model, "embed", fast=True)(*clip))
    assert torch.equal(Predictor(model, "embed")(*clip), expected)
    assert model.config.merge_threshold == 0


@pytest.mark.parametrize(
    ("vnni", "bf16", "told"),
    [(False, True, "Running in bf16"), (False, False, "Running in float32"), (True, False, "Only the matrix products")],
)
def test_without_the_kernels_the_next_best_runs_and_is_named(monkeypatch, caplog, vnni, bf16, told):
    monkeypatch.setattr(ops, "int8_obstacle", lambda: "no kernels here")
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(int8, "can_run", int8.can_run.__wrapped__)
    model = stirred(Tvlt(TvltConfig(**SMALL)))
    frames = partly_still()[0][0]
    with ops.use_backend("reference"):
        got = Predictor(model, "embed", precision="int8")(frames)
    expected = Predictor(model, "embed")(frames)
    assert torch.cosine_similarity(got, expected, 0) > 0.998
    assert torch.equal(got, expected) == (not vnni and not bf16)
    assert told in caplog.text
    assert "no kernels here" in caplog.text


@needs_kernels
@torch.no_grad()
def test_a_block_with_a_hook_stays_in_floats_and_says_so(caplog):
    model, _merging = whole_and_merging()
    hook = mock.Mock(return_value=None)
    model.encoder.blocks[0].up.register_forward_hook(hook)
    with speed.in_int8(model, CPU):
        model.embed(*partly_still())
    assert hook.call_count == 1
    assert "1 blocks do not run in int8" in caplog.text


@torch.no_grad()
def test_search_counts_merged_patches():
    batch = batch_of(partly_still()[0])
    scores = []
    for model in whole_and_merging():
        ranker = MatchRanker(model)
        queries = ranker.queries(batch)
        scores.append([ranker.search(queries[0], batch), ranker.relevance(ranker.candidates(batch)[1], queries, 2)])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)


def test_fast_fills_in_only_what_is_not_given():
    whole, merging = whole_and_merging()
    trained_at_3, _options = speed.apply_speed_options(whole, {"merge_threshold": 3})
    for model, given, threshold, precision in [
        (whole, {}, 6, "int8"),
        (trained_at_3, {}, 3, "int8"),
        (merging, {"merge_threshold": 0, "precision": "bf16"}, 0, "bf16"),
    ]:
        chosen, options = speed.apply_speed_options(model, {"fast": True} | given)
        assert (chosen.config.merge_threshold, options) == (threshold, {"precision": precision})
    vatt = task_of("vatt-tiny").model
    assert speed.apply_speed_options(vatt, {"fast": True}) == (vatt, {"precision": "int8"})
    with pytest.raises(SettingError, match="merge_threshold is for TVLT"):
        speed.apply_speed_options(vatt, {"merge_threshold": 6})


@needs_kernels
def test_the_commands_take_fast(classifier, aligned, clips):
    file = next(clips.parent.rglob("*.mp4"))
    commands = [
        ["eval", classifier, "--data", clips],
        ["predict", classifier, file],
        ["search", aligned, "--query", file, "--data", clips],
    ]
    for command in commands:
        with ops.recorded_choices() as choices:
            as_json(*command, "--fast", "--workers", "0", "--device", "cpu")
        assert "int8_attention" in choices
        assert "mlp" not in choices
    vectors = [
        tvlt_fast.embed(classifier, file, **HERE, **options).rows[0]["embedding"]
        for options in ({"precision": "int8"}, {})
    ]
    assert_near_but_not_equal(*map(torch.as_tensor, vectors))


def test_a_slow_job_mentions_fast_once(classifier, clips, monkeypatch, caplog):
    file = next(clips.parent.rglob("*.mp4"))
    speed._mention_fast.cache_clear()
    with caplog.at_level(logging.WARNING):
        tvlt_fast.predict(classifier, file, **HERE)
        monkeypatch.setattr(speed, "SLOW_SECONDS", 0)
        tvlt_fast.predict(classifier, file, fast=True, **HERE)
        assert "--fast" not in caplog.text
        tvlt_fast.predict(classifier, file, **HERE)
        tvlt_fast.predict(classifier, file, **HERE)
    assert caplog.text.count("--fast") == 1


def test_training_refuses_int8_before_it_writes(clips, tmp_path):
    with pytest.raises(SettingError, match="int8 is for inference"):
        tvlt_fast.train("classify-tiny", clips, tmp_path / "run", precision="int8")
    assert not (tmp_path / "run").exists()
