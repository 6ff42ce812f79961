"""Merging video patches that do not change."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.dropin.support import stirred
from tests.models.support import SMALL
from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.batch import Batch, ClipInfo
from tvlt_fast.models.merging import count_merged, find_repeats, merged
from tvlt_fast.models.patches import Patches
from tvlt_fast.recipes.training_settings import AugmentationSettings
from tvlt_fast.tasks.inputs import plan_summary
from tvlt_fast.training.augment import augmented, with_repeats

ARCHITECTURES = [{}, {"separate_encoders": True}, {"pooling": "mean"}]


def flat_patches(levels):
    """From [clips, frames, places] grey levels to frames with a row of flat patches."""
    return (
        torch.as_tensor(levels, dtype=torch.uint8).repeat_interleave(16, 2)[:, :, None, None].expand(-1, -1, 3, 16, -1)
    )


def partly_still(clips=2, frames=4):
    """Each patch is redrawn now and then, and is otherwise exactly as in the frame before."""
    generator = torch.Generator().manual_seed(0)
    video = torch.randint(256, (clips, frames, 3, 32, 48), generator=generator, dtype=torch.uint8)
    for frame in range(1, frames):
        stays = (
            (torch.rand(clips, 1, 2, 3, generator=generator) < 0.6).repeat_interleave(16, 2).repeat_interleave(16, 3)
        )
        video[:, frame] = video[:, frame - 1].where(stays, video[:, frame])
    return (
        video,
        torch.rand(clips, 40, 128, generator=generator) * 2 - 1,
        [40, 17][:clips],
        [frames, frames - 1][:clips],
    )


def whole_and_merging(**fields):
    """Without time embeddings a repeated patch is a repeated token, so merging must change nothing."""
    config = TvltConfig(**SMALL | {"outputs": 3, "decoder_depth": 0} | fields)
    whole = stirred(Tvlt(config)).eval()
    whole.video_embedding.positions.time.detach().zero_()
    merging = Tvlt(dataclasses.replace(config, merge_threshold=6)).eval()
    merging.load_state_dict(whole.state_dict())
    return whole, merging


def test_a_slow_change_is_noticed_and_a_return_is_a_new_patch():
    levels = [[[0, 0], [4, 200], [8, 0], [14, 6], [15, 7]]]
    expected = [0, 1, 0, 3, 4, 5, 4, 5, 8, 9]
    assert find_repeats(flat_patches(levels), 6).tolist() == [expected]
    assert find_repeats(flat_patches(levels) / 127.5 - 1, 6.5).tolist() == [expected]


@given(st.integers(0, 2**16), st.integers(1, 5), st.sampled_from([0.5, 6, 40]))
def test_every_chosen_patch_is_counted_once_by_a_token_that_looks_like_it(seed, frames, threshold):
    generator = torch.Generator().manual_seed(seed)
    levels = torch.randint(20, (3, frames + 1, 4), generator=generator)
    patches = Patches.of_video(flat_patches(levels)).of_clips(torch.tensor([2, 0, 2]))
    chosen = patches.where(torch.rand(patches.ids.shape, generator=generator) < 0.7)
    kept = merged(chosen, threshold)
    weights = count_merged(kept.stand_ins)
    assert torch.equal(weights.sum(1).long(), chosen.counts)
    assert torch.equal(weights > 0, kept.present)
    own = levels[[2, 0, 2]].flatten(1)
    gaps = (own - own.gather(1, kept.stand_ins.clamp(min=0))).abs()[chosen.present]
    assert (gaps <= 2 * threshold).all()  # both are within it of the patch that they repeat


@pytest.mark.parametrize("fields", ARCHITECTURES, ids=str)
def test_merging_exact_repeats_keeps_outputs_and_gradients_with_fewer_tokens(fields):
    whole, merging = whole_and_merging(**fields)
    inputs = partly_still()
    assert len(merging.plan(*inputs).inputs["video"].ids) < 0.7 * len(whole.plan(*inputs).inputs["video"].ids)
    results = []
    for model in (whole, merging):
        logits = model(*inputs)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), list(model.encoder.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fields", ARCHITECTURES[:2], ids=str)
def test_encode_still_returns_whole_grids(fields):
    whole, merging = (model.encode(*partly_still(), layers=[0]) for model in whole_and_merging(**fields))
    torch.testing.assert_close(merging[:3], whole[:3], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(merging.layers[0].video, whole.layers[0].video, atol=1e-4, rtol=1e-4)


def test_a_still_clips_tokens_come_from_all_its_frames_alike():
    kept = merged(Patches.of_video(flat_patches([[[7] * 12] * 4])), 6)
    assert kept.present.view(4, 12).sum(1).tolist() == [3, 3, 3, 3]


@pytest.mark.parametrize("motion_gain", [1, 10])
def test_the_loaders_workers_merge_the_frames_that_the_model_sees(motion_gain):
    _whole, model = whole_and_merging(motion_gain=motion_gain)
    video = flat_patches([[[50, 50, 50, 50], [53, 50, 50, 50], [50, 50, 50, 50]]]).contiguous()
    batch = Batch([ClipInfo(0, 1, 0)], video, [3], torch.zeros(1, 0))
    settings = AugmentationSettings(flip=True, min_crop_area=0.9)
    in_worker = augmented(with_repeats(batch, settings, model), settings)
    in_step = augmented(batch, settings)
    assert torch.equal(in_worker.video, in_step.video)
    ids = [plan_summary(model, each, "classify").inputs["video"].ids.tolist() for each in (in_worker, in_step)]
    assert ids[0] == ids[1]
    assert (len(ids[0]) == 4) == (motion_gain == 1)


def test_a_layer_that_is_called_still_counts_the_merged_patches():
    whole, merging = whole_and_merging()
    for block in merging.encoder.blocks:
        block.qkv.register_forward_hook(lambda *_arguments: None)
    torch.testing.assert_close(merging(*partly_still()), whole(*partly_still()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("output", ["classify", "encode"])
def test_a_static_plan_merges_alike(output):
    _whole, model = whole_and_merging()
    model.video_embedding.positions.time.detach().normal_()
    inputs = partly_still()
    results = [model(plan=model.plan(*inputs, output=output, static=static))[:3] for static in (False, True)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_an_exported_model_merges_alike():
    _whole, model = whole_and_merging()
    model.video_embedding.positions.time.detach().normal_()
    video, mel, *_lengths = partly_still()
    exported = torch.export.export(model, (torch.zeros_like(video), mel)).module()
    torch.testing.assert_close(exported(video, mel), model(video, mel), atol=1e-4, rtol=1e-4)


def test_a_saved_model_remembers_its_threshold(tmp_path):
    whole_and_merging()[1].save_pretrained(tmp_path / "model")
    assert Tvlt.from_pretrained(tmp_path / "model").config.merge_threshold == 6
    assert Tvlt.from_pretrained(tmp_path / "model", merge_threshold=0).config.merge_threshold == 0
