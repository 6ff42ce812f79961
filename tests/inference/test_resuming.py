"""`predict` and `embed` give their rows as they come, and `--out` resumes."""

import json
import shutil

import numpy as np
import pytest
import torch

import tvlt_fast
from tests.inference.support import HERE
from tests.tasks.support import as_json
from tests.test_overwriting import assert_refused
from tests.train.support import cli, flags
from tvlt_fast.errors import TvltError
from tvlt_fast.inference import rows as rows_module

SMALL_BATCHES = HERE | {"micro_batch": 2}


@pytest.fixture
def videos(clips, tmp_path):
    """Of one or two windows each, so that some wait for the reader's second pass."""
    (tmp_path / "videos").mkdir()
    for number in range(8):
        shutil.copy(clips.with_name(f"{number:03}.mp4"), tmp_path / "videos")
    return tmp_path / "videos"


def stop_after(windows):
    def progress(done, _remaining):
        if done >= windows:
            raise KeyboardInterrupt

    return progress


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupted(function, run, videos, out, **options):
    with pytest.raises(KeyboardInterrupt):
        function(run, videos, out=out, progress=stop_after(6), **SMALL_BATCHES | options)
    assert not out.exists()
    return out.with_name(out.name + ".partial.jsonl")


@pytest.mark.parametrize("windows", [False, True])
def test_a_stopped_job_keeps_its_rows_and_does_only_the_rest(windows, classifier, videos, tmp_path):
    options = SMALL_BATCHES | {"windows": windows}
    totals = []
    expected = tvlt_fast.embed(classifier, videos, progress=lambda done, _: totals.append(done), **options).rows
    out = tmp_path / "e.npz"
    partial = interrupted(tvlt_fast.embed, classifier, videos, out, windows=windows)
    assert 2 < len(lines_of(partial)) < len(expected)
    with partial.open("a") as file:
        file.write('{"file": "cut sho')
    redone = []
    results = tvlt_fast.embed(classifier, videos, out=out, progress=lambda done, _: redone.append(done), **options)
    assert redone[-1] <= totals[-1] - 5
    assert (results.out, partial.exists()) == (out, False)
    written = np.load(out)
    assert list(zip(written["files"], written["end"], strict=True)) == [(row["file"], row["end"]) for row in expected]
    np.testing.assert_allclose(written["embeddings"], [row["embedding"] for row in expected], atol=1e-5)


def test_a_file_with_half_its_windows_written_is_done_again(classifier, recording, videos, tmp_path):
    out = tmp_path / "p.jsonl"
    files = [recording, videos]
    with pytest.raises(KeyboardInterrupt):
        tvlt_fast.predict(classifier, files, windows=True, out=out, progress=stop_after(14), **HERE)
    partial = tmp_path / "p.jsonl.partial.jsonl"
    partial.write_text("".join(partial.read_text().splitlines(keepends=True)[:9]))
    cli("predict", classifier, *files, "--windows", *flags(out=out, **HERE))
    assert lines_of(out) == as_json("predict", classifier, *files, "--windows")


def test_files_that_changed_meanwhile_get_new_rows(classifier, videos, clips, tmp_path):
    out = tmp_path / "p.jsonl"
    first, second, *_ = (row["file"] for row in lines_of(interrupted(tvlt_fast.predict, classifier, videos, out)))
    shutil.copy(clips.with_name(f"{int(first[:3]) + 9:03}.mp4"), videos / first)
    (videos / second).rename(videos / "new.mp4")
    tvlt_fast.predict(classifier, videos, out=out, **HERE)
    expected = tvlt_fast.predict(classifier, videos, **HERE).rows
    assert [(row["file"], row["label"]) for row in lines_of(out)] == [(row["file"], row["label"]) for row in expected]


def test_other_weights_or_settings_do_not_resume(classifier, videos, tmp_path):
    out = tmp_path / "p.jsonl"
    interrupted(tvlt_fast.predict, classifier, videos, out)
    arguments = "predict", classifier, videos, *flags(out=out, top=1, **HERE)
    assert_refused(tmp_path, "other weights or settings", *arguments)
    model = tvlt_fast.Tvlt.from_pretrained(classifier)
    model.cls_token.data[0] += 1
    with pytest.raises(TvltError, match="other weights or settings"):
        tvlt_fast.predict(model, videos, out=out, **HERE)
    cli(*arguments, "--overwrite")
    assert [len(row["top"]) for row in lines_of(out)] == [1] * 8


@pytest.mark.parametrize(
    ("out", "message"), [("absent/p.jsonl", "folder that exists"), ("/proc/p.jsonl", "cannot write")]
)
def test_out_is_checked_before_the_weights_are_read(out, message, tmp_path):
    assert_refused(tmp_path, message, "predict", tmp_path / "no weights", "a.mp4", "--out", tmp_path / out)


def test_rows_are_reported_in_order_as_they_come_and_none_is_lost_to_ctrl_c(classifier, videos):
    expected = [row["file"] for row in tvlt_fast.predict(classifier, videos, **HERE).rows]
    reports = []
    tvlt_fast.predict(classifier, ["absent.mp4", videos], report=reports.append, **SMALL_BATCHES)
    assert [row["file"] for rows in reports for row in rows] == expected
    assert sum(map(bool, reports)) > 2
    reported = []
    with pytest.raises(KeyboardInterrupt):
        tvlt_fast.predict(classifier, videos, report=reported.extend, progress=stop_after(6), **SMALL_BATCHES)
    assert len(reported) >= 3


def test_printed_json_is_whole_after_ctrl_c(classifier, videos, monkeypatch):
    apply = rows_module.Rows._apply
    batches = iter(range(3))

    def until_ctrl_c(*arguments):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return apply(*arguments)

    monkeypatch.setattr(rows_module.Rows, "_apply", until_ctrl_c)
    assert 0 < len(as_json("predict", classifier, videos, "--micro-batch", 2, status=1)) < 8


def test_an_output_that_overflows_is_no_answer(classifier, videos):
    model = tvlt_fast.Tvlt.from_pretrained(classifier)
    model.cls_token.data[:2] = torch.tensor([3e38, -3e38])
    results = tvlt_fast.predict(model, videos / "000.mp4", **HERE)
    assert (results.rows, results.skipped) == ([], [(str(videos / "000.mp4"), rows_module.NOT_A_NUMBER)])
