"""Every example runs as a user would run it, and does what it says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
LEARNING = ["lora", "dense_head", "custom_task"]


def output_of(name, folder):
    result = subprocess.run([sys.executable, EXAMPLES / f"{name}.py", folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", LEARNING)
def test_an_example_learns(name, tmp_path):
    if name == "lora":
        pytest.importorskip("peft", reason="peft is not installed")
    before, after = map(float, re.search(r"loss before (\S+), after (\S+)", output_of(name, tmp_path)).groups())
    assert after < before / 2


def test_the_exports_agree_with_the_model(tmp_path):
    pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    assert float(re.search(r"largest difference (\S+)", output_of("export", tmp_path))[1]) < 1e-4


def test_the_timeline_finds_the_red_discs(tmp_path):
    """They play from 12 to 15 s, and a window lasts 1.5 s."""
    start, end = map(float, re.search(r"red from (\S+) to (\S+) s", output_of("timeline", tmp_path)).groups())
    assert 10.5 < start <= 12
    assert 15 <= end < 16.5
    assert {path.name for path in tmp_path.glob("timeline/*.png")} == {"confusion.png", "timeline.png"}
