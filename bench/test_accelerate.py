"""A training step of Hugging Face's TvltForPreTraining, with and without `accelerate`."""

import dataclasses
import gc

import pytest

from tvlt_fast import accelerate

from .baselines import Peer, hugging_face_model
from .support import DEVICE, HAS_GPU, on_gpu
from .workload import Workload

WORKLOADS = {
    "1 clip of 4 frames": Workload(1, 4, 512),
    "full": Workload(8),  # more clips than this leave the original short of memory
    "ragged": Workload(8, ragged=True),
}


@pytest.mark.parametrize("compiled", [False, on_gpu(True)], ids=["eager", "compiled"])
@pytest.mark.parametrize("accelerated", [True, False], ids=["accelerated", "original"])
@pytest.mark.parametrize("name", [name if each.batch == 1 else on_gpu(name) for name, each in WORKLOADS.items()])
def test_step(timed, name, accelerated, compiled):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, "TvltModel"):
        pytest.skip("transformers 5 has no TVLT")
    gc.collect()
    workload, peer = WORKLOADS[name], Peer("hugging-face", compiled, bf16=HAS_GPU)
    model = hugging_face_model(workload).to(DEVICE)
    step = peer.step(workload, DEVICE, accelerate(model) if accelerated else model)
    contender = str(dataclasses.replace(peer, model="tvlt-fast") if accelerated else peer)
    timing = {"items": (workload.batch, "clips"), "rounds": 8 if HAS_GPU else 3, "warm_up": 2 if HAS_GPU else 1}
    assert timed(step, f"accelerate: {name}", contender, **timing).isfinite()
