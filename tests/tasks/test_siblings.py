"""VATT, MERLOT and RESERVE: sizes, losses on worked examples, masks, and independence from ranks and batches."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given

from tests.kernels.support import DEVICE, HAS_GPU, seeds
from tests.media.support import write_video
from tests.tasks.support import CPU, clips_of, rows_of, task_of, train, write_manifest
from tests.train.support import finish, flags, metrics, start
from tvlt_fast.batch import ClipInfo
from tvlt_fast.models.catalogue import MODELS
from tvlt_fast.models.merlot.model import AttentionReceived
from tvlt_fast.models.padded import Padding
from tvlt_fast.models.reserve import Reserve, ReserveConfig, sequences
from tvlt_fast.models.reserve.layers import centred, position_scale
from tvlt_fast.models.vatt.layers import relative_buckets
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.presets import RECIPES
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.tasks.contrast import info_nce, mil_nce
from tvlt_fast.tasks.siblings import ordering
from tvlt_fast.tasks.siblings.guided_masks import choose_masked
from tvlt_fast.tasks.siblings.reserve_sequences import SpanPlanner, SpanSettings
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows
from tvlt_kernels import use_backend

ALONE, EAST, NORTH = Ranks(CPU), [1000.0, 0.0], [0.0, 1000.0]


@pytest.mark.parametrize(("name", "count"), [("vatt", 193_877_292), ("merlot", 235_534_634), ("reserve", 316_412_163)])
def test_base_parameter_counts(name, count):
    with torch.device("meta"):
        assert sum(each.numel() for each in MODELS[name]().parameters() if each.requires_grad) == count


def test_info_nce_on_a_worked_example():
    x, y = torch.tensor([EAST, NORTH]), torch.tensor([EAST, EAST])  # the scores are [[2, 2], [0, 0]]
    from_y = math.log(1 + math.exp(-2)) + math.log(1 + math.exp(2))
    assert info_nce(x, y, 2, ALONE).item() == pytest.approx((2 * math.log(2) + from_y) / 2)
    from_x = math.log(2 + math.exp(-2)) + math.log(2 + math.exp(2))
    assert info_nce(x, y, 2, ALONE, torch.tensor([NORTH])).item() == pytest.approx((from_x + from_y) / 2)


def test_mil_nce_on_a_worked_example():
    """Video 0 has two sentences, video 1 has none and is only a negative, and video 2 has one."""
    videos, sentences = torch.tensor([EAST, EAST, NORTH]), torch.tensor([EAST, NORTH, NORTH])
    first = math.log((math.e + 2) + (2 * math.e + 1) + (2 + math.e)) - math.log(math.e + 1)
    last = math.log((1 + 2 * math.e) + (2 + math.e)) - 1
    loss = mil_nce(videos, sentences, torch.tensor([0, 0, 2]), 1, ALONE, 0)
    assert loss.item() == pytest.approx(first + last)
    perfect = mil_nce(videos[1:], videos[1:], torch.arange(2), 100, ALONE, 0)
    assert perfect.item() == pytest.approx(2 * math.log(2), rel=1e-4)  # each positive is in its denominator twice


def test_merlots_losses_on_heads_that_say_nothing():
    task = task_of("merlot-tiny", shuffle_probability=0.0)
    model, batch = task.model, full_batch(clips_of("merlot-tiny"), 3, CPU)
    for layer in (model.word_head[2], model.text_head.out, model.text_frame_head.out, model.frame_frame_head.out):
        torch.nn.init.zeros_(layer.weight)
    sums, counts = task.passes(batch)[0](), task.counts(batch)
    expected = {
        "word_loss": math.log(1024),
        "contrast_loss": math.log(counts["contrast_loss"]),
        "order_loss": 0.02 * math.log(4),
    }
    assert {term: total.item() / counts[term] for term, total in sums.items()} == pytest.approx(expected, rel=1e-5)
    logits = torch.log(torch.tensor([0.1, 0.2, 0.3, 0.4])).expand(1, 2, 2, 4)
    torch.testing.assert_close(ordering.pair_losses(logits), -torch.tensor([[[0.2, 0.3], [0.4, 0.2]]]).log())


def test_reserves_losses_on_a_head_that_says_nothing():
    task = task_of("reserve-tiny")
    torch.nn.init.zeros_(task.model.head.weight)
    batch = full_batch(clips_of("reserve-tiny"), 2, CPU)
    sums, counts = task.passes(batch)[0](), task.counts(batch)
    assert (counts["frame_loss"], counts["audio_loss"]) == (8, 6)
    expected = {
        "frame_loss": math.log(8),
        "audio_loss": math.log(24 * 6) / 2,
        "text_loss": math.log(counts["text_loss"]),
    }
    assert {term: total.item() / counts[term] for term, total in sums.items()} == pytest.approx(expected, rel=1e-5)


def test_positions_follow_the_released_code():
    assert relative_buckets(70)[0, [0, 1, 7, 8, 11, 16, 69]].tolist() == [0, 17, 23, 24, 25, 26, 31]
    assert relative_buckets(70)[[1, 8, 16], 0].tolist() == [1, 8, 10]
    assert centred(5).tolist() == [-2, -1, 1, 2, 3]
    factors = position_scale(torch.tensor([[0.0, 0.1]]))
    assert factors.shape == (1, 32)
    angle = 0.1 * math.pi * 5  # the last pair of the second axis
    assert factors[0, [0, 1, 30, 31]].tolist() == pytest.approx(
        [-1, 1, math.sin(angle) - math.cos(angle), math.sin(angle) + math.cos(angle)], abs=1e-6
    )


def test_attention_received_is_the_column_sum():
    qkv, attend = torch.randn(5, 3, 2, 8), AttentionReceived(Padding.of_lengths(torch.tensor([2, 3]), CPU))
    attend(qkv, torch.tensor([0, 2, 5]), 3)
    columns = [
        (torch.einsum("qhd,khd->hqk", each[:, 0], each[:, 1]) / 8**0.5).softmax(2).mean(0).sum(0)
        for each in qkv.split([2, 3])
    ]
    torch.testing.assert_close(attend.padding.pack(attend.totals), torch.cat(columns))


def test_guided_masks_take_a_fifth_in_spans_and_favour_attended_words():
    maskable, attention = (
        (torch.arange(128) % 32 > 0).repeat(200, 1),
        (torch.arange(128) % 5 == 2).float().repeat(200, 1),
    )
    maskable[0], maskable[1, 2:] = False, False
    places = choose_masked(attention, maskable, 0.2, [np.random.default_rng(seed) for seed in range(200)])
    masked = torch.zeros(200 * 128).index_add(0, places, torch.ones(len(places))).view(200, 128)
    assert masked.sum(1).tolist() == [0, 1] + [25] * 198
    assert masked.max() == 1
    assert not masked[~maskable].any()
    assert masked[attention > 0].mean() > 1.5 * masked[attention == 0].mean()
    assert (masked[:, 1:] * masked[:, :-1]).sum() > 0.4 * masked.sum()  # scattered masks would give 0.2


@given(seeds)
def test_reserve_never_shows_what_it_asks_for(tmp_path_factory, seed):
    (web := tmp_path_factory.mktemp("web") / "web.txt").write_text(" ".join(f"w{n % 999}" for n in range(9000)))
    with torch.device("meta"):
        model = Reserve(ReserveConfig(tokenizer="hashed", vocabulary=2**30))
    words = tuple(((at + 0.5) / 96, f"word{at}") for at in range(96))
    plan = SpanPlanner(model, 16, SpanSettings(web_text=str(web))).plan(ClipInfo(0, seed, 1, words=words), 0, 0)
    masks = collections.Counter(
        kind for sequence in plan.sequences for kind, *_ in sequence.tokens if kind in sequences.READ
    )
    assert masks == {sequences.MASK: 24 + 38, sequences.MASK_AUDIO: 12, sequences.FRAME_QUERY: 16}
    asked = sorted(
        about
        for sequence in plan.sequences
        for kind, _, about in sequence.tokens
        if kind == sequences.MASK and about >= 0
    )
    assert asked == list(range(len(plan.spans))) == list(range(48))
    for sequence in (each for each in plan.sequences if each.frames):
        assert len(sequence.tokens) <= 160
        shown = {kind for kind, *_ in sequence.tokens}
        assert not any(
            shown & set(plan.spans[about])
            for kind, _, about in sequence.tokens
            if kind == sequences.MASK and about >= 0
        )
        assert not {sequences.AUDIO_SPAN, sequences.MASK_AUDIO} <= shown


def awkward_batch(name, device=CPU):
    """An image, a clip with no sound, one with no words and a short one."""
    batch = full_batch(clips_of(name), 4, device, labelled_rows()[1])
    changes = {"samples": 0}, {"samples": 0}, {"words": (), "text": "", "captions": ()}, {"samples": 300}
    clips = [dataclasses.replace(clip, **change) for clip, change in zip(batch.clips, changes, strict=True)]
    return dataclasses.replace(batch, clips=clips, frame_counts=[1, *batch.frame_counts[1:]])


@pytest.mark.parametrize("name", [name for name in RECIPES if name.endswith("tiny")])
def test_every_recipe_takes_awkward_clips_in_bf16_with_recomputation(name):
    recipe = Recipe.load(name, precision="bf16", recompute=True)
    stepper = Trainer(task := recipe.build_task(labelled_rows(3)), recipe.training, Ranks(DEVICE))
    assert math.isfinite(task.means_of(stepper.sums, stepper.train_step(0, [awkward_batch(name, DEVICE)]))["loss"])
    assert not stepper.bad_steps.any()


@pytest.mark.parametrize("name", ["vatt-tiny", "merlot-tiny", "reserve-tiny"])
def test_the_kernels_give_the_references_losses(name):
    fields = {} if name == "vatt-tiny" else {"num_frames": 2, "group_size": 2}
    task = task_of(name, depth=1, heads=1, width=32, **fields)
    sums = []
    task.model.to(DEVICE)
    for backend in ("reference", "kernel"):
        with use_backend(backend), torch.no_grad(), torch.autocast(DEVICE.type, torch.float16, HAS_GPU):
            sums.append(task.passes(full_batch(clips_of(name, **fields), 2, DEVICE))[0]())
    torch.testing.assert_close(*sums, atol=1e-4, rtol=5e-2 if HAS_GPU else 1e-4)


@pytest.mark.parametrize(
    "name", ["vatt-classify-tiny", "merlot-choice-tiny", "reserve-choice-tiny", "reserve-cloze-tiny"]
)
def test_a_clips_logits_are_the_same_alone_and_in_a_batch(name):
    task = task_of(name)
    task.model.eval()
    batch = awkward_batch(name)
    alone = [
        dataclasses.replace(
            batch,
            clips=[clip],
            video=batch.video[at, None, :count],
            frame_counts=[count],
            waveforms=batch.waveforms[at, None, : clip.samples],
        )
        for at, (clip, count) in enumerate(zip(batch.clips, batch.frame_counts, strict=True))
    ]
    torch.testing.assert_close(
        torch.cat([task.evaluator.logits(each) for each in alone]), task.evaluator.logits(batch), atol=1e-3, rtol=1e-4
    )


TRAIN_ALL = """
import sys, torch.distributed as dist
from tvlt_fast.cli import main
dist.init_process_group("gloo")  # once, for all three runs
destroy = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None
for name in ("vatt", "merlot", "reserve"):
    main(["train", f"{name}-tiny", "--out", f"{sys.argv[1]}/{name}", *sys.argv[2:]], standalone_mode=False)
destroy()
"""


@pytest.mark.parametrize(("batch", "micro_batch"), [(3, 0), (7, 3)], ids=["whole", "cached"])
def test_two_ranks_give_the_update_of_one(clips, tmp_path, batch, micro_batch):
    """One rank has a clip more, sometimes without sound. When cached, only that rank has two micro-batches."""
    mute = [
        row | {"video": write_video(tmp_path / f"{at}.mp4", 1, audio=None)} for at, row in enumerate(rows_of(clips)[:3])
    ]
    fields = {
        "data": write_manifest(tmp_path / "m.csv", rows_of(clips)[3:6] + mute),
        "steps": 2,
        "batch": batch,
        "adam_epsilon": 1e-3,
    }
    (script := tmp_path / "train_all.py").write_text(TRAIN_ALL)
    arguments = flags(**fields, micro_batch=micro_batch, workers=0, device="cpu")
    finish(start([tmp_path / "two", *arguments], ranks=2, program=[script]))
    for name in ("vatt", "merlot", "reserve"):
        one, two = train(f"{name}-tiny", run=tmp_path / "one" / name, **fields), tmp_path / "two" / name
        assert [row["loss"] for row in metrics(two)] == pytest.approx([row["loss"] for row in metrics(one)], rel=1e-3)
        torch.testing.assert_close(
            *(MODELS[name].from_pretrained(each).state_dict() for each in (one, two)), atol=2e-4, rtol=1e-3
        )


def test_a_bad_step_leaves_the_batch_norms_as_they_were():
    recipe = Recipe.load("vatt-tiny")
    stepper = Trainer(task := recipe.build_task(), recipe.training, ALONE)
    task.model.video.aggregate.data.fill_(torch.nan)
    stepper.train_step(0, [full_batch(recipe.clips, 2, CPU)])
    assert all(each.isfinite().all() for each in task.model.buffers())
