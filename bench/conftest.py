"""`pytest bench/`: each op and each whole step beside its peers. Large shapes need a GPU."""

import collections
import functools
import re
import shlex
import statistics

import pytest
import torch

from tvlt_fast.cli.doctor import versions
from tvlt_kernels import recorded_choices, use_backend
from tvlt_kernels.backend.measure import (
    device_milliseconds,
    draw_output_gradients,
    forward_and_backward,
    matmul_flops_per_second,
    synchronised_clock,
)

from .support import DEVICE, DTYPE, HAS_GPU


def pytest_addoption(parser):
    parser.addoption("--matching", default="", help="only the benchmarks whose ids match this regular expression")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A contender that was timed and then found wrong must not count."""
    try:
        return (yield)
    except Exception:
        if "benchmark" in item.funcargs:
            item.funcargs["benchmark"].extra_info["failed"] = True
        raise


def pytest_benchmark_update_machine_info(config, machine_info):
    cpu = machine_info["cpu"]
    machine_info.clear()  # results are committed, and a host's name has no place in them
    machine_info |= {"cpu": f"{cpu.get('brand_raw')}, {cpu.get('count')} cores", "versions": versions(DEVICE)}
    machine_info["command"] = shlex.join(["pytest", *map(str, config.invocation_params.args)])
    if HAS_GPU:
        machine_info["ceilings"] = ceilings()


def pytest_benchmark_update_json(config, benchmarks, output_json):
    for entry in output_json["benchmarks"]:
        entry["stats"].pop("data", None)  # every round's time would make the file huge


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if re.search(config.getoption("--matching"), item.nodeid)]
    for item in items:
        if "benchmark" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=synchronised_clock, warmup=False))
            item.add_marker(pytest.mark.timeout(3600))


@functools.cache
def ceilings():
    source = torch.randn(2**28 if HAS_GPU else 2**24, device=DEVICE)
    target = torch.empty_like(source)
    milliseconds = device_milliseconds(lambda: target.copy_(source), DEVICE)
    return {"TFLOP/s": matmul_flops_per_second(DEVICE, DTYPE) / 1e12, "GB/s": 2 * source.nbytes / milliseconds / 1e6}


@pytest.fixture
def timed(benchmark):
    """Time `work` as `contender` in `group`. Give its `flops` or `traffic` in bytes to get a rate.

    The contenders `beside` it each run once before each of its rounds, so a machine whose speed drifts favours none.
    """

    def time(work, group, contender, *, flops=None, traffic=None, items=None, rounds=None, warm_up=2, beside=None):
        benchmark.group = group
        benchmark.extra_info["contender"] = contender
        times_beside = collections.defaultdict(list)

        def run_the_others():
            for name, other in (beside or {}).items():
                began = synchronised_clock()
                other()
                times_beside[name].append(synchronised_clock() - began)

        run_the_others()
        with recorded_choices() as choices:
            for _ in range(warm_up):  # compilation and the trial are not timed
                work()
        if choices and contender.startswith("tvlt-fast"):
            benchmark.extra_info["backends"] = {op: choice.backend for op, choice in choices.items()}
        result = benchmark.pedantic(work, setup=run_the_others, rounds=rounds) if rounds else benchmark(work)
        if beside:
            benchmark.extra_info["beside"] = {name: statistics.median(own[1:]) for name, own in times_beside.items()}
        if benchmark.stats:
            seconds = benchmark.stats.stats.median
            if items:
                benchmark.extra_info |= {"rate": items[0] / seconds, "unit": f"{items[1]}/s"}
            elif flops or traffic:
                if HAS_GPU:  # a rate is the kernel's, as in a step, where the host runs ahead
                    seconds = device_milliseconds(work, DEVICE) / 1e3
                unit, rate = ("TFLOP/s", flops / seconds / 1e12) if flops else ("GB/s", traffic / seconds / 1e9)
                benchmark.extra_info |= {"rate": rate, "unit": unit, "share_of_ceiling": rate / ceilings()[unit]}
        return result

    return time


@pytest.fixture(params=["forward", "forward + backward"])
def direction(request):
    return request.param


@pytest.fixture
def race(timed):
    """Time one contender for an op, then check that it computed what the reference does."""

    def run(group, contender, function, arguments, reference, *, backward=False, **rates):
        if contender == "tvlt-fast kernel" and not HAS_GPU:
            pytest.skip("tvlt-fast kernel: needs a GPU")
        if "compiled" in contender:
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        with use_backend("kernel" if contender == "tvlt-fast kernel" else "auto"):
            if backward:
                d_outputs = draw_output_gradients(function, arguments)
                result = timed(
                    lambda: forward_and_backward(function, arguments, d_outputs)[0], group, contender, **rates
                )
            else:
                with torch.no_grad():
                    result = timed(lambda: function(*arguments), group, contender, **rates)
        with torch.no_grad():
            got, expected = (out[0] if isinstance(out, tuple) else out for out in (result, reference()))
            assert (got.float() - expected.float()).norm() <= 0.02 * expected.float().norm()

    return run
