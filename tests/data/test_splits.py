import collections
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvlt_fast.data.sources.groups import row_groups
from tvlt_fast.data.sources.manifest import Manifest
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.data.sources.splits import assign_splits, real_names, rows_of_split
from tvlt_fast.errors import DataError
from tvlt_fast.runs.row_record import identify_videos


def read(folder, text):
    (folder / "m.csv").write_text(text)
    return open_source(folder / "m.csv")


def splits_of(manifest, share=0.01, seed=0):
    return assign_splits(manifest, real_names(manifest), share, seed).to_pylist()


@given(st.integers(1, 400), st.integers(0, 9))
def test_a_hold_out_takes_whole_videos_however_they_are_spelled(tmp_path_factory, videos, seed):
    folder = tmp_path_factory.mktemp("m")
    rows = "".join(f"{prefix}{video}.mp4\n" for prefix in ("", f"{folder}/", "x/../") for video in range(videos))
    splits = splits_of(read(folder, "video\n" + rows), seed=seed)
    assert splits.count("val") == (3 * (videos // 100) if videos >= 200 else 0)
    assert splits == 3 * splits[:videos]


def test_a_split_column_is_followed(tmp_path):
    manifest = read(tmp_path, "video,split\na,Train\nb,dev\nc,TEST\n")
    assert splits_of(manifest, 0.5) == ["train", "val", "test"]
    name, rows = rows_of_split(manifest, None)
    assert (name, rows.sources.to_pylist()) == ("test", ["c"])


@pytest.mark.parametrize("spelling", ["./v/a.mp4", "{}/v/a.mp4", "v/../v//a.mp4", "link.mp4", "linked/a.mp4"])
def test_one_video_in_train_and_val_is_refused_by_any_path(tmp_path, spelling):
    (tmp_path / "v").mkdir()
    (tmp_path / "v/a.mp4").touch()
    (tmp_path / "link.mp4").symlink_to("v/a.mp4")
    (tmp_path / "linked").symlink_to(tmp_path / "v")
    with pytest.raises(DataError, match=r"row 2: video 'v/a\.mp4' is in both train and val"):
        splits_of(read(tmp_path, f"video,split\nv/a.mp4,train\n{spelling.format(tmp_path)},val\n"))
    assert splits_of(read(tmp_path, "video,split\nv/a.mp4,train\na.mp4,val\n")) == ["train", "val"]


parts = st.lists(st.sampled_from(["v", "é\n", "linked", "link.mp4", "a.mp4", ".", "..", ""]), min_size=1, max_size=4)


@settings(max_examples=60)
@given(st.lists(parts.map("/".join), min_size=1, max_size=8))
def test_a_video_is_known_by_its_real_path(tmp_path_factory, paths):
    root = tmp_path_factory.mktemp("m").resolve()
    (root / "v/deep").mkdir(parents=True)
    (root / "link.mp4").symlink_to("v/a.mp4")
    (root / "linked").symlink_to("v/deep")
    paths = [f"{root}{path}" if path.startswith("/") else path for path in paths]
    manifest = Manifest("m", root, pa.table({"video": paths}))
    found = identify_videos(manifest, real_names(manifest))
    expected = [os.path.realpath(root / path) for path in paths]
    assert found["real_path"].to_pylist() == list(map(os.fsencode, expected))
    assert found["real_name"].to_pylist() == [os.path.relpath(path, root) for path in expected]


def held_out(manifest, **options):
    splits = assign_splits(manifest, real_names(manifest), 0.1, 0, **options)
    return manifest.select(pc.equal(splits, "val"))


@pytest.mark.parametrize(("column", "group_by"), [("group", ""), ("speaker", "Speaker")])
@pytest.mark.parametrize("classes", [None, [[str(row % 2)] for row in range(60)]])
def test_a_group_stays_together(tmp_path, column, group_by, classes):
    manifest = read(tmp_path, f"video,{column}\n" + "".join(f"{row}.mp4,s{row // 10}\n" for row in range(60)))
    speakers = held_out(manifest, classes=classes, group_by=group_by).table[column].to_pylist()
    assert (len(speakers), len(set(speakers))) == (10, 1)
    assert len(set(held_out(manifest, group_by="none").table[column].to_pylist())) > 1


def test_ucf_101s_clips_of_one_video_stay_together(tmp_path):
    names = [f"Punch/v_Punch_g{group:02}_c{clip:02}.avi\n" for group in range(25) for clip in range(4)]
    groups = [name[:-8] for name in held_out(read(tmp_path, "video\n" + "".join(names))).sources.to_pylist()]
    assert set(collections.Counter(groups).values()) == {4}


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([None, *"abcdef"])), min_size=1, max_size=15))
@settings(max_examples=50)
def test_rows_are_joined_through_shared_videos_and_groups_and_no_further(tmp_path_factory, rows):
    table = pa.table({"video": [str(video) for video, _ in rows], "group": [group for _, group in rows]})
    manifest = Manifest("m", tmp_path_factory.getbasetemp(), table)
    numbers = row_groups(manifest, real_names(manifest), "").indices.to_numpy()
    linked = np.array([[a[0] == b[0] or (a[1] is not None and a[1] == b[1]) for b in rows] for a in rows])
    assert np.array_equal(numbers[:, None] == numbers, np.linalg.matrix_power(linked, len(rows)))


def test_a_fold_is_held_out(tmp_path):
    manifest = read(tmp_path, "video,fold\na,0\nb,1.0\nc,fold1\nd,10\n")
    assert [held_out(manifest, fold=fold).sources.to_pylist() for fold in (0, 1)] == [["a"], ["b", "c"]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("video\na\n", {"fold": 1}, "no column named fold"),
        ("video,fold\na,1\nb,2\n", {"fold": 0}, "--fold 0 must be one of two or more folds; .* has 1, 2"),
        ("video,fold\na,1\nb,\n", {"fold": 1}, "row 3: fold must be a whole number"),
        ("video,fold\na,1\na,2\n", {"fold": 1}, "row 3: video 'a' is in both train and val"),
        ("video,fold,split\na,1,train\nb,2,train\n", {"fold": 1}, "remove its split column"),
        ("video,label\na,x\n", {"group_by": "speaker"}, "no column named speaker to group by; it has label"),
        ("video,who,split\na,x,train\nb,x,val\n", {"group_by": "who"}, "row 2: who 'x' is in both train and val"),
    ],
)
def test_a_fold_or_a_group_that_cannot_be_held_out_is_refused(tmp_path, text, options, message):
    with pytest.raises(DataError, match=message):
        held_out(read(tmp_path, text), **options)
