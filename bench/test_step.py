"""Whole steps: pretraining and fine-tuning, on the headline workloads and on shapes away from them."""

import gc

import pytest
import torch

from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.benchmark.yardstick import ATTENTION

from .baselines import Peer
from .support import DEVICE, HAS_GPU, on_gpu

WORKLOADS = {
    "pretraining: toy model": Workload(2, 1, 64, ragged=True, tiny=True),
    "pretraining: full": Workload(),
    "pretraining: ragged": Workload(ragged=True),
    "pretraining: 4 frames": Workload(frames=4),
    "pretraining: 16 frames": Workload(batch=16, frames=16),
    "pretraining: one image": Workload(frames=1),
    "pretraining: batch 1": Workload(batch=1),
    "pretraining: batch 7": Workload(batch=7),
    "pretraining: 2 x 128 patches": Workload(audio_patch="2x128"),
    "pretraining: 20 s of audio": Workload(mel_frames=1728),
    "fine-tuning: toy model": Workload(2, 1, 64, encoder_only=True, tiny=True),
    "fine-tuning: ragged": Workload(ragged=True, encoder_only=True),
}
PEERS = {str(peer): peer for peer in (Peer(attention=name) for name in ATTENTION)}


@pytest.mark.parametrize("contender", ["tvlt-fast", *PEERS])
@pytest.mark.parametrize("name", [name if workload.tiny else on_gpu(name) for name, workload in WORKLOADS.items()])
def test_step(timed, benchmark, name, contender):
    workload = WORKLOADS[name]
    gc.collect()
    step = PEERS[contender].step(workload, DEVICE) if contender in PEERS else workload.our_step(DEVICE)
    if HAS_GPU:
        step()  # compilation and the trial use memory of their own
        torch.cuda.reset_peak_memory_stats()
    assert timed(step, name, contender, items=(workload.batch, "clips"), rounds=8).isfinite().all()
    if HAS_GPU:
        benchmark.extra_info["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
