"""transformers' Trainer and Lightning train the model, by the examples' own code."""

import dataclasses
import json
import re

import pytest
import torch

from tests.models.test_weights import assert_same_weights
from tvlt_fast import ClipDataset, Tvlt, TvltConfig, WeightsError, collate


@pytest.fixture
def trainer_example():
    pytest.importorskip("accelerate", reason="Trainer needs Hugging Face's accelerate")
    return pytest.importorskip("examples.hugging_face_trainer", reason="transformers is not installed")


def test_trainer_learns_and_its_folder_scores_the_same(trainer_example, clips, tmp_path, capsys):
    trainer_example.main(tmp_path, clips)
    own, saved = re.search(r"accuracy (\S+)\nthe saved model's (\S+)", capsys.readouterr().out).groups()
    assert own == saved == "1.00"


def test_trainers_checkpoints_load_and_resume(trainer_example, clips, tmp_path):
    first = trainer_example.trainer_for(tmp_path, clips, steps=1)
    first.train()
    loaded = Tvlt.from_pretrained(tmp_path / "checkpoint-1")
    assert_same_weights(loaded, first.model.cpu())
    assert (loaded.config, loaded.labels, loaded.recipe) == (first.model.config, first.model.labels, first.model.recipe)
    assert trainer_example.trainer_for(tmp_path, clips, steps=2).train(resume_from_checkpoint=True).global_step == 2


def test_a_folder_saved_without_the_configuration_says_how_to_add_it(trainer_example, clips, tmp_path):
    trainer = trainer_example.trainer_for(tmp_path, clips, steps=1)
    trainer.processing_class = None
    trainer.save_model(tmp_path / "bare")
    with pytest.raises(WeightsError, match="save_config"):
        Tvlt.from_pretrained(tmp_path / "bare")
    trainer.model.save_config(tmp_path / "bare")
    assert_same_weights(Tvlt.from_pretrained(tmp_path / "bare"), trainer.model.cpu())
    with pytest.raises(WeightsError, match="overwrite=True"):
        trainer.model.save_config(tmp_path / "bare")


def test_the_configuration_serves_trainers_loggers_and_stays_frozen():
    config = TvltConfig(width=64, heads=2)
    config.use_cache = False  # as transformers 5 does
    assert TvltConfig(**json.loads(config.to_json_string())) == TvltConfig(**config.to_dict()) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 32


def test_lightning_pretrains_in_bf16(clips, tmp_path, capsys):
    pytest.importorskip("examples.lightning_module", reason="lightning is not installed").main(tmp_path, clips)
    before, after = map(float, re.search(r"loss before (\S+), after (\S+)", capsys.readouterr().out).groups())
    assert after < 0.9 * before
    assert Tvlt.from_pretrained(tmp_path / "final").clip_fields["num_frames"] == 1


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_lightnings_cast_leaves_the_sound_as_it_is(clips, precision):
    plugins = pytest.importorskip("lightning.pytorch.plugins", reason="lightning is not installed")
    dataset = ClipDataset(clips, num_frames=1)
    batch = collate([dataset[0], dataset[1]])
    cast = plugins.HalfPrecision(precision).convert_input(batch)
    assert cast.clips == batch.clips
    torch.testing.assert_close((cast.video, cast.mel()), (batch.video, batch.mel()), rtol=0, atol=0)
