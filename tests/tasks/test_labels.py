import json

import pytest

from tvlt_fast.errors import DataError, SettingError
from tvlt_fast.tasks import TASKS
from tvlt_fast.tasks.supervised.classify import ClassifySettings, ClassLabels
from tvlt_fast.tasks.supervised.labels import read_labels
from tvlt_fast.tasks.supervised.scheme import BadLabel


def labels_of(*cells):
    return TASKS["classify"].labels_of(ClassifySettings(), [{"label": cell} for cell in cells])


@pytest.mark.parametrize(
    "spellings",
    [
        ["dog", "Dog", "DOG", ["dog"]],
        ["1", "1.0", 1, 1.0, "1,0"],
        ["caf\u00e9", "cafe\u0301", "CAF\u00c9"],
        ["ice cream", "ice  cream", "ice\u00a0cream"],
    ],
)
def test_spellings_of_a_class_are_one_class_named_by_the_commonest(spellings):
    labels = labels_of(*reversed(spellings), spellings[0], "zebra")
    assert labels == [spellings[0], "zebra"]
    scheme = ClassLabels(labels)
    assert {int(scheme.target({"label": spelling})) for spelling in spellings} == {0}


def test_classes_that_differ_keep_their_names_and_their_order():
    names = ["Zebra", "ant", "1.1", "1.10", "10", "2.0", "007", "7", "cafe", "café"]
    assert labels_of(*names) == sorted(names)


def test_a_model_whose_labels_tell_cases_apart_still_does():
    scheme = ClassLabels(["A", "a"])
    assert [int(scheme.target({"label": label})) for label in "Aa"] == [0, 1]


def test_several_classes_in_a_row_are_refused():
    with pytest.raises(BadLabel, match="lists 2 classes"):
        ClassLabels(["cat", "dog"]).target({"label": ["cat", "dog"]})


LABELS = [f"class {name}" for name in "lkjihgfedcba"]
ID2LABEL = {str(index): LABELS[index] for index in sorted(range(12), key=str)}


@pytest.mark.parametrize(
    "stored",
    [
        LABELS,
        ID2LABEL,
        {label: int(index) for index, label in ID2LABEL.items()},
        {label: index for index, label in ID2LABEL.items()},
        {"model_type": "videomae", "id2label": ID2LABEL},
    ],
)
def test_a_labels_file_in_any_usual_form(tmp_path, stored):
    (tmp_path / "labels.json").write_text(json.dumps(stored), "utf-8-sig")
    assert read_labels(str(tmp_path / "labels.json")) == LABELS


@pytest.mark.parametrize("stored", [["a", "a"], {"1": "a", "2": "b"}, {"a": 0, "b": 0}, {"a": {}}, 3, []])
def test_a_labels_file_with_gaps_or_repeats_is_refused(tmp_path, stored):
    (tmp_path / "labels.json").write_text(json.dumps(stored))
    with pytest.raises(SettingError, match="cannot be used"):
        read_labels(str(tmp_path / "labels.json"))


@pytest.mark.parametrize("stored", [["a", None], {"0": "a", "1": None}, ["a", " "], ["a", float("nan")]])
def test_a_labels_file_with_a_nameless_class_is_refused(tmp_path, stored):
    (tmp_path / "labels.json").write_text(json.dumps(stored))
    with pytest.raises(SettingError, match=r"label 1 is .*; give every class a name"):
        read_labels(str(tmp_path / "labels.json"))


def labels_by_default(cells):
    rows = [{"label": cell} for cell in cells]
    settings = ClassifySettings(**TASKS["classify"].fields_from(ClassifySettings(), rows))
    return TASKS["classify"].labels_of(settings, rows)


@pytest.mark.parametrize(
    "cells",
    [
        ["dog", "rain", "dog,rain"],
        ["dog", "Rain", "rain; dog"],
        ["dog,rain", "cat,rain"],
        ["dog|cat", "rain", "dog, rain"],
        ["1", "3", "1 3"],
        ["[1 3]", "[2 3]"],
    ],
)
def test_several_classes_in_one_name_are_refused(cells):
    with pytest.raises(DataError, match=r"looks like several classes; put \| between"):
        labels_by_default(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["[0.0, 1.0, 1.0]", "[1.0, 0.0, 0.0]"],
        ["[0 1 1]", "[1 0 0]"],
        ["[0. 1. 1.]", "[1. 0. 0.]"],
        ["[0, 1, 1]", "[1, 0, 0]"],
        ["[False, True]", "[True, False]"],
        ["[0, 1]", "[1, 0]"],
        ["[0.2, 0.8]", "[0.5, 0.5]"],
        ["0,1,1", "1,0,0"],
        ["0|1|1", "1|0|0"],
        [[0, 1], [1, 0]],
        [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]],
        [{"dog": 1, "cat": 0}, {"dog": 0, "cat": 1}],
    ],
)
def test_a_flag_for_each_class_is_refused(cells):
    with pytest.raises(DataError, match="flag"):
        labels_by_default(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["rain", "rain, heavy", "rain, light"],
        ["[0, 1]", "[1, 10]"],
        ["1,5", "1,7", "2,5"],
        ["(0, 10]", "(10, 20]"],
        ["0", "1"],
    ],
)
def test_names_that_only_resemble_lists_are_classes(cells):
    assert labels_by_default(cells) == sorted(cells)
