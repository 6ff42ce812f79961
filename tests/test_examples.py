"""Every example runs as a script, and does what it says."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tvlt_fast.tasks import TASKS

EXAMPLES = Path(__file__).parents[1] / "examples"
LEARNING = ["lora", "dense_head", "custom_task"]


@pytest.fixture
def output_of(monkeypatch, capsys):
    """Run a script in this process, which spares each the import of torch, and return what it prints."""

    def run(name, folder):
        monkeypatch.setattr(sys, "argv", [name, str(folder)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    yield run
    TASKS.pop("volume", None)  # which custom_task.py registers


@pytest.mark.parametrize("name", LEARNING)
def test_an_example_learns(name, output_of, tmp_path):
    if name == "lora":
        pytest.importorskip("peft", reason="peft is not installed")
    before, after = map(float, re.search(r"loss before (\S+), after (\S+)", output_of(name, tmp_path)).groups())
    assert after < before / 2


def test_the_exports_agree_with_the_model(output_of, tmp_path):
    pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    assert float(re.search(r"largest difference (\S+)", output_of("export", tmp_path))[1]) < 1e-4


def test_the_timeline_finds_the_red_discs(output_of, tmp_path):
    """They play from 12 to 15 s, and a window lasts 1.5 s."""
    start, end = map(float, re.search(r"red from (\S+) to (\S+) s", output_of("timeline", tmp_path)).groups())
    assert 10.5 < start <= 12
    assert 15 <= end < 16.5
    assert {path.name for path in tmp_path.glob("timeline/*.png")} == {"confusion.png", "timeline.png"}
