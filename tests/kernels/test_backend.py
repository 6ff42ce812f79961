"""The trial and its cache. Times come from a stub clock: what is tested is the decision, not the speed."""

import dataclasses
import json
import logging
import os
import shutil

import pytest
import torch

import tvlt_kernels
from tests.kernels.support import DEVICE, HAS_GPU, needs_gpu
from tvlt_kernels.backend import choice, requirements, tables, trial
from tvlt_kernels.backend.cache import remembered
from tvlt_kernels.backend.op import OPS, Backend, Draw, Problem
from tvlt_kernels.backend.survey import base_problems
from tvlt_kernels.backend.trial import Choice, Score, Trial

NORM = OPS["add_layer_norm"]
(KERNEL,) = NORM.backends
LIBRARY = Backend("theirs", "library", NORM.reference)
PROBLEM = Problem((64,), DEVICE, torch.float16)
CANDIDATES = KERNEL.candidates((64,), requirements.architecture(DEVICE))


def tried_with_times(monkeypatch, times, backends=(KERNEL,), **options):
    """`times` are those of the back ends that pass their check, in order, and then the reference's."""
    times = iter(times)
    for clock in ("wall_milliseconds", "device_milliseconds"):
        monkeypatch.setattr(trial, clock, lambda *_, **__: next(times))
    return Trial(dataclasses.replace(NORM, backends=backends), PROBLEM, tokens=20).run(**options)


def spoiled(backend, spoil):
    return dataclasses.replace(backend, run=lambda *arguments: spoil(*backend.run(*arguments)))


@pytest.mark.parametrize(
    ("times", "winner", "route"),
    [([2, 3, 4], "triton", "kernel"), ([3, 2, 4], "theirs", "library"), ([4, 3, 2], "reference", "reference")],
)
def test_the_fastest_right_back_end_is_chosen(monkeypatch, times, winner, route):
    outcome = tried_with_times(monkeypatch, times, (KERNEL, LIBRARY))
    assert (outcome.backend, outcome.route) == (winner, route)
    assert "1.50 times" in outcome.reason


@pytest.mark.parametrize("backend", [KERNEL, LIBRARY], ids=["kernel", "library"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda stream, normed: (stream, normed * 1.01),
        lambda stream, normed: (stream.index_fill(0, torch.tensor([3], device=DEVICE), torch.nan), normed),
        lambda stream, normed: (stream.detach() + 0 * stream, normed),  # right values, wrong gradient
        lambda stream, normed: 1 / 0,
    ],
)
def test_a_wrong_or_failing_back_end_loses_however_fast(monkeypatch, backend, spoil):
    outcome = tried_with_times(monkeypatch, [1.0, 9.0], (spoiled(backend, spoil),))
    assert outcome.backend == "reference"
    assert f"{backend.name} failed its check" in outcome.reason


def test_a_back_end_that_is_wrong_only_on_a_hard_example_loses():
    def hard_examples(draw, variant):
        return [NORM.example(draw, variant, 3)]

    backend = spoiled(LIBRARY, lambda stream, normed: (stream + (len(stream) == 3), normed))
    assert Trial(NORM, PROBLEM, tokens=20).score(backend, {}).fault is None
    assert Trial(dataclasses.replace(NORM, hard_examples=hard_examples), PROBLEM, tokens=20).score(backend, {}).fault


def test_a_refusal_is_recorded_and_the_back_end_never_runs(monkeypatch):
    refusing = Backend("theirs", "library", lambda *_: pytest.fail("it ran"), [lambda _problem: "not today"])
    assert tried_with_times(monkeypatch, [1, 2], (KERNEL, refusing)).scores["theirs"] == Score(refusal="not today")


def test_a_library_that_plans_for_each_new_size_pays_for_it(monkeypatch):
    now = [0.0]
    planned = set()

    def planning(residual, *others):
        now[0] += 0.001 + 0.05 * (len(residual) not in planned)
        planned.add(len(residual))
        return NORM.reference(residual, *others)

    def steady(*arguments):
        now[0] += 0.002
        return NORM.reference(*arguments)

    monkeypatch.setattr("tvlt_kernels.backend.measure.synchronised_clock", lambda: now[0])
    backends = Backend("planning", "library", planning), Backend("steady", "library", steady)
    op = dataclasses.replace(NORM, backends=backends, races_reference=False)
    assert Trial(op, PROBLEM, tokens=20).run().backend == "steady"


def test_tuning_keeps_each_kernels_fastest_configuration(monkeypatch):
    outcome = tried_with_times(monkeypatch, [6.0, 7.0, 4.0, 4.0, 3.0, 3.5, 3.1, 5.0], tune=True)
    best = {"forward": CANDIDATES["forward"][2], "backward": CANDIDATES["backward"][1]}
    assert (outcome.backend, outcome.scores["triton"].configs) == ("triton", best)


def test_a_shipped_table_seeds_the_trial_unless_it_is_out_of_date(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    for card, architecture, index in [("A", 86, 1), ("B", 86, 2), ("C", 90, 0)]:
        configs = {"norm": {"triton": {"forward": CANDIDATES["forward"][index], "backward": {"GONE": 1}}}}
        table = {"card": card, "architecture": architecture, "configs": configs}
        (tmp_path / f"{card}.json").write_text(json.dumps(table))
    for card, architecture, index in [("B", 86, 2), ("another", 86, 1), ("B", 89, 0)]:
        outcome = tried_with_times(monkeypatch, [1, 2], seeds=tables.shipped_configs(card, architecture, "norm"))
        expected = {"forward": CANDIDATES["forward"][index], "backward": CANDIDATES["backward"][0]}
        assert outcome.scores["triton"].configs == expected


def test_the_cache_keeps_a_whole_choice_and_survives_damage(tmp_path):
    path = tmp_path / "card" / "op.json"
    first = Choice("triton", "kernel", "why", {"triton": Score({"forward": {"BLOCK_M": 2}}, 1.5, 0.5)})
    assert remembered(path, lambda _stored: first) == first
    assert remembered(path, lambda stored: stored) == first
    path.write_text('{"route": "ker')
    assert remembered(path, lambda stored: stored or first) is first


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert remembered(tmp_path / "file" / "op.json", lambda _stored: Choice("triton", "kernel", "")).route == "kernel"
    assert "could not be saved" in caplog.text


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Stands in for a GPU. Calling it starts a new process, uses the op, and returns the choice."""
    if HAS_GPU:
        pytest.skip("stands in for a GPU; the real first use is tested where there is one")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device: "Some Card")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda _device: torch.device("cpu"))
    monkeypatch.setattr(choice, "Trial", lambda op, _problem: Trial(op, PROBLEM, tokens=4))
    arguments = NORM.example(Draw("cpu", torch.float16), (64,), 2)

    def first_use():
        monkeypatch.setattr(choice, "_choices", {})
        for _call in range(3):
            choice.run(OPS[NORM.name], (64,), torch.device("cuda", 0), torch.float16, *arguments)
        return tvlt_kernels.backend_choices()["add_layer_norm-64-float16 on cuda:0"]

    return first_use


def test_first_use_tries_once_apart_from_the_callers_modes_and_reports_a_fallback(card, monkeypatch, caplog):
    seen = []

    def clock(*_, **__):
        seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()))
        return 2 / len(seen)

    monkeypatch.setattr(trial, "wall_milliseconds", clock)
    for _process in range(2):
        with torch.inference_mode(), torch.autocast("cpu"), caplog.at_level(logging.WARNING):
            assert card().route == "reference"
    assert seen == [(True, False, False)] * 2  # the kernel and the reference, in the first process only
    warning = "add_layer_norm-64-float16 runs on reference: reference runs at 2.00 times the speed of triton"
    assert caplog.messages == [warning] * 2


def test_a_trial_does_not_need_autograds_thread_which_its_caller_may_hold(card, monkeypatch):
    """With reentrant checkpointing, an op's first use can be inside a backward. On a GPU, that would never end."""
    seen = []

    def clock(*_, **__):
        seen.append(torch.autograd.is_multithreading_enabled())
        return len(seen)

    monkeypatch.setattr(trial, "wall_milliseconds", clock)
    card()
    assert seen == [False, False]


def test_a_missing_c_compiler_is_named_and_not_held_against_the_kernel(card, monkeypatch):
    monkeypatch.setattr(trial, "wall_milliseconds", lambda *_, times=iter([1, 2]), **__: next(times))  # noqa: B008
    with monkeypatch.context() as patch:
        patch.setattr(requirements, "is_interpreted", lambda: False)
        patch.setattr(shutil, "which", lambda _name: None)
        assert "needs a C compiler" in card().reason
    assert card().backend == "triton"


@pytest.mark.parametrize("error", [OSError(28, os.strerror(28)), torch.OutOfMemoryError()], ids=["disk", "memory"])
def test_a_trial_that_the_machine_stopped_is_not_remembered(card, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(trial, "wall_milliseconds", fail)
    assert "run `tvlt-fast doctor`" in card().reason
    monkeypatch.setattr(trial, "wall_milliseconds", lambda *_, times=iter([1, 2]), **__: next(times))  # noqa: B008
    assert card().backend == "triton"


def test_an_excluded_back_end_is_no_fallback_either(card, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trial, "wall_milliseconds", fail)
    monkeypatch.setitem(OPS, NORM.name, dataclasses.replace(NORM, backends=(KERNEL, LIBRARY)))
    assert card().backend == "theirs"
    monkeypatch.setenv("TVLT_EXCLUDE", "add_layer_norm:theirs")
    assert card().backend == "reference"


def test_installing_a_library_calls_for_a_new_trial(card, monkeypatch):
    monkeypatch.setattr(trial, "wall_milliseconds", lambda *_, times=iter([2, 3, 2, 1, 3]), **__: next(times))  # noqa: B008
    for refusal, winner in [("it is not installed", "triton"), (None, "theirs")]:
        library = dataclasses.replace(LIBRARY, requirements=[lambda _problem, refusal=refusal: refusal])
        monkeypatch.setitem(OPS, NORM.name, dataclasses.replace(NORM, backends=(KERNEL, library)))
        assert card().backend == winner


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("index", range(len(base_problems(DEVICE, torch.float16))))
def test_the_base_models_kernels_pass_the_real_trial(index, dtype):
    op, problem = list(base_problems(DEVICE, dtype).values())[index]
    outcome = choice.tried(op, problem, refresh=True)
    for backend in op.backends:
        if backend.route == "kernel":
            assert outcome.scores[backend.name].error_share <= 1, outcome.reason


def test_a_back_end_can_be_asked_for_by_name_and_is_recorded():
    qkv = Draw(DEVICE, torch.float16).normal(5, 3, 1, 32)
    with tvlt_kernels.use_backend("triton-two-pass"), tvlt_kernels.recorded_choices() as choices:
        assert tvlt_kernels.active_backend() == "triton-two-pass"
        tvlt_kernels.attention(qkv, tvlt_kernels.cumulative_lengths([5], DEVICE), 5)
    assert {name: chosen.backend for name, chosen in choices.items()} == {"attention": "triton-two-pass"}


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="must be one of auto, kernel"), tvlt_kernels.use_backend("fast"):
        pass


def test_a_crash_names_its_back_end_which_can_then_be_excluded(monkeypatch):
    def lost(*_arguments):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(trial, "synchronised_clock", lost)
    backends = Backend("theirs", "library", lost), KERNEL
    with pytest.raises(RuntimeError, match="Set TVLT_EXCLUDE=add_layer_norm:theirs"):
        tried_with_times(monkeypatch, [1, 2], backends)
    monkeypatch.setenv("TVLT_EXCLUDE", "mlp:triton,add_layer_norm:theirs")
    assert tried_with_times(monkeypatch, [1, 2], backends).backend == "triton"


def test_a_trial_that_does_not_fit_is_timed_on_fewer_tokens():
    def on_a_small_card(residual, *others):
        if len(residual) > 5000:
            raise torch.OutOfMemoryError
        return NORM.reference(residual, *others)

    op = dataclasses.replace(NORM, backends=(Backend("theirs", "library", on_a_small_card),), races_reference=False)
    assert Trial(op, PROBLEM).run().backend == "theirs"
