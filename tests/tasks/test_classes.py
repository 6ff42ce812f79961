"""Classification: several labels a clip, weights, smoothing, results for each class, and one modality alone."""

import json
import math

import pytest
import sklearn.metrics
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tvlt_fast
from tests.tasks.support import CPU, GivenRows, rows_of, task_of, write_manifest
from tests.train.support import QUICK
from tvlt_fast.batch import Batch, ClipInfo
from tvlt_fast.errors import SettingError
from tvlt_fast.ranks import Ranks
from tvlt_fast.tasks.supervised.classify import ClassifySettings, ClassLabels, ClassLoss, MultiLabels, fields_from
from tvlt_fast.tasks.supervised.scheme import BadLabel

NAMES = list("abcde")
FIELDS = QUICK | {"workers": 0}


def rows(*labels):
    return [{"label": label} for label in labels]


def scored(labels, logits, **fields):
    task = task_of("classify-tiny", rows(*NAMES), **fields)
    return task.score(
        GivenRows([(ClipInfo(0, 0, 0, cells=row), own) for row, own in zip(rows(*labels), logits, strict=True)])
    )


def training_loss(scheme, labels, logits, **settings):
    objective = ClassLoss(lambda _batch: logits, scheme, ClassifySettings(**settings)).for_rows(lambda: rows(*labels))
    batch = Batch([ClipInfo(0, 0, 0, cells=row) for row in rows(*labels)], torch.empty(0), [], torch.empty(0))
    return objective.losses(batch, Ranks(CPU))["label_loss"] / len(labels)


@given(st.integers(0, 1000))
def test_map_equals_scikit_learns_with_ties(seed):
    torch.manual_seed(seed)
    present = torch.rand(30, 5) < 0.3
    present[0] = True
    present[:, 4] = False
    logits = (torch.randn(30, 5) + present).round()
    labels = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in present]
    result = scored(labels, logits, multi_label=True)
    expected = sklearn.metrics.average_precision_score(present[:, :4], logits[:, :4], average=None)
    assert [row["ap"] for row in result.per_class] == pytest.approx([*expected, None])
    assert result.metrics["map"] == pytest.approx(expected.mean())


@given(st.integers(0, 1000))
def test_results_for_each_class_equal_scikit_learns(seed):
    torch.manual_seed(seed)
    truth = torch.randint(4, [30])
    logits = torch.randn(30, 5) + F.one_hot(truth, 5)
    result = scored([NAMES[place] for place in truth], logits)
    options = {"y_true": truth, "y_pred": logits.argmax(1), "labels": range(5)}
    assert result.confusion.tolist() == sklearn.metrics.confusion_matrix(**options).tolist()
    expected = sklearn.metrics.precision_recall_fscore_support(**options, zero_division=0)
    for name, column in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [row[name] for row in result.per_class] == pytest.approx(column)
    assert result.metrics["mean_class_accuracy"] == pytest.approx(expected[1][expected[3] > 0].mean())


def test_many_classes_have_a_sparse_confusion_matrix_whose_picture_shows_those_that_occur():
    labels = [f"c{number}" for number in range(30_000)]
    scheme = ClassLabels(labels)
    logits = F.one_hot(torch.tensor([7, 7, 29_999]), len(labels)).float()
    kept = [scheme.kept(own, target) for own, target in zip(logits, torch.tensor([7, 12, 29_999]), strict=True)]
    assert all(part.numel() == 1 for row in kept for part in row)
    result = scheme.summary(*map(torch.stack, zip(*kept, strict=True)))
    assert result.confusion.indices().T.tolist() == [[7, 7], [12, 7], [29_999, 29_999]]
    assert result.per_class[7] == {"label": "c7", "support": 1, "precision": 0.5, "recall": 1, "f1": 2 / 3}
    (axes,) = tvlt_fast.draw_confusion(result).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["c7", "c12", "c29999"]


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_a_model_that_cannot_tell_gets_no_class_right(value):
    assert scored(NAMES, torch.full((5, 5), value)).confusion.trace() == 0


@pytest.mark.parametrize(
    ("labels", "is_multi"),
    [
        (["a", "b|c"], True),
        ([["a"], ["b", "c"]], True),
        ([[1], [2, 3]], True),
        (["[1]", "[2, 3]"], True),
        (["[0, 10]", "[10, 20]"], False),
        (["a", ["b"], "c, d", 3, None], False),
    ],
)
def test_several_labels_are_noticed(labels, is_multi):
    assert fields_from(ClassifySettings(), rows(*labels)) == {"multi_label": is_multi}


@pytest.mark.parametrize("label", ["c|1", " C | 1 |", ["1", "c", "c"], [1.0, "c"]])
def test_every_way_of_listing_labels_gives_one_target(label):
    assert MultiLabels(["1", "b", "c"]).target({"label": label}).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("label", "message"), [(None, r"write \[\]"), ([0, 1, 0], "a flag for each"), ("[0,1,1]", "a flag")]
)
def test_an_unclear_list_of_labels_is_refused(label, message):
    with pytest.raises(BadLabel, match=message):
        MultiLabels(["0", "1"]).target({"label": label})


def test_smoothing_and_balanced_weights_equal_torchs():
    logits = torch.randn(4, 2)
    targets = torch.tensor([0, 0, 0, 1])
    scheme = ClassLabels(["a", "b"])
    smoothed = training_loss(scheme, "aaab", logits, label_smoothing=0.2)
    torch.testing.assert_close(smoothed, F.cross_entropy(logits, targets, label_smoothing=0.2))
    balanced = training_loss(scheme, "aaab", logits, class_weights="balanced")
    torch.testing.assert_close(balanced, F.cross_entropy(logits, targets, torch.tensor([1.0, 3.0])))
    several = training_loss(MultiLabels(["a", "b"]), "aaab", logits, class_weights="balanced", multi_label=True)
    weights = torch.tensor([1 / 3, 3])
    torch.testing.assert_close(
        several, F.binary_cross_entropy_with_logits(logits, F.one_hot(targets).float(), pos_weight=weights)
    )


def test_weights_are_given_by_name():
    assert task_of("classify-tiny", rows(*"abc"), class_weights="c=2, A=0.5").objectives[0].weights.tolist() == [
        0.5,
        1,
        2,
    ]
    for text in ("d=2", "a=-1", "a=nan", "2", "balance"):
        with pytest.raises(SettingError, match="class_weights must be"):
            task_of("classify-tiny", rows(*"abc"), class_weights=text)


def test_several_labels_in_a_csv_are_learnt(clips, tmp_path):
    """As pandas writes a list, and with bars."""
    listed = []
    for number, row in enumerate(rows_of(clips)):
        names = [row["label"], row["text"].split()[1]]
        listed.append({"video": row["video"], "split": row["split"], "label": names if number % 2 else "|".join(names)})
    data = write_manifest(tmp_path / "m.csv", listed)
    outcome = tvlt_fast.train("classify-tiny", data, tmp_path / "run", steps=120, learning_rate=5e-3, **FIELDS)
    labels = json.loads((outcome.run / "config.json").read_text())["labels"]
    assert labels == ["blue", "green", "large", "red", "small", "yellow"]
    assert tvlt_fast.evaluate(outcome.run, data, workers=0).metrics["map"] == outcome.metrics["validation_map"] > 0.9


@pytest.mark.parametrize(("modality", "idle"), [("video", "audio_embedding"), ("audio", "video_embedding")])
def test_one_modality_alone_never_reaches_the_other(clips, tmp_path, modality, idle):
    torch.manual_seed(0)
    start = tvlt_fast.Tvlt.untrained(width=32, depth=1, heads=1, decoder_depth=0)
    start.save_pretrained(tmp_path / "start")
    fields = FIELDS | {"steps": 2, "weight_decay": 0.0, "init": tmp_path / "start", "modality": modality}
    outcome = tvlt_fast.train("classify-tiny", clips, tmp_path / "run", **fields)
    trained = tvlt_fast.Tvlt.from_pretrained(outcome.run)
    for name in ("audio_embedding", "video_embedding"):
        assert torch.equal(getattr(trained, name).weight, getattr(start, name).weight) == (name == idle)
    own, both = (
        tvlt_fast.evaluate(outcome.run, clips, workers=0, **more).metrics["loss"] for more in ({}, {"modality": "both"})
    )
    assert own == pytest.approx(outcome.metrics["validation_loss"])
    assert own != pytest.approx(both)
