import datetime
import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvlt_fast.data.sources.fingerprint import distinct_rows, fingerprint, number_repeats, row_keys
from tvlt_fast.data.sources.manifest import Manifest
from tvlt_fast.data.sources.source import open_source

CLEAN = "video,start,label\na.mp4,1.5,x\nb.mp4,,y\n"
words = st.text("ab,\n", max_size=2)
scored = st.fixed_dictionaries({"answer": words, "score": st.integers(0, 2)})


def keys_of(cells, kind=None):
    table = pa.table({"video": ["a.mp4"] * len(cells), "answer": pa.array(cells, kind)})
    return row_keys(Manifest("m", Path(), table)).tolist()


def test_the_fingerprint_follows_the_rows_not_the_formatting(tmp_path):
    def of(text):
        (tmp_path / "m.csv").write_text(text)
        return fingerprint(row_keys(open_source(tmp_path / "m.csv")))

    assert of("Title\n" + CLEAN.replace("\n", "\r\n").replace("1.5", "0:01.50")) == of(CLEAN)
    changed = [CLEAN.replace(*change) for change in (("1.5", "2.5"), ("b.", "c."), ("label", "text"), (",y", ","))]
    changed.append(CLEAN.replace("x", "z").replace("y", "x").replace("z", "y"))
    assert len({of(text) for text in (CLEAN, *changed)}) == 6


@pytest.mark.parametrize("cell", [words, st.lists(words, min_size=1), st.lists(scored, min_size=1), scored], ids=str)
@settings(max_examples=40)
@given(st.data())
def test_rows_have_the_same_key_just_when_they_say_the_same(cell, data):
    first, second, neighbour = (data.draw(cell) for _ in range(3))
    assert (keys_of([first]) == keys_of([second])) == (first == second)
    assert keys_of([first])[0] in keys_of([None, neighbour, first])
    assert len(set(keys_of([first, None, first, first]))) == 4


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([[["a", "b"]], [["a"], ["b"]]], None),
        ([[1.5, 2], [2, 1.5]], pa.list_(pa.float32(), 2)),
        ([[("a", 1)], [("a", 2)]], pa.map_(pa.string(), pa.int8())),
        ([b"\xff", b"\xfe"], None),
        ([bytes(16), b"a" * 16], pa.uuid() if hasattr(pa, "uuid") else pa.binary(16)),
        ([datetime.timedelta(1), datetime.timedelta(2)], None),
        ([datetime.date(2020, 1, 2), datetime.date(2020, 2, 1)], None),
        ([decimal.Decimal("1.5"), decimal.Decimal("2.5")], None),
        ([True, False], None),
    ],
    ids=str,
)
def test_any_column_that_parquet_holds_counts(cells, kind):
    assert keys_of(cells[:1], kind) != keys_of(cells[1:], kind)


@given(st.lists(st.sampled_from([0, 100, 200, 2**63 + 5]), max_size=12))
def test_a_repeated_key_gains_the_number_of_its_earlier_repeats(keys):
    expected = [key + keys[:place].count(key) for place, key in enumerate(keys)]
    assert number_repeats(np.array(keys, np.uint64)).tolist() == expected


@given(st.lists(st.none() | st.lists(st.sampled_from("ab"), max_size=2), max_size=12))
def test_each_row_is_like_the_first_that_has_its_cells(labels):
    columns = {"video": [f"{row}.mp4" for row in range(len(labels))], "label": labels}
    distinct, likes = distinct_rows(Manifest("m", Path(), pa.table(columns)))
    firsts = [labels.index(label) for label in labels]
    assert distinct.sources.to_pylist() == [f"{row}.mp4" for row in sorted(set(firsts))]
    assert [distinct.cell(like, "video") for like in likes] == [f"{row}.mp4" for row in firsts]
