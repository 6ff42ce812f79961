"""What `eval` and `predict` say about each class."""

import tvlt_fast
from tests.inference.support import HERE
from tests.tasks.support import as_json, rows_of, train, write_manifest
from tests.test_overwriting import assert_refused
from tests.train.support import cli, flags


def test_eval_lists_each_class_and_draws_which_was_taken_for_which(classifier, clips, tmp_path):
    rows = [row for row in rows_of(clips) if row["split"] == "val"]
    rows[0]["label"] = "blue"  # it is red
    data = write_manifest(tmp_path / "m.csv", rows)
    blue, _green, red, _yellow = as_json("eval", classifier, "--data", data)["per_class"]
    assert blue == {"label": "blue", "support": 3, "precision": 1, "recall": 2 / 3, "f1": 0.8}
    assert (red["support"], red["precision"]) == (1, 0.5)

    arguments = "eval", classifier, "--data", data, *flags(**HERE), "--confusion"
    printed = cli(*arguments, tmp_path / "confusion.png").stdout
    assert ["blue", "3", "1", "0.6667", "0.8"] in [line.split() for line in printed.splitlines()]
    assert_refused(tmp_path, "pass --overwrite", *arguments, tmp_path / "confusion.png")

    (axes,) = tvlt_fast.draw_confusion(tvlt_fast.evaluate(classifier, data, **HERE)).axes
    true = [label.get_text() for label in axes.get_yticklabels()]
    predicted = [label.get_text() for label in axes.get_xticklabels()]
    cells = {(true[text.get_position()[1]], predicted[text.get_position()[0]]): text.get_text() for text in axes.texts}
    right = {("blue", "blue"): "2", ("green", "green"): "2", ("red", "red"): "1", ("yellow", "yellow"): "2"}
    assert cells == right | {("blue", "red"): "1"}


def test_several_labels_have_top_classes_and_a_timeline_but_no_confusion_matrix(clips, recording, tmp_path):
    rows = [row | {"label": f"{row['label']}|disc"} for row in rows_of(clips)]
    data = write_manifest(tmp_path / "m.csv", rows)
    run = train("classify-tiny", data, tmp_path / "run", steps=5, batch=4)
    windows = as_json("predict", run, recording, "--top", 9, "--timeline", tmp_path / "timeline.png")
    assert {(len(row["top"]), row["top"][0]["label"]) for row in windows} == {(5, "disc")}
    refused = cli("eval", run, "--data", data, *flags(confusion=tmp_path / "confusion.png", **HERE), status=1)
    assert "one label a clip has a confusion matrix" in refused.stderr
    assert ["label", "support", "ap"] in [line.split() for line in refused.stdout.splitlines()]
