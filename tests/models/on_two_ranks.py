"""Run by test_wrapping.py on two ranks. The second rank's clips have no sound, so it has no pair to match."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.models.support import SMALL
from tvlt_fast import Tvlt, TvltConfig, pretraining_losses
from tvlt_fast.models.transformer import Block
from tvlt_fast.training.synthetic import synthetic_batch

BATCHES = [synthetic_batch(lengths, 1, torch.device("cpu"), seed) for seed, lengths in enumerate([[40, 7], [0, 0]])]


def pretraining_loss(model, batch):
    return pretraining_losses(model, batch)["loss"]


def classifier_loss(model, batch):
    return model(batch.video, batch.mel(), batch.mel_lengths).square().sum()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(name, wrap, loss, **config):
    torch.manual_seed(0)
    model = Tvlt(TvltConfig(**SMALL | config))
    alone = copy.deepcopy(model)
    wrapped = wrap(model)
    for _step in range(2):  # DDP reports a parameter that it waited for only in the next step
        loss(wrapped, BATCHES[dist.get_rank()]).backward()
        sum(loss(alone, batch) / 2 for batch in BATCHES).backward()
    for (path, param), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        gradient = param.grad.full_tensor() if isinstance(param.grad, DTensor) else param.grad
        torch.testing.assert_close(gradient, expected.grad, atol=1e-5, rtol=1e-3, msg=f"{name}: {path}")


def with_unused_heads(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def check_all(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    check("ddp", DistributedDataParallel, pretraining_loss)
    check("fsdp", sharded, pretraining_loss)
    check("ddp-classifier", with_unused_heads, classifier_loss, outputs=3)
    check("fsdp-classifier", sharded, classifier_loss, outputs=3)
    dist.destroy_process_group()
    store.with_name(f"done-{rank}").touch()
