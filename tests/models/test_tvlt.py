import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, HAS_GPU
from tests.models.support import SMALL, as_released, random_clips, random_yardstick, reconstruct
from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.benchmark.plain_tvlt import PlainTvlt
from tvlt_fast.models.tvlt import MaskedInputs
from tvlt_fast.models.weights import formats
from tvlt_fast.tasks.pretrain import reconstruction_errors
from tvlt_kernels import recorded_choices, use_backend


def ours_from(plain, tmp_path):
    torch.save(as_released(plain.state_dict()), tmp_path / "released.ckpt")
    return Tvlt.from_pretrained(tmp_path / "released.ckpt")


def errors_of(model, *inputs):
    return reconstruction_errors(reconstruct(model, *inputs), MaskedInputs(*inputs))


def first_quarter(orders, slots):
    shown = torch.zeros(len(orders), slots, dtype=torch.bool)
    for row, order in zip(shown, orders, strict=True):
        row[order[: len(order) // 4]] = True
    return shown


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_logits_losses_and_all_gradients_match_the_yardstick_on_each_unpadded_clip(backend, tmp_path):
    plain = random_yardstick()
    model, (video, mel, lengths) = ours_from(plain, tmp_path).to(DEVICE), random_clips([40, 7, 16], frames=1 + HAS_GPU)
    audio_orders = [torch.randperm(8 * -(-length // 16)) for length in lengths]
    video_orders = [torch.randperm(196 * video.shape[1]) for _ in lengths]

    logits, errors = [], torch.zeros(2)
    for clip, length in enumerate(lengths):
        alone = video[clip, None] / 127.5 - 1, F.pad(mel[clip, :length], (0, 0, 0, -length % 16), value=-1)[None, None]
        orders = audio_orders[clip], video_orders[clip]
        logits.append(plain.match(*alone))
        means = plain.reconstruction_losses(*alone, None, *(order[None] for order in orders))
        errors = errors + torch.stack(means) * torch.tensor([0.75 * len(order) for order in orders])
    hidden = torch.tensor([0.75 * sum(map(len, orders)) for orders in (audio_orders, video_orders)])
    expected = torch.cat([*logits, errors / hidden])
    expected.sum().backward()

    video, mel = video.to(DEVICE), mel.to(DEVICE)
    with use_backend(backend), recorded_choices() as choices:
        both = model.audio_patches(mel, lengths), model.video_patches(video)
        shown = first_quarter(audio_orders, 24), first_quarter(video_orders, len(video_orders[0]))
        losses = torch.stack(errors_of(model, *both, *shown)).cpu() / hidden
        got = torch.cat([model.match(video, mel, lengths).cpu(), losses])
        got.sum().backward()
        if not HAS_GPU:  # on a GPU, the kernels with matrix products leave float32 to PyTorch
            assert {choice.route for name, choice in choices.items() if "mel" not in name} == {backend}

    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    gradients = as_released({name: each.grad for name, each in plain.named_parameters()})
    _config, expected_gradients = formats.translate(gradients, {}, "the yardstick")
    got_gradients = {name: each.grad.cpu() for name, each in model.named_parameters()}
    assert got_gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        torch.testing.assert_close(got_gradients[name], gradient, atol=1e-4 * gradient.abs().max(), rtol=0, msg=name)


def test_several_frames_and_heads_match_the_yardstick_in_float64(tmp_path):
    plain = random_yardstick(width=128, heads=2, decoder_width=64, decoder_heads=2).double()
    model, (video, mel, lengths) = ours_from(plain, tmp_path).double(), random_clips([32], frames=3)
    model.load_state_dict(formats.translate(as_released(plain.state_dict()), {}, "")[1])  # unrounded
    video, mel, orders = video.double() / 127.5 - 1, mel.double(), (torch.randperm(16), torch.randperm(588))
    shown = (first_quarter([order], len(order)) for order in orders)
    errors = errors_of(model, model.audio_patches(mel, lengths), model.video_patches(video), *shown)
    expected = plain.reconstruction_losses(video, mel[:, None], None, *(order[None] for order in orders))
    torch.testing.assert_close((errors[0] / 12, errors[1] / 441), expected, atol=1e-12, rtol=0)
    torch.testing.assert_close(model.match(video, mel, lengths), plain.match(video, mel[:, None]), atol=1e-12, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"audio_patch": "2x128"}, {"joint_decoding": True}], ids=str)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(1, 2)), min_size=2, max_size=3))
def test_a_clips_result_is_the_same_alone_and_in_any_batch(settings, sizes):
    model, (lengths, frames) = Tvlt(TvltConfig(**SMALL | settings)), map(list, zip(*sizes, strict=True))
    video, mel, _ = random_clips(lengths)
    for row, length in zip(mel, lengths, strict=True):
        row[length:] = torch.nan  # padding must never be read

    def results(video, mel, lengths, frames):
        both = model.audio_patches(mel, lengths), model.video_patches(video, frames)
        shown = ((torch.arange(each.ids.shape[1]) % 4 == 1).expand_as(each.ids) for each in both)
        return model.match(video, mel, lengths, frames), *reconstruct(model, *both, *shown)

    alone = [results(video[i, None, :t], mel[i, None, :n], [n], [t]) for i, (n, t) in enumerate(sizes)]
    torch.testing.assert_close(results(video, mel, lengths, frames), tuple(map(torch.cat, zip(*alone, strict=True))))


def test_black_frames_and_silence_are_data_not_padding():
    model, (video, mel, _) = Tvlt(TvltConfig(**SMALL)), random_clips([32] * 3)
    video[:], mel[:] = 0, -1
    logits = model.match(video, mel, [32, 16, 32], [2, 2, 1])
    assert logits.isfinite().all()
    assert len(set(logits.tolist())) == 3


def test_joint_decoding_changes_what_the_decoder_sees():
    separate, joint = (Tvlt(TvltConfig(**SMALL, joint_decoding=flag)) for flag in (False, True))
    joint.load_state_dict(separate.state_dict())
    video, mel, lengths = random_clips([32])
    both = separate.audio_patches(mel, lengths), separate.video_patches(video)
    shown = [torch.rand(each.ids.shape) < 0.25 for each in both]
    assert not torch.allclose(reconstruct(separate, *both, *shown)[0], reconstruct(joint, *both, *shown)[0], atol=1e-3)


def test_recomputation_leaves_the_gradients_as_they_are():
    model, clips, gradients = Tvlt(TvltConfig(**SMALL)), random_clips([20, 33]), []
    for enabled in (False, True):
        model.set_activation_checkpointing(enabled)
        gradients.append(torch.autograd.grad(model.match(*clips).sum(), list(model.encoder.parameters())))
    torch.testing.assert_close(*gradients)


def test_base_size_has_the_papers_parameters():
    def count(model):
        return sum(each.numel() for each in model.parameters())

    with torch.device("meta"):
        assert count(Tvlt()) == count(PlainTvlt()) == 114_227_457
        assert count(Tvlt(TvltConfig(decoder_depth=0))) == 87_426_817


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"video": torch.zeros(1, 1, 224, 224, 3)},
            ValueError,
            r"video must have shape \[clips, frames, 3, height, width\]",
        ),
        ({"video": torch.zeros(1, 1, 3, 224, 224, dtype=torch.int64)}, TypeError, "video must have dtype"),
        ({"video": torch.zeros(1, 1, 3, 224, 200)}, ValueError, "multiples of 16, not 224 x 200"),
        ({"video": torch.zeros(2, 1, 3, 224, 224)}, ValueError, "video has 2 clips but mel has 1"),
        ({"video": torch.zeros(1, 1, 3, 224, 224, device="meta")}, ValueError, "must be on device"),
        ({"video": torch.zeros(1, 3, 3, 224, 224)}, ValueError, "3 frames, and this model has positions for 2"),
        ({"video": torch.full((1, 1, 3, 224, 224), 200.0)}, ValueError, r"must lie in \[-1, 1\]"),
        ({"mel": torch.zeros(1, 128, 40)}, ValueError, "mel must have shape"),
        ({"mel_lengths": [41]}, ValueError, "mel_lengths must lie within 0 to 40"),
        ({"mel_lengths": [33]}, ValueError, "33 Mel frames, and this model has positions for 32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"video": torch.zeros(1, 1, 3, 224, 224), "mel": torch.zeros(1, 40, 128), "mel_lengths": [20]}
    with pytest.raises(error, match=message):
        Tvlt(TvltConfig(**SMALL, max_frames=2, max_audio_steps=2)).match(**good | change)
