"""A step that does not fit is done again in smaller micro-batches, and gives the same update."""

import functools
import os

import pytest
import torch

from tests.train.support import QUICK, cli, flags, metrics, on_two_ranks
from tvlt_fast.batch import Batch
from tvlt_fast.models.catalogue import MODELS

RUNS = {
    "held": ("pretrain-tiny", QUICK),
    "streamed": ("pretrain-tiny", QUICK | {"batch": 34}),
    "contrasted": ("vatt-tiny", {"batch": 6, "device": "cpu"}),
}


def arguments(name, clips, run):
    recipe, fields = RUNS[name]
    return "train", recipe, *flags(data=clips, out=run, steps=2, workers=0, adam_epsilon=1e-3, **fields)


def run_out_of_memory(most_clips, rank="0", patch=setattr, error=torch.OutOfMemoryError):
    """From the second step on, so that the failed attempt has statistics and gradients to spoil."""
    to = Batch.to
    backward = torch.autograd.backward
    step = torch.optim.AdamW.step
    seen = {"clips": 0, "steps": 0, "backwards": 0}

    def counting_clips(batch, device):
        seen.update(clips=len(batch.clips), backwards=0)
        return to(batch, device)

    def counting_steps(optimizer):
        seen["steps"] += 1
        step(optimizer)

    def failing(*roots):
        backward(*roots)
        seen["backwards"] += 1
        if seen["steps"] and seen["backwards"] == 2 and seen["clips"] > most_clips:
            raise error

    if os.environ.get("RANK", "0") == rank:
        patch(Batch, "to", counting_clips)
        patch(torch.optim.AdamW, "step", counting_steps)
        patch(torch.autograd, "backward", failing)


@pytest.mark.parametrize("name", RUNS)
def test_running_out_on_one_rank_halves_the_micro_batch_and_changes_no_result(clips, tmp_path, monkeypatch, name):
    cli(*arguments(name, clips, tmp_path / "roomy"))
    most = RUNS[name][1]["batch"] // 2 - 1
    (_, said), _ = on_two_ranks(
        arguments(name, clips, tmp_path / "two"), functools.partial(run_out_of_memory, most, "1")
    )
    assert f"doing the step again with --micro-batch {most // 2 + 1}" in said
    run_out_of_memory(most + 1, patch=monkeypatch.setattr)
    assert "doing the step again" in cli(*arguments(name, clips, tmp_path / "one")).stderr

    kind = MODELS["vatt" if name == "contrasted" else "tvlt"]
    expected = kind.from_pretrained(tmp_path / "roomy").state_dict()
    for run in (tmp_path / "one", tmp_path / "two"):
        for term in ("loss", "grad_norm", "skipped_steps"):
            values = [row[term] for row in metrics(tmp_path / "roomy")]
            assert [row[term] for row in metrics(run)] == pytest.approx(values, rel=1e-3)
        torch.testing.assert_close(kind.from_pretrained(run).state_dict(), expected, atol=2e-4, rtol=1e-3)


def test_when_one_clip_does_not_fit_the_run_is_saved_and_the_remedies_are_named(clips, tmp_path, monkeypatch):
    run_out_of_memory(0, patch=monkeypatch.setattr, error=RuntimeError("Triton Error [CUDA]: out of memory"))
    said = cli(*arguments("held", clips, tmp_path), status=1).stderr
    assert "ran out of memory with one clip at a time: pass --recompute" in said
    assert "The run is saved up to step 1" in said
