"""A contrastive step gives the update of its whole batch, whatever its micro-batches."""

import dataclasses
import weakref

import pytest
import torch

from tests.kernels.support import DEVICE
from tests.tasks.support import CPU, train
from tests.train.support import metrics
from tvlt_fast.data.loading import loader
from tvlt_fast.errors import SettingError
from tvlt_fast.models.catalogue import MODELS
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.runtime import autocast
from tvlt_fast.tasks import contrast
from tvlt_fast.tasks.task import Objective
from tvlt_fast.training import feed, gradient_cache, micro_batch
from tvlt_fast.training.process import seed_generators
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch
from tvlt_kernels import fused_gradient_accumulation, use_backend

ALONE = Ranks(CPU)
NAMES = "vatt", "merlot", "reserve"


def trainer_and_batch(name, **fields):
    """Of five clips, one has no sound, one no words, and one neither."""
    torch.manual_seed(0)
    recipe = Recipe.load(f"{name}-tiny", **fields)
    batch = full_batch(recipe.clips, 5, CPU)
    wordless = {"words": (), "text": "", "captions": ()}
    changes = {}, {"samples": 0}, wordless, {}, wordless | {"samples": 0}
    clips = [dataclasses.replace(clip, **change) for clip, change in zip(batch.clips, changes, strict=True)]
    return Trainer(recipe.build_task(), recipe.training, ALONE), dataclasses.replace(batch, clips=clips)


def split(batch, size):
    parts = [slice(first, first + size) for first in range(0, len(batch.clips), size)]
    fields = "clips", "video", "frame_counts", "waveforms"
    return [dataclasses.replace(batch, **{name: getattr(batch, name)[part] for name in fields}) for part in parts]


def gradient(trainer):
    return torch.cat([param.grad.flatten() for param in trainer.parameters.values()])


def assert_same_gradient(found, expected):
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, {}) for name in NAMES),
        ("vatt", {"shared_backbone": True, "text_weight": 0.0}),
        ("merlot", {"contrast_weight": 0.0}),
        ("reserve", {"sound_as": "none"}),
    ],
    ids=str,
)
def test_micro_batches_give_the_whole_batchs_step(monkeypatch, name, fields):
    whole, batch = trainer_and_batch(name, **fields)
    counts = whole.train_step(0, [batch])
    monkeypatch.setattr(contrast, "MAX_LOGITS", 20)
    for size, recompute in ((1, False), (3, True)):
        cached, _batch = trainer_and_batch(name, recompute=recompute, **fields)
        assert torch.equal(cached.train_step(0, split(batch, size)), counts)
        torch.testing.assert_close(cached.sums, whole.sums, rtol=1e-4, atol=0)
        assert_same_gradient(gradient(cached), gradient(whole))
        torch.testing.assert_close(dict(cached.task.model.named_buffers()), dict(whole.task.model.named_buffers()))


@pytest.mark.parametrize(("name", "dropout"), [("vatt", 0.3), ("merlot", 0.3), ("reserve", 0.0)])
def test_the_second_pass_has_the_first_ones_dropout(monkeypatch, name, dropout):
    """Against plain autograd, with every micro-batch's graph alive."""
    trainer, batch = trainer_and_batch(name, dropout=dropout, drop_path=0.3)
    batches = split(batch, 2)
    seeds = []
    monkeypatch.setattr(
        gradient_cache, "seed_generators", lambda seed, _: [seeds.append(seed), torch.manual_seed(seed)]
    )
    monkeypatch.setattr(trainer, "update_weights", lambda _step: None)
    counts = trainer.train_step(0, batches)
    del seeds[len(batches) :]
    assert len(set(seeds)) == len(batches)
    found = gradient(trainer)

    trainer.task.model.zero_grad(set_to_none=False)
    (objective,) = trainer.task.objectives
    encoded = []
    for seed, part in zip(seeds, batches, strict=True):
        seed_generators(seed, CPU)
        encoded.append(objective.encode(part))
    joined = {key: torch.cat([features[key] for features, _sums in encoded]) for key in encoded[0][0]}
    totals = {term: sum(sums[term] for _features, sums in encoded) for term in encoded[0][1]}
    totals |= objective.contrast(joined, ALONE)
    terms = zip(objective.loss_weights.items(), counts.tolist(), strict=True)
    sum(weight * totals[term] / count for (term, weight), count in terms).backward()
    assert_same_gradient(found, gradient(trainer))


@pytest.mark.parametrize("name", NAMES)
def test_a_cached_step_in_bf16_is_near_the_whole_one(name):
    whole, batch = trainer_and_batch(name, precision="bf16")
    cached, _batch = trainer_and_batch(name, precision="bf16")
    whole.train_step(0, [batch])
    cached.train_step(0, split(batch, 2))
    assert torch.cosine_similarity(gradient(cached), gradient(whole), 0) > 0.99


@pytest.mark.parametrize("name", ["vatt", "merlot"])
def test_the_kernels_draw_the_same_dropout_in_both_passes(name):
    fields = {} if name == "vatt" else {"num_frames": 2, "group_size": 2}
    recipe = Recipe.load(f"{name}-tiny", depth=1, heads=1, width=32, dropout=0.3, **fields)
    trainer = Trainer(recipe.build_task(), recipe.training, Ranks(DEVICE))
    batch = full_batch(recipe.clips, 1, DEVICE)
    with use_backend("kernel"):
        cache = gradient_cache.GradientCache(trainer.task, DEVICE)
        with autocast("auto", DEVICE):
            cache.add(batch)
        (cached,) = cache.micro_batches
        leaves = [rows for rows in cached.features[0].values() if rows.requires_grad]
        for rows in leaves:
            rows.grad = rows.detach()
        with fused_gradient_accumulation(), autocast("auto", DEVICE):
            _sums, pairs = cache.replay(cached, 0, batch)
    assert len(pairs) == len(leaves) > 0
    for second, first in pairs:
        torch.testing.assert_close(second, first)


def test_a_step_whose_second_read_differs_is_skipped():
    trainer, batch = trainer_and_batch("vatt")
    before = {name: tensor.clone() for name, tensor in trainer.task.model.state_dict().items()}
    first, second = split(batch, 3)
    trainer.train_step(0, feed.Stream(2, map(iter, ([first, second], [first, split(batch, 2)[0]]))))
    assert trainer.bad_steps.tolist() == [1, 1]
    torch.testing.assert_close(trainer.task.model.state_dict(), before, rtol=0, atol=0)


def test_a_large_step_is_read_twice_and_never_held(clips, tmp_path, monkeypatch):
    fields = {"steps": 2, "batch": 10, "adam_epsilon": 1e-3}
    whole = train("vatt-tiny", clips, tmp_path / "whole", **fields)
    alive = weakref.WeakSet()
    most = []
    run_job = loader.run_job

    def counting(decoder, *arguments):
        result = run_job(decoder, *arguments)
        if decoder.training:
            alive.add(result.batch.video)
            most.append(len(alive))
        return result

    monkeypatch.setattr(loader, "run_job", counting)
    monkeypatch.setattr(feed, "HELD_WHOLE", 4)
    cached = train("vatt-tiny", clips, tmp_path / "cached", **fields, micro_batch=1)
    assert len(most) == 2 * 2 * 10
    assert max(most) <= 4
    assert [row["loss"] for row in metrics(cached)] == pytest.approx([row["loss"] for row in metrics(whole)], rel=1e-3)
    weights = [MODELS["vatt"].from_pretrained(run).state_dict() for run in (cached, whole)]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=1e-3)


def saved_elements(forward):
    """The size of each tensor that autograd keeps for the backward."""
    sizes = []

    def pack(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return sizes


def test_chunked_logits_are_not_kept(monkeypatch):
    x, y = torch.randn(2, 64, 4, requires_grad=True)

    def both():
        contrast.info_nce(x, y, 2, ALONE)
        contrast.mil_nce(x, y, torch.arange(64), 2, ALONE, 0)

    assert max(saved_elements(both)) == 64 * 64
    monkeypatch.setattr(contrast, "MAX_LOGITS", 64 * 8)
    assert max(saved_elements(both)) == 64 * 4


def test_recomputation_covers_merlots_resnet():
    model = Recipe.load("merlot-tiny").build_task().model
    frames = torch.rand(16, 3, 64, 64)
    kept = sum(saved_elements(lambda: model.frame_encoder.resnet(frames)))
    model.set_activation_checkpointing()
    assert sum(saved_elements(lambda: model.frame_encoder.resnet(frames))) < kept / 5


def test_an_objective_that_cannot_be_cached_refuses_accumulation():
    class Whole(Objective):
        contrasts_clips = True

        def __init__(self):
            self.loss_weights = {"whole_loss": 1.0}

    recipe = Recipe.load("vatt-tiny", micro_batch=4)
    task = recipe.build_task()
    assert micro_batch.starting_micro_batch(recipe, task, ALONE) == 4
    with pytest.raises(SettingError, match="each GPU must hold 16 at once, not micro_batch 4"):
        micro_batch.starting_micro_batch(recipe, dataclasses.replace(task, objectives=[Whole()]), ALONE)


@pytest.mark.parametrize(("name", "sizes"), [("vatt", [32, 32]), ("merlot", [5, 11]), ("reserve", [6, 15])])
def test_the_default_micro_batch_follows_the_cards_memory(name, sizes):
    recipe = Recipe.load(name, tokenizer="hashed")
    with torch.device("meta"):
        task = recipe.build_task()
    assert [micro_batch.estimate_micro_batch(recipe, task, gib * 2**30) for gib in (24, 48)] == sizes
