"""Other projects' models with and without `accelerate`: a training step and inference, eager and compiled."""

import dataclasses
import gc

import pytest
import torch

from tvlt_fast import accelerate, accelerated_modules
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.dropin import plans

from .baselines import Peer, hugging_face_model
from .families import BASE, FAMILIES, TOY
from .support import DEVICE, DTYPE, HAS_GPU, on_gpu

TVLT_WORKLOADS = {
    "toy": Workload(2, 1, 32, ragged=True, tiny=True),
    "1 clip of 4 frames": Workload(1, 4, 512),
    "full": Workload(8),  # more clips than this leave the original short of memory
    "ragged": Workload(8, ragged=True),
}


@pytest.fixture
def time_model(timed, benchmark):
    """Time `work`, and note its peak memory and how many of `model`'s blocks ran on our ops."""
    torch.compiler.reset()
    gc.collect()

    def time(work, model, group, contender, batch):
        work()  # compilation and the trial count towards neither time nor memory
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()
        timing = {"items": (batch, "samples"), "rounds": 8 if HAS_GPU else 3, "warm_up": 1 if HAS_GPU else 0}
        assert timed(work, f"accelerate: {group}", contender, **timing).isfinite().all()
        benchmark.extra_info["accelerated_blocks"] = len(accelerated_modules(model))
        if HAS_GPU:
            benchmark.extra_info["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30

    return time


def first_output(out):
    return out if isinstance(out, torch.Tensor) else out[0]


def training_step(model, inputs):
    """With float32 weights, bf16 autocast on a GPU, and fused AdamW."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True)

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU):
            loss = first_output(model(**inputs)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def inference(model, inputs):
    """With bf16 weights on a GPU."""
    model.eval().to(DTYPE)
    inputs = {name: value.to(DTYPE) if value.is_floating_point() else value for name, value in inputs.items()}
    return torch.no_grad()(lambda: first_output(model(**inputs)))


TASKS = {"training": training_step, "inference": inference}


def prepared(subject, task, contender):
    model, inputs = subject
    model.to(DEVICE)
    if contender.startswith("tvlt-fast"):
        accelerate(model, always="always" in contender)
    if contender.endswith("compiled"):
        model.compile(dynamic=False)
    return TASKS[task](model, {name: value.to(DEVICE) for name, value in inputs.items()}), model


@pytest.mark.parametrize("contender", ["tvlt-fast eager", "original eager", "tvlt-fast compiled", "original compiled"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", [on_gpu(name) for name in FAMILIES])
def test_family(time_model, name, task, contender):
    family = FAMILIES[name]
    work, model = prepared(family.build(BASE, family.batch), task, contender)
    time_model(work, model, f"{name}, {task}", contender, family.batch)


# "always" shows whether `accelerate` is right to leave a model alone where it does.
EAGER = ["tvlt-fast eager", "tvlt-fast always eager", "original eager"]


@pytest.mark.parametrize("contender", EAGER)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("batch", [1, on_gpu(16), on_gpu(48), on_gpu(80)])
def test_small_batch(time_model, batch, task, contender):
    work, model = prepared(FAMILIES["ViT"].build(BASE, batch), task, contender)
    time_model(work, model, f"ViT, batch of {batch}, {task}", contender, batch)


@pytest.mark.parametrize("contender", EAGER)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", FAMILIES)
def test_toy(time_model, name, task, contender):
    """Too small to show anything but the host's time. It checks the harness without a GPU."""
    work, model = prepared(FAMILIES[name].build(TOY, 2), task, contender)
    time_model(work, model, f"toy {name}, {task}", contender, 2)
    assert len(accelerated_modules(model)) == (TOY.depth if "always" in contender else 0)


@pytest.mark.parametrize("compiled", [False, on_gpu(True)], ids=["eager", "compiled"])
@pytest.mark.parametrize("accelerated", [True, False], ids=["accelerated", "original"])
@pytest.mark.parametrize("name", ["toy", "1 clip of 4 frames", on_gpu("full"), on_gpu("ragged")])
def test_step(time_model, name, accelerated, compiled):
    """Hugging Face's TvltForPreTraining, which has no SDPA."""
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, "TvltModel"):
        pytest.skip("transformers 5 has no TVLT")
    workload = TVLT_WORKLOADS[name]
    peer = Peer("hugging-face", compiled=compiled, bf16=HAS_GPU)
    model = hugging_face_model(workload).to(DEVICE)
    step = peer.step(workload, DEVICE, accelerate(model) if accelerated else model)
    contender = str(dataclasses.replace(peer, model="tvlt-fast") if accelerated else peer)
    time_model(step, model, f"TVLT, {name}", contender, workload.batch)


@pytest.mark.parametrize("name", FAMILIES)
def test_finding_changes(timed, name):
    """What each call of a block spends on seeing that the block is still the one that was probed."""
    model, _inputs = FAMILIES[name].build(TOY, 2)
    accelerate(model, always=True)
    block = model.get_submodule(accelerated_modules(model)[0])

    def check():
        return [plans.plan_for_call(block, plans.status_of(block)) for _ in range(1000)]

    timed(check, "accelerate: finding changes", name, items=(1000, "calls"), rounds=5, warm_up=1)
