"""Image models as a start: each gives its own features on our frames, and an audio embedding that can hear."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.models.support import random_clips
from tvlt_fast import Tvlt, WeightsError
from tvlt_fast.models.tvlt.start import MEL_MEAN
from tvlt_fast.models.weights.image_models import IMAGENET
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.optimizer import build_optimizer

timm = pytest.importorskip("timm", reason="timm is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
ODD = (0.3, 0.5, 0.6), (0.2, 0.4, 0.3)


def stirred(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def small_vit(**options):
    return stirred(timm.create_model("vit_tiny_patch16_224", embed_dim=64, depth=2, num_heads=1, **options))


def as_timm_folder(vit, folder, statistics=ODD):
    folder.mkdir(exist_ok=True)
    save_file(vit.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": statistics[0], "std": statistics[1]}}))
    return folder


def normalised(frames, statistics):
    mean, std = (torch.tensor(values)[:, None, None] for values in statistics)
    return (frames / 255 - mean) / std


def tokens_of(model, frames):
    features = model.encode(frames[:, None])
    return torch.cat([features.cls[:, None], features.video.flatten(1, 3)], 1)


@pytest.fixture
def frames():
    return torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)


def test_timms_vit_keeps_its_features(frames, tmp_path):
    vit = small_vit()
    ours = Tvlt.from_pretrained(as_timm_folder(vit, tmp_path))
    expected = vit.forward_features(normalised(frames, ODD))
    torch.testing.assert_close(tokens_of(ours, frames), expected, atol=1e-4, rtol=1e-4)
    assert sorted(ours.load_report.unused) == ["head.bias", "head.weight"]


def test_the_original_mae_file_takes_imagenets_statistics(frames, tmp_path):
    vit = small_vit(num_classes=0)
    torch.save({"model": vit.state_dict()}, tmp_path / "mae_pretrain_vit_base.pth")
    ours = Tvlt.from_pretrained(tmp_path / "mae_pretrain_vit_base.pth")
    assert ours.load_report.unused == []
    torch.testing.assert_close(ours.embed(frames[:, None]), vit(normalised(frames, IMAGENET)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(224, 224), (96, 160)])
def test_hugging_faces_vit_keeps_its_features_at_any_frame_size(size, tmp_path):
    vit = stirred(transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, layer_norm_eps=1e-6)))
    vit.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(image_mean=ODD[0], image_std=ODD[1]).save_pretrained(tmp_path)
    frames = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
    expected = vit.vit(normalised(frames, ODD), interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(tokens_of(Tvlt.from_pretrained(tmp_path), frames), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("whole", [True, False])
def test_siglips_vision_tower_keeps_its_layers(whole, frames, tmp_path):
    config = transformers.SiglipConfig(vision_config=SIZES, text_config=SIZES | {"num_attention_heads": 4})
    siglip = transformers.SiglipModel(config) if whole else transformers.SiglipVisionModel(config.vision_config)
    stirred(siglip).save_pretrained(tmp_path)
    ours = Tvlt.from_pretrained(tmp_path)
    tower = siglip.vision_model
    embedded = tower.embeddings(frames / 127.5 - 1)
    with_cls = torch.cat([ours.cls_token.expand(2, 1, -1), embedded], 1)  # which SigLIP does not have
    expected = tower.post_layernorm(tower.encoder(with_cls).last_hidden_state)
    torch.testing.assert_close(tokens_of(ours, frames), expected, atol=1e-4, rtol=1e-4)
    assert "cls_token" in ours.load_report.derived


@pytest.mark.parametrize("patch", [14, 32])
def test_another_patch_size_gives_the_tokens_of_the_resized_patch(patch, tmp_path):
    vit = small_vit(patch_size=patch)
    embedding = Tvlt.from_pretrained(as_timm_folder(vit, tmp_path)).video_embedding
    pixels = torch.randint(256, (5, 3, 16, 16)).float()
    resized = F.interpolate(pixels, patch, mode="bicubic", antialias=True)
    got = F.conv2d(pixels / 127.5 - 1, embedding.weight, embedding.bias)
    torch.testing.assert_close(got, vit.patch_embed.proj(normalised(resized, ODD)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"init_values": 0.1}, {"qk_norm": True}, {"pre_norm": True}, {"reg_tokens": 4}])
def test_a_vit_with_parts_that_we_lack_is_refused(options, tmp_path):
    with pytest.raises(WeightsError, match="is not a plain ViT"):
        Tvlt.from_pretrained(as_timm_folder(small_vit(**options), tmp_path))


def test_the_audio_embedding_sees_the_spectrogram_as_an_upright_grey_picture(tmp_path):
    ours = Tvlt.from_pretrained(as_timm_folder(small_vit(), tmp_path))
    mel = torch.rand(1, 1, 32, 128) * 2 - 1
    picture = (mel - MEL_MEAN).mT.flip(2).expand(1, 3, 128, 32)
    heard = F.conv2d(mel, ours.audio_embedding.weight, ours.audio_embedding.bias, 16)
    seen = F.conv2d(picture, ours.video_embedding.weight, ours.video_embedding.bias, 16)
    torch.testing.assert_close(heard, seen.flip(2).mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("audio_patch", "rise"), [("8x32", 1), ("4x64", 1), ("2x128", 0)])  # two frames hold no ramp
def test_other_audio_patches_see_a_smooth_spectrogram_as_its_resized_picture(audio_patch, rise, tmp_path):
    vit = small_vit()
    ramp = torch.linspace(-1, 1, 16)
    with torch.no_grad():  # edge detectors, as trained kernels are, and not noise
        weights = torch.randn(3, 64, 3, 1, 1) / 256
        vit.patch_embed.proj.weight.copy_(weights[0] + weights[1] * ramp + weights[2] * ramp[:, None])
    folder = as_timm_folder(vit, tmp_path)
    square = Tvlt.from_pretrained(folder).audio_embedding
    other = Tvlt.from_pretrained(folder, audio_patch=audio_patch).audio_embedding

    def token(embedding):
        times, bands = ((torch.arange(size) + 0.5) / size for size in embedding.size)
        return embedding.weight.flatten(1) @ (rise * times[:, None] - 2 * bands).flatten() + embedding.bias

    assert (token(other) - token(square)).norm() < 0.1 * (token(square) - square.bias).norm()
    assert other.positions.place.shape == (128 // other.size[1], 64)


def test_classify_has_its_own_audio_patches_unless_the_weights_can_hear_already(tmp_path):
    def config_from(init, **fields):
        return Recipe.load("classify", init=str(init), **fields).build_task([{"label": 0}, {"label": 1}]).model.config

    image_model = as_timm_folder(small_vit(), tmp_path / "vit")
    Tvlt.from_pretrained(image_model).save_pretrained(tmp_path / "hearing")
    new, kept = config_from(image_model), config_from(tmp_path / "hearing")
    assert (new.audio_patch, kept.audio_patch) == ("8x32", "16x16")
    assert new.max_audio_steps * 8 == kept.max_audio_steps * 16
    with pytest.raises(WeightsError, match="does not fit the model: audio_embedding"):
        config_from(tmp_path / "hearing", audio_patch="8x32")


def test_the_report_names_every_tensor_once_and_new_ones_get_the_full_learning_rate(tmp_path):
    recipe = Recipe.load("classify", init=str(as_timm_folder(small_vit(), tmp_path / "vit")), layer_decay=0.5)
    model = recipe.build_task([{"label": "a"}, {"label": "b"}]).model
    report = model.load_report
    assert sorted(report.loaded + report.derived + report.missing) == sorted(model.state_dict())
    assert {name.partition(".")[0] for name in report.missing} == {"classifier", "matching_head"}
    assert "audio_embedding.weight" in report.derived

    def learning_rates(model):
        groups = build_optimizer(model, recipe.training).param_groups
        peaks = {param: group["peak_lr"] for group in groups for param in group["params"]}
        return {name: peaks[param] / recipe.training.learning_rate for name, param in model.named_parameters()}

    rates = learning_rates(model)
    assert (rates["audio_embedding.weight"], rates["video_embedding.weight"]) == (1, 0.5**3)
    model.save_pretrained(tmp_path / "checkpoint")
    assert learning_rates(recipe.load_task(tmp_path / "checkpoint").model) == rates  # as on resuming
    assert learning_rates(Tvlt.from_pretrained(tmp_path / "checkpoint"))["audio_embedding.weight"] == 0.5**3


def test_the_classifier_weighs_sound_and_frames_alike(tmp_path):
    model = Tvlt.from_pretrained(as_timm_folder(small_vit(), tmp_path), ["a", "b"], pooling="mean")
    video, mel, _lengths = random_clips([40, 40, 40])
    inputs = video, mel, [40, 17, 0], [2, 0, 1]
    features = model.encode(*inputs)
    expected = [
        (features.video[0].mean((0, 1, 2)) + features.audio[0].mean((0, 1))) / 2,
        features.audio[1, :2].mean((0, 1)),
        features.video[2, 0].mean((0, 1)),
    ]
    for static in (False, True):
        pooled = model(plan=model.plan(*inputs, output="embed", static=static))
        torch.testing.assert_close(pooled, torch.stack(expected), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(model.classify(*inputs), model.classifier(torch.stack(expected)), atol=1e-5, rtol=1e-5)


def test_default_weights_that_cannot_be_reached_name_the_alternatives(monkeypatch):
    def offline(*_arguments, **_options):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    rows = [{"label": "a"}, {"label": "b"}]
    with pytest.raises(WeightsError, match=r"(?s)no network.*--init timm/vit_tiny.*--init none"):
        Recipe.load("classify").build_task(rows)
    with pytest.raises(WeightsError, match=r"no network$"):
        Recipe.load("classify", init="someone/something").build_task(rows)
