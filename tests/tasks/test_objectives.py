"""Tasks that users put together, `pretraining_losses`, and stochastic depth."""

import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.tasks.support import CPU, GivenRows, clips_of, task_of
from tvlt_fast import Objective, Task, pretraining_losses
from tvlt_fast.batch import ClipInfo
from tvlt_fast.models.flops import FlopCounter
from tvlt_fast.models.packing import plan_stack
from tvlt_fast.models.patches import Patches
from tvlt_fast.models.transformer import BlockOptions, Transformer
from tvlt_fast.tasks.inputs import embed_clips
from tvlt_fast.tasks.masks import PatchMask
from tvlt_fast.tasks.matching import Matching
from tvlt_fast.tasks.siblings.reserve_sequences import SpanPlanner
from tvlt_fast.training.synthetic import full_batch, labelled_rows, synthetic_batch


class Rows(Objective):
    def __init__(self, term="row", weight=2.0):
        self.loss_weights = {term: weight}

    def losses(self, batch, ranks):
        return {"row": torch.tensor(sum(clip.row for clip in batch.clips))}


def test_a_users_objective_joins_ours():
    model = task_of("pretrain-tiny").model
    task = Task(model, [Matching(model), Rows()])
    metrics = task.validate(GivenRows([synthetic_batch([20] * count, 1, CPU) for count in (2, 3)])).metrics
    assert metrics["row"] == (1 + 3) / 5
    assert metrics["loss"] == pytest.approx(metrics["matching_loss"] + 2 * metrics["row"])
    assert not task.counts_every_clip
    assert Task(model, [Rows()]).counts_every_clip


@pytest.mark.parametrize("objectives", [[], [Rows(weight=0)], [Rows(), Rows()], [Rows("loss")]])
def test_a_task_that_cannot_train_is_refused(objectives):
    with pytest.raises(ValueError, match="needs"):
        Task(None, objectives)


@pytest.mark.parametrize(("model", "fields"), [({}, {}), ({"language": "text"}, {"video_mask_ratio": 0.5})], ids=str)
def test_pretraining_losses_are_the_trainers(model, fields):
    task = task_of("pretrain-tiny", **model, **fields)
    batch = full_batch(clips_of("pretrain-tiny"), 3, CPU)
    losses = pretraining_losses(task.model, batch, **fields)
    expected = task.validate(GivenRows([batch])).metrics
    assert {term: mean.item() for term, mean in losses.items()} == pytest.approx(expected, rel=1e-5)
    losses["loss"].backward()
    assert all(param.grad is not None for param in task.model.parameters())


def test_pretraining_losses_of_silent_clips_are_finite():
    losses = pretraining_losses(task_of("pretrain-tiny").model, synthetic_batch([0, 0], 1, CPU))
    assert losses["matching_loss"] == losses["audio_loss"] == 0
    assert losses["loss"].item() == pytest.approx(0.3 * losses["video_loss"].item())


@given(st.integers(0, 2**32), st.integers(0, 3), st.integers(0, 200), st.floats(0, 1), st.floats(0.01, 1))
def test_a_mask_draws_its_quota(seed, frames, mel_length, hidden_ratio, decoded_ratio):
    video = Patches.of_video(torch.zeros(1, 3, 3, 224, 224, dtype=torch.uint8), [frames])
    audio = Patches.of_mel(torch.zeros(1, 200, 128), [mel_length], (16, 16))
    for modality, patches in (("video", video), ("audio", audio)):
        mask = PatchMask(modality, hidden_ratio, decoded_ratio)
        kept, shown = mask.draw([ClipInfo(0, seed, 1)], patches)
        assert (shown.sum(), (kept.present & ~shown).sum()) == mask.quota(int(patches.counts))


def test_reserve_plans_each_clip_once():
    task = task_of("reserve-tiny")
    batch = full_batch(clips_of("reserve-tiny"), 2, CPU)
    with mock.patch.object(SpanPlanner, "plan", autospec=True, side_effect=SpanPlanner.plan) as plan:
        task.counts(batch)
        task.passes(batch.to(CPU))[0]()
    assert plan.call_count == 2


def test_stochastic_depth_drops_whole_sequences_at_a_rising_rate_and_keeps_the_mean():
    stack = Transformer(8, 2, 1, BlockOptions(drop_path=0.5))
    for param in stack.parameters():
        torch.nn.init.zeros_(param)
    for block in stack.blocks:
        torch.nn.init.ones_(block.down.bias)  # so each block adds 1, times its scale
    plan = plan_stack(torch.full((4000,), 2), CPU)._replace(layers=(0, 1))
    first, second = stack(torch.zeros(8000, 8), plan)[1:, :, 0].view(2, 4000, 2)
    for added, rate in ((first, 0.25), (second - first, 0.5)):
        assert torch.equal(added[:, 0], added[:, 1])
        assert (added == 0).float().mean().item() == pytest.approx(rate, abs=0.03)
        assert added.mean().item() == pytest.approx(1, abs=0.06)
    assert (stack.eval()(torch.zeros(8000, 8), plan)[2] == 2).all()


@pytest.mark.parametrize("separate_encoders", [False, True])
def test_tvlts_stochastic_depth_follows_each_clips_seed_alone(separate_encoders):
    model = task_of("classify-tiny", drop_path=0.5, separate_encoders=separate_encoders).model.train()
    batch = synthetic_batch([20, 33, 9], 1, CPU)
    last = dataclasses.replace(
        batch, clips=batch.clips[2:], video=batch.video[2:], frame_counts=[1], waveforms=batch.waveforms[2:]
    )
    states = embed_clips(model, batch)
    torch.testing.assert_close(embed_clips(model, last), states[2:], atol=1e-5, rtol=1e-4)
    assert not torch.allclose(embed_clips(model.eval(), batch), states, atol=1e-2)


@pytest.mark.parametrize("name", ["vatt-classify-tiny", "merlot-choice-tiny", "reserve-classify-tiny"])
def test_the_siblings_have_stochastic_depth(name):
    model = task_of(name, drop_path=0.5).model
    batch = full_batch(clips_of(name), 3, CPU, labelled_rows()[0])
    assert not torch.allclose(embed_clips(model.train(), batch), embed_clips(model.eval(), batch), atol=1e-2)


def test_flops_are_counted_only_while_asked():
    stack = Transformer(8, 2, 1)
    counter = FlopCounter(stack)
    plan = plan_stack(torch.tensor([5]), CPU)
    with counter.counting():
        stack(torch.zeros(5, 8), plan)
    stack(torch.zeros(5, 8), plan)
    assert (counter.take(), counter.take()) == (2 * (2 * 12 * 8 * 8 * 5 + 4 * 5 * 5 * 8), 0)


@pytest.mark.parametrize("name", ["classify", "vqa", "vatt-classify", "merlot-qa", "reserve-choice"])
def test_autocast_does_not_round_a_classifiers_logits_into_ties(name):
    """Near 8, bf16's steps are 0.06, and a tie is scored as a miss."""
    rows = [cells | {"answer": cells["label"]} for cells in labelled_rows(4)]
    task = task_of(f"{name}-tiny", rows)
    task.model.eval().classifier.out.bias.data.fill_(8)
    task.model.classifier.out.weight.data.mul_(0.01)
    batch = full_batch(clips_of(f"{name}-tiny"), 1, CPU, rows[0])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (logits,) = task.evaluator.logits(batch)
    assert len(logits.unique()) == 4
