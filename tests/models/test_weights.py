import argparse
import json
import os
import re

import pytest
import safetensors.torch
import torch

from tests.models.support import SMALL, as_released, random_yardstick, reconstruct, released_shapes
from tvlt_fast import Tvlt, TvltConfig, WeightsError
from tvlt_kernels.ops.patches import gather_patches


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.fixture
def released():
    return as_released(random_yardstick().state_dict())


def load(tensors, tmp_path, **config):
    torch.save(tensors, tmp_path / "weights.ckpt")
    return Tvlt.from_pretrained(tmp_path / "weights.ckpt", **config)


def test_our_own_format_round_trips_and_is_never_overwritten(tmp_path):
    model = Tvlt(TvltConfig(**SMALL | {"heads": 2}, audio_patch="2x128", outputs=3))
    model.save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        assert Tvlt.from_pretrained(source).config == model.config
        assert_same_weights(Tvlt.from_pretrained(source), model)
    with pytest.raises(WeightsError, match="exists already"):
        Tvlt(TvltConfig(**SMALL)).save_pretrained(tmp_path)
    assert_same_weights(Tvlt.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("heads", "config"),
    [
        ((), {}),
        (("retrieval",), {"ranking_head": True}),
        (("sentiment",), {"outputs": 1}),
        (("sentiment", "emotion"), {"outputs": 6}),
        (("vqa",), {"outputs": 3129}),
    ],
)
def test_every_released_key_and_shape_has_a_place(heads, config, tmp_path):
    shapes = released_shapes("pretrained", *heads)
    model = load({name: torch.ones(1).expand(shape) for name, shape in shapes.items()}, tmp_path)
    assert model.config == TvltConfig(**config)
    assert (model.load_report.missing, model.load_report.unused) == ([], [])
    assert all((each == 1).all() for each in model.parameters())


def test_the_released_text_model_has_a_place_for_every_key(tmp_path):
    shapes = {
        name: shape
        for name, shape in released_shapes("pretrained", "text").items()
        if not re.search("_a\\b|freq|audio", name)
    }
    model = load({name: torch.ones(1).expand(shape) for name, shape in shapes.items()}, tmp_path)
    assert (model.config, model.load_report.missing, model.load_report.unused) == (TvltConfig(language="text"), [], [])


def test_both_of_two_separate_encoders_start_from_a_joint_one(released, tmp_path):
    model = load(released, tmp_path, separate_encoders=True)
    assert_same_weights(model.language_encoder, model.encoder)
    assert {name.split(".")[0] for name in model.load_report.missing} == {"fusion"}


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class HyperParameters(dict):
    pass


def test_a_lightning_checkpoint_loads_with_its_prefix_and_its_pickled_extras(released, tmp_path):
    checkpoint = {
        "state_dict": {f"transformer.{name}": each for name, each in released.items()}
        | {"metric.total": torch.ones(1)},
        "hyper_parameters": HyperParameters(config=argparse.Namespace(lr=1e-5)),
        "callbacks": {HyperParameters: {"best": torch.ones(1)}},
    }
    model = load(checkpoint, tmp_path)
    assert (model.load_report.missing, model.load_report.unused) == ([], ["metric.total"])
    assert_same_weights(model, load(released, tmp_path))


def test_a_pickle_is_never_run(released, tmp_path):
    with pytest.raises(WeightsError, match="not a file of weights"):
        load({"state_dict": released, "extra": Payload(tmp_path / "ran")}, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_did_not_load_is_reported(released, tmp_path, caplog):
    model = load({name: each for name, each in released.items() if "matching" not in name}, tmp_path, decoder_depth=0)
    assert {name.split(".")[0] for name in model.load_report.missing} == {"matching_head"}
    assert {name.split(".")[0] for name in model.load_report.unused} == {"decoder"}
    assert "4 newly initialised (matching_head.pooler, matching_head.out)" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"other.{name}": each for name, each in tensors.items()}, "holds no TVLT, ViT"),
        (
            lambda tensors: {name: each for name, each in tensors.items() if "s.1.mlp" not in name},
            "lacks 4 of the encoder",
        ),
        (lambda tensors: tensors | {"pos_embed_v": torch.zeros(1, 49, 64)}, r"is \[49, 64\] there, \[196, 64\] in"),
        (lambda tensors: [1, 2], "holds a list"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message, released, tmp_path):
    with pytest.raises(WeightsError, match=message):
        load(change(released), tmp_path)


def test_missing_damaged_and_newer_files_are_refused(released, tmp_path):
    for name in ("runs/none/at/all", tmp_path / "absent.ckpt", "weights/absent.ckpt"):
        with pytest.raises(WeightsError, match="does not exist"):
            Tvlt.from_pretrained(name)
    with pytest.raises(WeightsError, match="holds neither"):
        Tvlt.from_pretrained(tmp_path)
    load(released, tmp_path).save_pretrained(tmp_path / "ours")
    config = tmp_path / "ours/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(WeightsError, match="format version 99; upgrade"):
        Tvlt.from_pretrained(tmp_path / "ours")
    for path in (tmp_path / "weights.ckpt", tmp_path / "ours/model.safetensors"):
        for content in (path.read_bytes()[:-100], b"<html>Not found</html>", b""):
            path.write_bytes(content)
            with pytest.raises(WeightsError, match="damaged"):
                Tvlt.from_pretrained(path)


@pytest.fixture(scope="module")
def mae(imagenet_mae):
    return Tvlt.from_pretrained(imagenet_mae)


def test_imagenet_mae_fills_the_encoder_and_the_decoder(mae):
    report = mae.load_report
    assert (mae.config, report.unused) == (TvltConfig(), [])
    new = ("audio", "matching_head", "positions.time", "positions.modality")
    assert [name for name in report.missing if not any(part in name for part in new)] == []


def test_imagenet_mae_really_reconstructs_a_picture(mae):
    """A slip in the order of positions, of queries and keys, or of a patch's pixels would ruin this."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    video = torch.stack([x, y * y - 0.5, torch.where(x * x + y * y < 0.3, 0.7, -0.7)])[None, None]
    audio, frame = mae.audio_patches(torch.zeros(1, 1, 128), [0]), mae.video_patches(video)
    shown = torch.rand(1, 196) < 0.25
    with torch.no_grad():
        guess = reconstruct(mae, audio, frame, torch.zeros(1, 8, dtype=torch.bool), shown)[1]
    target = gather_patches(video, frame.where(~shown).index, None, (16, 16), torch.float32)
    assert (guess - target).square().mean() < 0.15 * (target - target.mean(0)).square().mean()


@pytest.mark.parametrize(("outputs", "layer"), [(0, "classifier"), (3, "classifier.hidden"), (0, "decoder.bridge")])
def test_a_layer_that_was_swapped_before_saving_is_not_dropped_in_silence(outputs, layer, tmp_path):
    model = Tvlt(TvltConfig(**SMALL, outputs=outputs))
    parent, _, name = layer.rpartition(".")
    setattr(model.get_submodule(parent), name, torch.nn.Sequential(torch.nn.Linear(64, 3)))
    model.save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match=f"does not build, such as {layer}.0"):
        Tvlt.from_pretrained(tmp_path)
    assert_same_weights(Tvlt.from_pretrained(tmp_path, ["new", "classes"]).encoder, model.encoder)


def test_a_tensor_that_our_own_file_lacks_gets_its_usual_random_start(tmp_path):
    Tvlt(TvltConfig(**SMALL)).save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name != "matching_head.pooler.weight"}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    weight = Tvlt.from_pretrained(tmp_path).matching_head.pooler.weight
    assert weight.std().item() == pytest.approx(len(weight) ** -0.5, rel=0.1)
