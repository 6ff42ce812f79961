import json

import pytest
import torch

from tests.kernels.support import HAS_GPU
from tests.train.support import cli
from tvlt_fast.cli import doctor
from tvlt_kernels.backend.op import CPU_OPS, OPS
from tvlt_kernels.backend.scoring import Score
from tvlt_kernels.backend.trial import Choice


def test_doctor_gives_each_ops_back_end_and_the_reason():
    report = json.loads(cli("doctor", "--json").stdout)
    assert report["versions"]["torch"] == torch.__version__.split("+")[0]
    assert {name.split("-")[0] for name in report["ops"]} == OPS.keys() | CPU_OPS.keys()
    for label, choice in report["ops"].items():
        if label.split("-")[0] in CPU_OPS:
            assert choice["reason"]
        elif HAS_GPU:
            assert choice["scores"][choice["backend"]]["error_share"] <= 1
        else:
            assert choice["reason"] == "the kernels need an NVIDIA GPU of sm_80 or later"
    assert "attention-64-long-ragged-any-plain-bfloat16" in cli("doctor").stdout


@pytest.mark.parametrize(("faulty", "status"), [("triton", 1), ("cudnn", 0)])
def test_doctor_shows_every_back_end_and_fails_only_for_a_kernel_of_ours(monkeypatch, faulty, status):
    scores = {"flash": Score({}, 2.5, 0.5), faulty: Score(fault="it gave NaN"), "xformers": Score(refusal="absent")}
    outcome = "attention", OPS["attention"], Choice("flash", "library", "it won", scores)
    monkeypatch.setattr(doctor, "survey", lambda *_: [outcome])
    rows = [" ".join(line.split()) for line in cli("doctor", status=status).stdout.splitlines()]
    assert rows[-3:] == ["attention flash passed 2.5 it won", f"{faulty} FAILED it gave NaN", "xformers not run absent"]
