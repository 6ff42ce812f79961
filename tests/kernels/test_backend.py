"""The trial and its cache. Times come from a stub clock: what is tested is the decision, not the speed."""

import dataclasses
import json
import logging

import pytest
import torch

import tvlt_kernels
from tests.kernels.support import DEVICE, HAS_GPU, assert_kernel_is_accurate, needs_gpu
from tvlt_kernels.backend import choice, trial
from tvlt_kernels.backend.cache import remembered
from tvlt_kernels.backend.op import OPS, Draw
from tvlt_kernels.backend.tiles import candidate_tiles, default_tiles
from tvlt_kernels.backend.trial import Choice

NORM = OPS["add_layer_norm"]


def tried_with_times(monkeypatch, times, op=NORM, **options):
    times = iter(times)
    monkeypatch.setattr(trial, "median_milliseconds", lambda work, device: next(times))
    return trial.run_trial(op, (64,), DEVICE, torch.float16, checked_tokens=20, timed_tokens=4, **options)


def with_kernel(kernel):
    return dataclasses.replace(NORM, kernel=lambda *arguments: kernel(*NORM.kernel(*arguments)))


def test_a_right_and_faster_kernel_is_chosen(monkeypatch):
    outcome = tried_with_times(monkeypatch, [3.0, 2.0])
    assert (outcome.route, outcome.faulty) == ("kernel", False)
    assert "1.50 times" in outcome.reason


def test_a_slower_kernel_loses_to_pytorch(monkeypatch):
    outcome = tried_with_times(monkeypatch, [2.0, 3.0])
    assert (outcome.route, outcome.faulty) == ("reference", False)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda stream, normed: (stream, normed * 1.01),
        lambda stream, normed: (stream.index_fill(0, torch.tensor([3], device=DEVICE), torch.nan), normed),
        lambda stream, normed: (stream.detach() + 0 * stream, normed),  # right values, wrong gradient
        lambda stream, normed: 1 / 0,
    ],
)
def test_a_wrong_or_failing_kernel_loses_however_fast(monkeypatch, spoil):
    outcome = tried_with_times(monkeypatch, [9.0, 1.0], with_kernel(spoil))
    assert (outcome.route, outcome.faulty) == ("reference", True)
    assert "failed its check" in outcome.reason


def test_a_library_route_is_checked_too(monkeypatch):
    assert (
        tried_with_times(monkeypatch, [1.0, 2.0], dataclasses.replace(NORM, library=NORM.reference)).route == "library"
    )
    broken = dataclasses.replace(NORM, library=lambda *arguments: 1 / 0)
    assert tried_with_times(monkeypatch, [1.0, 2.0], broken).route == "reference"


def test_tuning_keeps_each_kernels_fastest_tile(monkeypatch):
    outcome = tried_with_times(monkeypatch, [5.0, 6.0, 7.0, 4.0, 3.0, 3.5], tune=True)
    candidates = candidate_tiles(NORM.name, (64,), trial.architecture(DEVICE))
    assert json.loads(outcome.tiles) == {"forward": candidates["forward"][2], "backward": candidates["backward"][1]}
    assert (outcome.route, outcome.kernel_ms) == ("kernel", 3.0)


def test_the_cache_is_reused_refreshed_and_survives_damage(tmp_path):
    path, first, second = tmp_path / "card" / "op.json", Choice("kernel", "one"), Choice("reference", "two")
    assert remembered(path, lambda _stored: first) == first
    assert remembered(path, lambda _stored: second) == first
    assert remembered(path, lambda _stored: second, refresh=True) == second
    path.write_text('{"route": "ker')
    assert remembered(path, lambda _stored: first) == first


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert remembered(tmp_path / "file" / "op.json", lambda _stored: Choice("kernel", "why")).route == "kernel"
    assert "could not be saved" in caplog.text


@pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU; the real first use is tested where there is one")
def test_first_use_tries_once_apart_from_the_callers_modes_and_reports_a_fallback(monkeypatch, tmp_path, caplog):
    seen = []

    def slow_kernel(*_arguments, **_options):
        seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()))
        return Choice("reference", "too slow here")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "run_trial", slow_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device: "Some Card")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda _device: torch.device("cpu"))
    card, arguments = torch.device("cuda", 0), NORM.example(Draw("cpu", torch.float16), (64,), 2)
    for _process in range(2):
        monkeypatch.setattr(choice, "_choices", {})
        with torch.inference_mode(), torch.autocast("cpu"), caplog.at_level(logging.WARNING):
            for _call in range(3):
                choice.run(NORM, (64,), card, torch.float16, *arguments)
    assert seen == [(True, False, False)]
    assert caplog.messages == ["add_layer_norm-64-float16 runs on PyTorch: too slow here"] * 2
    assert tvlt_kernels.backend_choices()["add_layer_norm-64-float16 on cuda:0"].route == "reference"


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("name", "variant"), [(op.name, each) for op in OPS.values() for each in op.base_variants], ids=str
)
def test_the_base_models_kernels_pass_the_real_trial(name, variant, dtype):
    outcome = choice.tried(OPS[name], variant, DEVICE, OPS[name].dtype or dtype, refresh=True)
    assert not outcome.faulty, outcome.reason
    assert outcome.error_share <= 1


@needs_gpu
@pytest.mark.parametrize("card", [86, 90])
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.extension])
def test_every_shipped_tile_is_right_on_this_card(name, card):
    if card == 90 and trial.architecture(DEVICE) != 90:
        pytest.skip("Hopper's tiles need Hopper's shared memory")
    for variant in OPS[name].base_variants:
        arguments = OPS[name].example(Draw(DEVICE, torch.bfloat16), variant, 1500)
        for kernel, tiles in candidate_tiles(name, variant, card).items():
            for tile in tiles:
                assert_kernel_is_accurate(
                    OPS[name], variant, arguments, tiles=default_tiles(name, variant, card) | {kernel: tile}
                )


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="must be one of auto, kernel"), tvlt_kernels.use_backend("fast"):
        pass
