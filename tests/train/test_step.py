import copy
import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, HAS_GPU, needs_gpu
from tests.train.support import QUICK, cli, train_arguments
from tvlt_fast.batch import ClipInfo
from tvlt_fast.models.patches import Patches
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.presets import RECIPES
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.training_settings import TrainSettings
from tvlt_fast.tasks import masks
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch, labelled_rows, synthetic_batch
from tvlt_kernels import use_backend

CPU = torch.device("cpu")
PLAIN = {"contrastive_weight": 0.0, "contrastive_width": 0, "position_std": 0.02}  # of pretrain-fast, as in pretrain


def stepper(device=CPU, name="pretrain-tiny", **fields):
    torch.manual_seed(0)
    recipe = Recipe.load(name, **(QUICK if name.endswith("tiny") else {"init": ""}) | fields)
    return Trainer(recipe.build_task(), recipe.training, Ranks(device))


def run(stepper, batches, number=0):
    return stepper.task.means_of(stepper.sums, stepper.train_step(number, batches))


def gradients(stepper):
    return {name: each.grad.clone() for name, each in stepper.parameters.items()}


def piece(batch, places):
    """Some of a batch's clips, followed by all its frames as possible partners."""
    clips = [dataclasses.replace(batch.clips[at], partner=len(places) + batch.clips[at].partner) for at in places]
    video = torch.cat([batch.video[places], batch.video])
    return dataclasses.replace(
        batch, clips=clips, video=video, frame_counts=[1] * len(video), waveforms=batch.waveforms[places]
    )


@pytest.mark.parametrize("name", ["pretrain-tiny", "pretrain-fast-tiny"])
@pytest.mark.parametrize("audio_patch", ["16x16", "2x128"])
def test_the_update_does_not_depend_on_how_a_ragged_batch_is_split(name, audio_patch):
    batch = synthetic_batch([90, 3, 0, 41, 17], 1, CPU)
    whole, split = (stepper(name=name, audio_patch=audio_patch) for _ in range(2))
    expected = run(whole, [batch])
    assert run(split, [piece(batch, places) for places in ([0], [2], [1, 3, 4])]) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(gradients(split), gradients(whole), atol=1e-6, rtol=1e-4)
    paper = expected["matching_loss"] + 0.3 * (expected["audio_loss"] + expected["video_loss"])
    assert expected["loss"] == pytest.approx(paper + expected.get("contrastive_loss", 0))


def test_the_counts_are_the_hidden_patches_and_the_pairs():
    task = stepper().task
    counts = task.counts(synthetic_batch([33, 0, 16], 2, CPU))
    assert counts == {"matching_loss": 2, "matching_accuracy": 2, "audio_loss": 18 + 6, "video_loss": 3 * 2 * 147}


def test_the_fast_recipe_drops_tokens_in_training_only_and_counts_what_it_decodes():
    batch = synthetic_batch([33, 16], 2, CPU)
    task = stepper(name="pretrain-fast-tiny", matching_drop_ratio=0.75, decoded_ratio=0.5, **PLAIN).task
    lengths = []
    predicted = []
    task.model.encoder.register_forward_pre_hook(lambda _module, inputs: lengths.append(inputs[1].lengths.tolist()))
    task.model.decoder.register_forward_hook(lambda _module, _inputs, rows: predicted.append(list(map(len, rows))))
    for forward in task.passes(batch):
        forward()
    assert lengths == [[1 + 6 + 98, 1 + 2 + 98], [6 + 98, 2 + 98]]  # of 24 and 8 audio patches, and 392 of video
    assert predicted == [[task.counts(batch)["audio_loss"], task.counts(batch)["video_loss"]]] == [[9 + 3, 2 * 147]]

    plain = stepper().task
    for evaluated in (task, plain):
        evaluated.model.eval()
    assert task.counts(batch) == plain.counts(batch)
    torch.testing.assert_close(*([forward() for forward in evaluated.passes(batch)] for evaluated in (task, plain)))


@pytest.mark.parametrize(
    ("left_out", "idle"), [("matching_weight", "matching_head"), ("reconstruction_weight", "decoder")]
)
def test_either_objective_runs_alone(left_out, idle):
    alone = stepper(**{left_out: 0})
    run(alone, [synthetic_batch([20, 20], 1, CPU)])
    without_gradient = {name.split(".")[0] for name, each in gradients(alone).items() if not each.any()}
    assert without_gradient - {"cls_token"} == {idle}


def test_steps_are_adamw_with_decay_on_matrices_only():
    ours = stepper(weight_decay=0.5, warmup_share=0.0, steps=4)
    theirs = dict(copy.deepcopy(ours.task.model).named_parameters())
    matrices = [name for name in theirs if name.endswith(".weight") and "norm" not in name]
    groups = [{"params": [theirs[name]], "weight_decay": 0.5 * (name in matrices)} for name in theirs]
    optimiser = torch.optim.AdamW(groups, 2e-3, (0.9, 0.98))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 4)
    for number in range(3):
        run(ours, [synthetic_batch([20, 20], 1, CPU, number)], number)
        for name, gradient in gradients(ours).items():
            theirs[name].grad = gradient
        optimiser.step()
        schedule.step()
    torch.testing.assert_close(ours.parameters, theirs)


def test_the_rate_warms_up_then_falls():
    rates = [TrainSettings(steps=100, warmup_share=0.04, learning_rate=1.0).get_lr(step) for step in range(100)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates[52] == pytest.approx(0.5)
    assert 0 < rates[-1] < 1e-3


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_non_finite_step_is_counted_and_changes_nothing(fault):
    trained, good = stepper(DEVICE), synthetic_batch([20, 20], 1, DEVICE)
    run(trained, [good])
    before = copy.deepcopy((trained.task.model.state_dict(), trained.state()))
    bad = dataclasses.replace(good, waveforms=good.waveforms * torch.nan) if fault == "loss" else good
    with trained.task.model.cls_token.register_hook(lambda each: each * torch.inf if fault == "gradient" else each):
        run(trained, [bad])
        run(trained, [bad])
    before[1]["bad_steps"] += 2
    torch.testing.assert_close((trained.task.model.state_dict(), trained.state()), before, atol=0, rtol=0)
    run(trained, [good])
    assert trained.bad_steps.tolist() == [2, 0]


def test_an_optimizer_that_is_not_fused_is_clipped_skipped_and_restored(monkeypatch):
    def sgd(model, _settings):
        return torch.optim.SGD([{"params": list(model.parameters()), "peak_lr": 1.0}], momentum=0.5)

    def weights(trainer):
        return torch.nn.utils.parameters_to_vector(trainer.parameters.values()).detach()

    monkeypatch.setattr("tvlt_fast.training.step.build_optimizer", sgd)
    trained, resumed = (stepper(max_grad_norm=0.01, warmup_share=0.0) for _ in range(2))
    good = synthetic_batch([20, 20], 1, CPU)
    run(trained, [dataclasses.replace(good, waveforms=good.waveforms * torch.nan)])
    assert torch.equal(weights(trained), weights(resumed))
    run(trained, [good])
    assert (weights(trained) - weights(resumed)).norm().item() == pytest.approx(0.01, rel=1e-2)
    resumed.load_state(trained.state())
    torch.testing.assert_close(resumed.state(), trained.state())


def test_the_loop_takes_its_steps_by_train_step(clips, tmp_path):
    with mock.patch.object(Trainer, "train_step", autospec=True, side_effect=Trainer.train_step) as train_step:
        cli(*train_arguments(clips, tmp_path, steps=2))
    assert [call.args[1] for call in train_step.call_args_list] == [0, 1]


def test_bf16_is_close_to_fp32_and_not_the_same():
    batch = synthetic_batch([40, 20], 1, DEVICE)
    half, full = (run(stepper(DEVICE, precision=precision), [batch])["loss"] for precision in ("bf16", "fp32"))
    assert half != full
    assert half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, {}) for name in RECIPES if name.endswith("tiny")),
        ("pretrain-tiny", {"language": "text", "separate_encoders": True}),
    ],
    ids=str,
)
def test_a_step_reads_nothing_back_from_the_device(monkeypatch, name, fields):
    """On the meta device, any read of a value raises. A GPU can also report waits that a read does not cause."""
    device = DEVICE if HAS_GPU else torch.device("meta")
    recipe = Recipe.load(name, **fields)
    batch = full_batch(recipe.clips, 2, DEVICE, labelled_rows()[0]).to(device)
    if not HAS_GPU:
        monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)  # its fused kernel has no meta version
        monkeypatch.setattr("tvlt_fast.training.step.autocast", lambda *_: torch.autocast("cpu", enabled=False))
        monkeypatch.setattr(torch, "autocast", lambda *_, autocast=torch.autocast, **__: autocast("cpu", enabled=False))
    trained = Trainer(recipe.build_task(labelled_rows(3)), recipe.training, Ranks(device))
    with use_backend("kernel"):
        trained.train_step(0, [batch])
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            assert trained.train_step(1, [batch, batch]).is_cpu  # by gradient caching, where clips are contrasted
        finally:
            if HAS_GPU:
                torch.cuda.set_sync_debug_mode("default")


def loss_curve(name, backend, steps, **fields):
    if name.endswith("tiny") and steps > 3:
        fields["learning_rate"] = 2e-4  # at the recipe's own rate, any rounding grows into a difference of 1
    batches = [synthetic_batch([64, 30], 1, DEVICE, seed) for seed in range(4)]
    with use_backend(backend):
        trained = stepper(DEVICE, name, steps=200, **fields)
        return [run(trained, [batches[number % 4]], number)["loss"] for number in range(steps)]


def test_the_recipe_whose_losses_are_compared_learns_and_is_stable():
    half, full = (loss_curve("pretrain-tiny", "reference", 200, precision=precision) for precision in ("bf16", "fp32"))
    assert half == pytest.approx(full, abs=0.01)
    assert sum(full[-4:]) < 0.6 * sum(full[:4])


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("pretrain-tiny", 200 if HAS_GPU else 3),
        ("pretrain-fast-tiny", 200 if HAS_GPU else 2),
        pytest.param("pretrain", 200, marks=needs_gpu),
    ],
)
def test_the_loss_on_the_kernels_tracks_the_loss_on_the_references(name, steps):
    curves = [loss_curve(name, backend, steps) for backend in ("kernel", "reference")]
    assert curves[0] == pytest.approx(curves[1], abs=0.03 if HAS_GPU else 1e-4)


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(0, 200))
def test_a_quarter_of_each_frame_and_of_the_audio_is_shown(seed, frames, mel_length):
    clips = [ClipInfo(0, seed, 1)]
    video = Patches.of_video(torch.zeros(1, 4, 3, 224, 224, dtype=torch.uint8), [frames])
    shown = masks.PatchMask("video", 0.75).draw(clips, video)[1].view(4, 196)
    assert shown.sum(1).tolist() == [49] * frames + [0] * (4 - frames)
    assert len({tuple(row.tolist()) for row in shown[:frames]}) == frames
    audio = Patches.of_mel(torch.zeros(1, 200, 128), [mel_length], (16, 16))
    shown = masks.PatchMask("audio", 0.75).draw(clips, audio)[1]
    assert shown.sum() == (shown & audio.present).sum() == 2 * -(-mel_length // 16)


@pytest.mark.parametrize("size", [(16, 16), (2, 128)])
def test_speech_is_hidden_first(size):
    audio = Patches.of_mel(torch.zeros(2, 1024, 128), [1024, 1024], size)
    shown = masks.PatchMask("audio", 0.75).draw([ClipInfo(0, 0, 1, speech=((0.0, 5.95),)), ClipInfo(0, 0, 1)], audio)[1]
    assert shown.sum(1).tolist() == [128, 128]
    assert shown[0, :256].sum() == 0 < shown[1, :256].sum()


def test_half_the_pairs_are_negatives_and_clips_without_sound_or_partner_sit_out():
    clips = [ClipInfo(row, row, samples=row % 10, partner=None if row % 10 == 1 else row ^ 1) for row in range(2000)]
    pairs = stepper().task.objectives[0].pairs(dataclasses.replace(synthetic_batch([1], 1, CPU), clips=clips))
    assert [sound for sound, _ in pairs] == [row for row in range(2000) if row % 10 > 1]
    assert all(frames in (sound, sound ^ 1) for sound, frames in pairs)
    assert sum(sound != frames for sound, frames in pairs) / len(pairs) == pytest.approx(0.5, abs=0.04)
