"""The trial's decisions and their cache. Times come from a stub clock. tests/gpu_host has the child process."""

import dataclasses
import json
import os

import pytest
import torch

import tvlt_kernels
from tests.kernels.support import DEVICE, needs_gpu
from tvlt_kernels.backend import cache, choice, measure, requirements, scoring, tables
from tvlt_kernels.backend.op import OPS, Backend, Draw, Problem
from tvlt_kernels.backend.scoring import Score, Scorer, TooLittleMemory, TrialInterrupted
from tvlt_kernels.backend.survey import base_problems
from tvlt_kernels.backend.trial import Choice, Trial

NORM = OPS["add_layer_norm"]
(REAL_KERNEL,) = NORM.backends
KERNEL = dataclasses.replace(REAL_KERNEL, run=lambda *arguments: NORM.reference(*arguments[:-1]))  # for speed
LIBRARY = Backend("theirs", "library", NORM.reference)
PROBLEM = Problem((64,), DEVICE, torch.float16)
CANDIDATES = KERNEL.candidates((64,), requirements.architecture(DEVICE))


def tried_with_times(monkeypatch, times, backends=(KERNEL,), **options):
    """`times` are those of the back ends that pass their check, in order, and then the reference's."""
    times = iter(times)
    for clock in ("wall_milliseconds", "device_milliseconds"):
        monkeypatch.setattr(scoring, clock, lambda *_, **__: next(times))
    return Trial(Scorer(dataclasses.replace(NORM, backends=backends), PROBLEM, 20), 20).run(**options)


def spoiled(backend, spoil):
    return dataclasses.replace(backend, run=lambda *arguments: spoil(*backend.run(*arguments)))


@pytest.mark.parametrize(
    ("times", "winner", "route"),
    [([2, 3, 4], "triton", "kernel"), ([3, 2, 4], "theirs", "library"), ([4, 3, 2], "reference", "reference")],
)
def test_the_fastest_right_back_end_is_chosen(monkeypatch, times, winner, route):
    outcome = tried_with_times(monkeypatch, times, (REAL_KERNEL, LIBRARY))
    assert (outcome.backend, outcome.route) == (winner, route)
    assert "1.50 times" in outcome.reason


@pytest.mark.parametrize("backend", [REAL_KERNEL, LIBRARY], ids=["kernel", "library"])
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
    op = dataclasses.replace(NORM, backends=(backend,))
    assert Scorer(op, PROBLEM, 20).score("theirs", {}).fault is None
    assert Scorer(dataclasses.replace(op, hard_examples=hard_examples), PROBLEM, 20).score("theirs", {}).fault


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

    def elapsed(work, _device):
        began = now[0]
        work()
        return now[0] - began

    monkeypatch.setattr(measure, "_elapsed_milliseconds", elapsed)
    backends = Backend("planning", "library", planning), Backend("steady", "library", steady)
    op = dataclasses.replace(NORM, backends=backends, races_reference=False)
    assert Trial(Scorer(op, PROBLEM, 20), 20).run().backend == "steady"


def test_tuning_keeps_each_kernels_fastest_configuration(monkeypatch):
    outcome = tried_with_times(monkeypatch, [6.0, 7.0, 4.0, 4.0, 3.0, 3.5, 3.1, 5.0], scope="tune")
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
    path = tmp_path / "gpu" / "op.json"
    first = Choice("triton", "kernel", "why", {"triton": Score({"forward": {"BLOCK_M": 2}}, 1.5, 0.5)})
    with cache.locked(path):
        cache.store(path, first)
    assert cache.stored(path) == first
    path.write_text('{"route": "ker')
    assert cache.stored(path) is None


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "op.json"
    with cache.locked(path):
        cache.store(path, Choice("triton", "kernel", ""))
    assert "could not be saved" in caplog.text


def raising(error):
    def run(*_arguments):
        raise error

    return run


@pytest.mark.parametrize(
    "error",
    [
        OSError(28, os.strerror(28)),
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_kernel_is_not_blamed_for_a_full_disk_or_a_full_gpu(monkeypatch, error):
    with pytest.raises(TrialInterrupted):
        tried_with_times(monkeypatch, [], (dataclasses.replace(KERNEL, run=raising(error)),))


def test_no_back_end_is_blamed_for_a_reference_that_fails():
    op = dataclasses.replace(NORM, reference=raising(RuntimeError("no compiler")), backends=(LIBRARY,))
    with pytest.raises(TrialInterrupted, match="the reference could not run: RuntimeError: no compiler"):
        Trial(Scorer(op, PROBLEM, 20)).run()


@pytest.mark.parametrize(
    ("first_passes", "scope", "is_tried"), [(True, "likely", False), (False, "likely", True), (True, "all", True)]
)
def test_a_first_use_tries_a_reserve_only_if_it_is_needed(monkeypatch, first_passes, scope, is_tried):
    first = LIBRARY if first_passes else spoiled(LIBRARY, lambda *_: 1 / 0)
    backends = first, dataclasses.replace(KERNEL, is_reserve=True)
    assert ("triton" in tried_with_times(monkeypatch, [1, 2, 3], backends, scope=scope).scores) == is_tried


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_trial_runs_the_callers_own_kind_of_call(is_inference):
    seen = set()

    def watching(*arguments):
        dtypes = tuple(each.dtype if isinstance(each, torch.Tensor) else None for each in arguments)
        seen.add((dtypes, arguments[0].requires_grad))
        return NORM.reference(*arguments)

    half, single = torch.float16, torch.float32
    signature = half, half, None, single, single, None, None, None, single
    op = dataclasses.replace(NORM, backends=(Backend("theirs", "library", watching),))
    problem = PROBLEM._replace(is_inference=is_inference, signature=signature)
    assert Scorer(op, problem, 20).score("theirs", {}, "wall", 20).milliseconds
    assert seen == {(signature, not is_inference)}


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.completed])
def test_an_example_can_be_given_every_optional_tensor(name):
    op = OPS[name]
    draw = Draw("cpu", torch.float16)
    for variant in op.base_variants:
        assert not any(each is None for each in op.completed(draw, op.example(draw, variant, 3)))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("index", range(len(base_problems(DEVICE, torch.float16))))
def test_the_base_models_kernels_pass_the_real_trial(index, dtype):
    op, problem = list(base_problems(DEVICE, dtype).values())[index]
    outcome = choice.tried(op, problem, scope="all")
    for backend in op.backends:
        if backend.route == "kernel" and not backend.refusal(problem):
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


def test_an_excluded_back_end_takes_no_part(monkeypatch):
    monkeypatch.setenv("TVLT_EXCLUDE", "mlp:triton,add_layer_norm:theirs")
    outcome = tried_with_times(monkeypatch, [1, 2], (LIBRARY, KERNEL))
    assert (outcome.backend, outcome.scores["theirs"].refusal) == ("triton", "TVLT_EXCLUDE names it")


def test_a_trial_that_does_not_fit_is_timed_on_fewer_tokens():
    def on_a_small_card(residual, *others):
        if len(residual) > 5000:
            raise torch.OutOfMemoryError
        return NORM.reference(residual, *others)

    op = dataclasses.replace(NORM, backends=(Backend("theirs", "library", on_a_small_card),), races_reference=False)
    outcome = Trial(Scorer(op, PROBLEM, 20)).run()
    assert outcome.backend == "theirs"
    assert "timed on 4162 tokens, not 66592" in outcome.shortfall
    with pytest.raises(TooLittleMemory):
        Trial(Scorer(op, PROBLEM, 20), timed_tokens=6000).run()
