import os

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
