"""What version 0.1 wrote must open in every later one. tests/stored/ is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.media.support import write_video
from tests.train.support import cli, losses
from tvlt_fast import Tvlt
from tvlt_fast.models.weights import checkpoints_of
from tvlt_fast.train import checkpoints
from tvlt_fast.train.evaluate import trained

RUN = Path(__file__).parents[1] / "stored/run-1"


def test_the_weights_give_the_state_that_they_gave():
    model = Tvlt.from_pretrained(RUN)
    assert (model.load_report.missing, model.load_report.unused) == ([], [])
    video = (torch.arange(3 * 224 * 224) % 251).byte().view(1, 1, 3, 224, 224)
    mel = torch.linspace(-1, 1, 20 * 128).view(1, 20, 128)
    assert model.embed(video, mel, [20])[0].tolist() == pytest.approx(
        [-1.558085, 0.049036, 0.289676, 1.216744], abs=1e-5
    )


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_the_run_carries_on_with_its_optimiser(tmp_path, precision):
    run, recipe = shutil.copytree(RUN, tmp_path / "run"), json.loads((RUN / "run.json").read_text())["recipe"]
    record = json.loads((run / "run.json").read_text())
    record["recipe"]["precision"] = precision
    (run / "run.json").write_text(json.dumps(record))
    (tmp_path / "videos").mkdir()
    for name in "ab":
        write_video(tmp_path / f"videos/{name}.mp4", 1)
    (tmp_path / "recipe.toml").write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in (recipe | {"base": "pretrain"}).items())
    )
    said = cli("train", tmp_path / "recipe.toml", "--data", tmp_path / "videos", "--out", run)
    assert "Carrying on from step 1" in said.stderr
    assert [step for step, *_ in losses(run)] == [1, 2]
    assert checkpoints.read_optimiser(checkpoints_of(run)[-1])["cls_token/step"] == 2


def test_weights_that_were_trained_in_fp8_open(tmp_path):
    recipe = json.loads((RUN / "run.json").read_text())["recipe"]
    Tvlt.from_pretrained(RUN).save_pretrained(tmp_path, recipe=recipe | {"precision": "fp8"})
    assert trained(tmp_path)[0].training.precision == "auto"
