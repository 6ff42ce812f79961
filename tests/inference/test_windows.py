"""`predict --windows`, `embed --windows`, the timeline and `search`."""

import json

import numpy as np
import PIL.Image
import pytest
import torch

import tvlt_fast
from examples.timeline import SCENES, write_recording
from tests.inference.support import EVENT, HERE, WINDOW
from tests.media.support import picture, write_video
from tests.media.test_sound import with_damaged_sound
from tests.tasks.support import as_json, train, write_manifest
from tests.test_overwriting import assert_refused
from tests.train.support import cli, flags
from tvlt_fast.inference.moments import best_moments
from tvlt_kernels import log_mel


def test_each_row_is_the_models_answer_for_its_window(classifier, recording, tmp_path):
    PIL.Image.fromarray(picture(3)).save(tmp_path / "still.png")
    short = write_video(tmp_path / "short.mp4", 1)
    files = recording, tmp_path / "still.png", short
    rows = as_json("predict", classifier, *files, "--windows", "--top", 2, "--micro-batch", 5)
    assert [row["file"] for row in rows] == [str(recording)] * 14 + [str(tmp_path / "still.png"), str(short)]
    assert [row["start"] for row in rows] == pytest.approx([WINDOW * number for number in range(14)] + [0, 0])
    assert [row["end"] for row in rows[:13]] == [row["start"] for row in rows[1:14]]
    assert [row["end"] for row in rows[13:]] == [len(SCENES), 0, 1]
    model = tvlt_fast.Tvlt.from_pretrained(classifier)
    for row in rows[:14]:
        clip = tvlt_fast.load_clip(recording, row["start"], row["end"], 1)
        best = model.classify(clip.frames[None], *log_mel(clip.waveform[None]))[0].softmax(0).topk(2)
        assert [entry["label"] for entry in row["top"]] == [model.labels[place] for place in best.indices]
        assert [entry["probability"] for entry in row["top"]] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_the_timeline_finds_a_planted_event(classifier, recording, tmp_path):
    arguments = "--timeline", tmp_path / "timeline.png", "--stride", 0.5, "--window-seconds", 1, "--top", 1
    rows = as_json("predict", classifier, recording, *arguments)
    red = [(row["start"], row["end"]) for row in rows if row["label"] == "red"]
    assert {(12, 13), (13, 14), (14, 15)} <= set(red)
    assert all(start < EVENT[1] and end > EVENT[0] for start, end in red)

    pixels = np.array(PIL.Image.open(tmp_path / "timeline.png").convert("RGB"))
    is_black = ~pixels.any(2)
    time_axis = np.flatnonzero(is_black[is_black.sum(1).argmax()])
    class_axis = np.flatnonzero(is_black[:, is_black.sum(0).argmax()])
    red_lane = pixels[int(np.quantile(class_axis, 2.5 / 4))]  # the middle of the third of four
    filled = np.flatnonzero((red_lane == (31, 119, 180)).all(1))
    seconds = (filled[[0, -1]] - time_axis[0]) / (time_axis[-1] - time_axis[0]) * len(SCENES)
    assert seconds.tolist() == pytest.approx(EVENT, abs=0.8)


def test_search_finds_a_planted_event_far_from_any_centre(aligned, clips, tmp_path):
    (tmp_path / "videos").mkdir()
    write_recording(clips.parent, tmp_path / "videos/late.mp4", [1, 5, 2, 6, 3, 7] * 2 + [4, 12, 20])
    write_recording(clips.parent, tmp_path / "videos/never.mp4", [6, 2, 5, 1, 7, 3])
    arguments = "search", aligned, "--query", clips.with_name("004.mp4"), "--data", tmp_path / "videos"
    moments = as_json(*arguments, "--stride", 0.5, "--top", 4)
    assert moments[0]["file"] == "late.mp4"
    assert EVENT[0] <= moments[0]["start"] < moments[0]["end"] <= EVENT[1]
    assert [moment["score"] for moment in moments] == sorted((moment["score"] for moment in moments), reverse=True)
    assert [moment["file"] for moment in as_json(*arguments, "--per-file", 1)] == ["late.mp4", "never.mp4"]


def test_overlapping_windows_are_one_moment():
    spans = [("a", 0, 2, 5), ("a", 1, 3, 9), ("a", 2, 4, 8), ("a", 3, 5, 1), ("b", 1, 3, 2)]
    windows = [dict(zip(("file", "start", "end", "score"), span, strict=True)) for span in spans]
    assert best_moments(windows, 10, 10) == [windows[1], windows[4], windows[3]]
    assert best_moments(windows, 2, 10) == best_moments(windows, 10, 1) == [windows[1], windows[4]]


def test_embeddings_keep_their_times_and_the_windows_average_to_the_whole(classifier, recording, tmp_path):
    manifest = write_manifest(tmp_path / "m.csv", [{"video": recording, "start": 2, "end": 6}, {"video": recording}])
    cli("embed", classifier, manifest, *flags(out=tmp_path / "whole.npz", **HERE))
    cli("embed", classifier, manifest, "--windows", *flags(out=tmp_path / "windows.npz", **HERE))
    whole = np.load(tmp_path / "whole.npz")
    windows = np.load(tmp_path / "windows.npz")
    assert (whole["start"].tolist(), whole["end"].tolist()) == ([2, 0], [6, len(SCENES)])
    assert windows["start"][:4] == pytest.approx([2, 2 + WINDOW, 2 + 2 * WINDOW, 0])
    assert windows["files"].tolist() == [str(recording)] * 17
    seconds = windows["end"] - windows["start"]
    for row, own in enumerate((slice(0, 3), slice(3, None))):
        mean = np.average(windows["embeddings"][own], 0, seconds[own])
        np.testing.assert_allclose(mean, whole["embeddings"][row], atol=1e-5)


def test_answers_come_in_order_of_time_whatever_the_workers(classifier, recording):
    for windows in (True, False):
        alone, shared = (
            tvlt_fast.embed(classifier, recording, windows=windows, micro_batch=2, workers=workers, device="cpu").rows
            for workers in (0, 2)
        )
        assert [(row["start"], row["end"]) for row in shared] == [(row["start"], row["end"]) for row in alone]
        np.testing.assert_allclose([row["embedding"] for row in shared], [row["embedding"] for row in alone], atol=1e-6)


def test_files_of_one_name_in_two_folders_are_told_apart(classifier, tmp_path):
    paths = [tmp_path / name for name in ("monday/a.mp4", "tuesday/a.mp4", "wednesday/b.mp4")]
    for path in paths:
        path.parent.mkdir()
        write_video(path, 1)
    monday, tuesday, wednesday = (path.parent for path in paths)
    rows = tvlt_fast.predict(classifier, [monday, tuesday], windows=True, **HERE).rows
    assert [row["file"] for row in rows] == list(map(str, paths[:2]))
    assert len(tvlt_fast.draw_timeline(rows).axes) == 2
    assert [row["file"] for row in tvlt_fast.embed(classifier, [monday, wednesday], **HERE).rows] == ["a.mp4", "b.mp4"]


def test_a_sound_is_not_taken_for_a_text_query(clips, tmp_path):
    run = train("vatt-tiny", clips, tmp_path / "run", steps=1, batch=4)
    assert_refused(tmp_path, "give text", "search", run, "--query", clips.with_name("000.mp4"), "--data", clips)


def test_progress_counts_every_window(classifier, recording, clips):
    calls = []
    files = [recording, clips.with_name("000.mp4"), "absent.mp4"]
    rows = tvlt_fast.embed(
        classifier, files, windows=True, micro_batch=2, progress=lambda *counts: calls.append(counts), **HERE
    ).rows
    assert {done + remaining for done, remaining in calls} == {len(rows) + 1}
    assert calls[-1] == (len(rows) + 1, 0)


def test_windows_of_shards_have_their_source_videos_times(classifier, recording, tmp_path):
    manifest = write_manifest(tmp_path / "m.csv", [{"video": recording, "start": 10, "end": 14}])
    cli("prepare", manifest, "--out", tmp_path / "shards", "--recipe", "classify-tiny", "--workers", 0)
    rows = tvlt_fast.predict(classifier, tmp_path / "shards", windows=True, **HERE).rows
    assert [row["start"] for row in rows] == pytest.approx([10, 10 + WINDOW, 10 + 2 * WINDOW])
    assert (rows[-1]["end"], rows[-1]["label"]) == (14, "red")


def test_damage_costs_its_window_and_leaves_no_answer_for_the_whole(classifier, tmp_path):
    path = with_damaged_sound(write_video(tmp_path / "a.mp4", 6), 3.3, 3.9)
    results = tvlt_fast.predict(classifier, [path, tmp_path / "absent.mp4"], windows=True, **HERE)
    assert [round(row["start"] / WINDOW) for row in results.rows] == [0, 1, 3, 4]
    assert results.skipped[0][1].startswith("from 2.97 to 4.46 s, its sound is damaged")
    assert results.skipped[1:] == [(str(tmp_path / "absent.mp4"), "No such file or directory")]
    whole = tvlt_fast.predict(classifier, path, **HERE)
    assert (whole.rows, len(whole.skipped)) == ([], 1)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("predict", "--stride 1", "needs --windows"),
        ("predict", "--windows --stride 0", "stride must be 0.01 seconds or more"),
        ("embed", "--windows --stride nan", "stride must be 0.01 seconds or more"),
        ("embed", "--windows --out e.npy", "write a .npz"),
        ("predict", "--choice red --choice blue", "takes no --choice"),
        ("predict", "--timeline t.jpg", "must end in .png"),
        ("predict", "--windows --window-seconds 600", "this model has positions for"),
    ],
)
def test_bad_options_are_named(command, options, message, classifier, recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(tmp_path, message, command, classifier, recording, *options.split())


def test_a_submission_that_cannot_be_written_is_an_error(classifier, clips, tmp_path):
    options = flags(data=clips, submission=tmp_path / "answers.json", **HERE)
    assert_refused(tmp_path, "no submission to write", "eval", classifier, *options)


def test_a_timeline_of_too_many_files_is_refused_before_the_work(classifier, clips, tmp_path):
    assert_refused(tmp_path, "up to 16 files, not 32", "predict", classifier, clips, "--timeline", tmp_path / "a.png")


def test_a_timeline_draws_any_tasks_numbers_and_takes_names_as_text(tmp_path):
    name = r"$5 to $\oops"
    rows = [{"file": name, "start": 0.0, "end": 2.0, "label": "negative", "sentiment": -2.0}]
    rows += [{"file": name, "start": 4.0, "end": 6.0, "label": "positive", "sentiment": 1.5}]
    rows += [{"file": "b", "start": 0.0, "end": 7200.0, "top": [{"label": name, "probability": 0.5}]}]
    figure = tvlt_fast.draw_timeline(json.loads(json.dumps(rows)))
    figure.savefig(tmp_path / "a.png")
    assert [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()] == [
        "sentiment (-2.0 to 1.5)",
        name,
    ]
    assert {"30:00", "2:00:00"} <= {label.get_text() for label in figure.axes[1].get_xticklabels()}
    heights, edges, zero = figure.axes[0].patches[0].get_data()
    assert edges.tolist() == [0, 2, 4, 6]
    torch.testing.assert_close((zero - heights) * 3.5 / 0.9, np.array([-2, 0, 1.5]))
