"""`forward` and `encode`: what they return, with either modality left out and from a static plan."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dropin.support import stirred
from tests.models.support import SMALL, random_clips
from tvlt_fast import Tvlt, TvltConfig
from tvlt_kernels import use_backend

VARIANTS = [{}, {"separate_encoders": True, "audio_patch": "2x128"}]


def small(**config):
    return stirred(Tvlt(TvltConfig(**SMALL | config))).eval()


def test_forward_is_the_classifier_if_there_is_one_and_else_matching():
    clips = random_clips([20, 33], frames=1)
    classifier = small(outputs=3)
    assert classifier(*clips).shape == (2, 3)
    torch.testing.assert_close(classifier(*clips), classifier.classifier(classifier.embed(*clips)))
    matcher = small()
    torch.testing.assert_close(matcher(*clips), matcher.matching_head(matcher.embed(*clips))[:, 0])
    torch.testing.assert_close(matcher(*clips[:2]), matcher(*clips[:2], [33, 33]))


def test_a_linear_classifier_is_one_layer():
    names = [name for name, _ in small(outputs=3, linear_classifier=True).classifier.named_parameters()]
    assert names == ["out.weight", "out.bias"]


def test_tokens_lie_where_their_patches_do():
    """With every branch silenced, a token depends on its own patch alone."""
    model = small()
    for block in model.encoder.blocks:
        torch.nn.init.zeros_(block.projection.weight)
    video, mel, _ = random_clips([70, 70])
    before = model.encode(video, mel, [40, 17])
    video[1, 1, :, 48:64, 160:176] //= 2
    mel[0, 16:32, 80:96] /= 2
    after = model.encode(video, mel, [40, 17])
    assert before.video.shape == (2, 2, 14, 14, 64)
    assert before.audio.shape == (2, 5, 8, 64)
    assert (before.video != after.video).any(-1).nonzero().tolist() == [[1, 1, 3, 10]]
    assert (before.audio != after.audio).any(-1).nonzero().tolist() == [[0, 1, 5]]
    assert before.audio.any(-1).all(-1).sum(1).tolist() == [3, 2]
    assert not before.audio[0, 3:].any()
    assert not before.audio[1, 2:].any()


@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_leaving_a_modality_out_is_giving_it_no_length(config):
    model = small(**config)
    video, mel, lengths = random_clips([20, 33], frames=1)
    silent = model.encode(video)
    blind = model.encode(mel=mel, mel_lengths=lengths)
    assert silent.audio is blind.video is None
    torch.testing.assert_close(silent[:2], model.encode(video, mel, [0, 0])[:2])
    torch.testing.assert_close(blind.audio, model.encode(video, mel, lengths, [0, 0]).audio)
    torch.testing.assert_close(silent.cls, model.embed(video))
    torch.testing.assert_close(blind.cls, model.embed(video[:, :0], mel, lengths))


def test_layers_are_the_blocks_outputs():
    model = small(depth=3)
    clips = random_clips([16], frames=1)
    features = model.encode(*clips, layers=[-1, 0, 2])
    assert list(features.layers) == [-1, 0, 2]
    torch.testing.assert_close(model.encoder.norm(features.layers[-1].video), features.video)
    torch.testing.assert_close(features.layers[2], features.layers[-1])
    seen = []
    model.encoder.blocks[0].register_forward_hook(lambda _block, _inputs, tokens: seen.append(tokens))
    model.embed(*clips)
    first = features.layers[0]
    torch.testing.assert_close(seen[0], torch.cat([first.cls, first.audio.flatten(0, 2), first.video.flatten(0, 3)]))


def test_layers_count_through_separate_encoders_and_then_the_fusion():
    model = small(separate_encoders=True)
    video, mel, _ = random_clips([16], frames=1)
    first, second = (model.encode(video, sound, layers=[1, 2]).layers for sound in (mel, -mel))
    torch.testing.assert_close(first[1].video, second[1].video)
    assert not torch.allclose(first[1].audio, second[1].audio)
    assert not torch.allclose(first[2].video, second[2].video)


@pytest.mark.parametrize("config", VARIANTS, ids=str)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=1, max_size=3))
@settings(max_examples=5)
def test_a_static_plan_gives_what_the_hosts_does(config, sizes):
    model = small(**config)
    lengths, frames = map(list, zip(*sizes, strict=True))
    video, mel, _ = random_clips([40] * len(sizes))
    for row, length in zip(mel, lengths, strict=True):
        row[length:] = torch.nan  # padding must never be read
    for output in ("match", "encode"):
        plans = [
            model.plan(video, mel, lengths, frames, output=output, layers=[0, -1], static=static)
            for static in (True, False)
        ]
        static, planned = model(plan=plans)
        torch.testing.assert_close(static, planned, atol=1e-4, rtol=1e-4)


def test_the_kernels_gradients_on_a_static_plan_are_the_references():
    model = small(width=32, depth=1)
    _video, mel, lengths = random_clips([40, 3, 0])
    expected = torch.autograd.grad(model(None, mel, lengths).sum(), list(model.encoder.parameters()))
    with use_backend("kernel"):
        logits = model(plan=model.plan(None, mel, lengths, static=True))
        got = torch.autograd.grad(logits.sum(), list(model.encoder.parameters()))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give video, mel or both"),
        ({"mel": torch.zeros(1, 0, 128)}, "at least one frame"),
        ({"mel_lengths": [3]}, "mel_lengths needs mel"),
        ({"mel": torch.zeros(1, 16, 128), "layers": [2]}, "layers must be from -2 to 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        small().encode(**arguments)


def test_plans_are_made_on_the_host_whatever_the_default_device():
    """As after torch.set_default_device("cuda")."""
    model = small(separate_encoders=True)
    clips = random_clips([20, 33], frames=1)
    with torch.device("meta"):
        found = model(*clips), model.encode(*clips).audio
    torch.testing.assert_close(found, (model(*clips), model.encode(*clips).audio))
