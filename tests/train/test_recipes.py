import pytest

from tvlt_fast.errors import SettingError
from tvlt_fast.recipes.presets import RECIPES
from tvlt_fast.recipes.recipe import Recipe


def test_pretrain_has_the_papers_settings():
    expected = {"init": "facebook/vit-mae-base", "steps": 200_000, "batch": 4096, "learning_rate": 1e-5}
    expected |= {"weight_decay": 1e-3, "num_frames": 8, "window_samples": 524_287, "speech_probability": 0.15}
    assert expected.items() <= Recipe.load("pretrain").fields().items()


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_has_a_tiny_twin_and_survives_being_stored(name):
    assert f"{name.removesuffix('-tiny')}-tiny" in RECIPES
    assert Recipe.of(Recipe.load(name).fields()) == Recipe.load(name)


def test_flags_override_a_file_which_overrides_its_base(tmp_path):
    (tmp_path / "mine.toml").write_text(
        '\ufeffbase = "pretrain-tiny"\r\nsteps = 7\r\nlearning-rate = 1\r\nbatch = 2\r\n'
    )
    recipe = Recipe.load(str(tmp_path / "mine.toml"), batch=4, init="none")
    assert recipe == Recipe.load("pretrain-tiny", steps=7, learning_rate=1, batch=4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stepz = 3", "no field stepz; did you mean steps?"),
        ('steps = "3"', "steps must be of type int, not '3'"),
        ("steps = true", "steps must be of type int"),
        ("steps = 0", "steps must be at least 1, not 0"),
        ("learning_rate = nan", "learning_rate must be at least 0"),
        ("speech_probability = 15", "must be from 0 to 1"),
        ('audio_patch = "4x4"', "must be one of 16x16, 8x32, 4x64, 2x128"),
        ("heads = 5", "width must be a multiple of heads"),
        ("num_frames = 65", "65 frames, and this model has positions for 64"),
        ("decoder_depth = 0", "needs a decoder"),
        ("matching_weight = 0\nreconstruction_weight = 0", "cannot both be 0"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_bad_field_is_named(tmp_path, line, message):
    (tmp_path / "bad.toml").write_text(f'base = "pretrain-tiny"\n{line}\n')
    with pytest.raises(SettingError, match=message):
        Recipe.load(str(tmp_path / "bad.toml")).build_task()
