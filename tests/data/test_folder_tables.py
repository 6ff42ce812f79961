"""A folder's own tables give its labels and its splits."""

import json

import pytest

from tests.data.test_datasets import columns, lay_out
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError

PARTS = dict.fromkeys(["part0/a.mp4", "part0/b.mp4", "part1/c.mp4"], "")
CLASSES = dict.fromkeys(["cat/a.mp4", "cat/b.mp4", "dog/c.mp4", "dog/d.mp4"], "")


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,label\npart0/a.mp4,dog\npart0/b.mp4,cat\npart1/c.mp4,dog\n"},
        {"Metadata.csv": "filename;class\na.mp4;dog\nb;cat\n.\\part1\\c.mp4;dog\n"},
        {
            "part0/metadata.jsonl": lines(
                {"file_name": "a.mp4", "label": "dog"}, {"file_name": "b.mp4", "label": "cat"}
            ),
            "part1/metadata.jsonl": lines({"file_name": "c.mp4", "label": "dog"}),
        },
    ],
)
def test_metadata_gives_the_labels(tmp_path, tables):
    manifest = lay_out(tmp_path, PARTS | tables | {"part0/b.jpg": ""})
    assert columns(manifest, "video", "label") == list(zip(PARTS, ["dog", "cat", "dog"], strict=True))


def test_hugging_faces_audiofolder(tmp_path, caplog):
    files = {f"{split}/metadata.csv": f"file_name,text\nx.wav,{split} words\n" for split in ("train", "test")}
    manifest = lay_out(tmp_path, files | dict.fromkeys(["train/x.wav", "test/x.wav", "test/stray.wav"], ""))
    assert columns(manifest, "video", "text", "split", "label") == [
        ("test/x.wav", "test words", "test", None),
        ("train/x.wav", "train words", "train", None),
    ]
    assert "test/stray.wav" in caplog.text
    assert open_source(tmp_path / "test/metadata.csv").segment(0).video == str(tmp_path / "test/x.wav")


@pytest.mark.parametrize(
    "tables",
    [
        {
            "train.csv": "video,label\ncat/a.mp4,cat\ndog/c.mp4,dog\n",
            "val.csv": "video,label\ncat/b.mp4,cat\n",
            "test.csv": "video,label\ndog/d.mp4,dog\n",
        },
        {
            "train.csv": "cat/a.mp4 cat\ndog/c.mp4 dog\n",
            "valid.csv": "cat/b.mp4 cat\n",
            "testlist01.txt": "dog/d.mp4\n",
        },
        {"train.csv": "video_name,tag\na,cat\nc,dog\n", "val.csv": "id\nb\n", "test.jsonl": lines({"path": "d.mp4"})},
        {"validation_list.txt": "cat/b.mp4\n", "testing_list.txt": "dog/d.mp4\n"},
        {"val.txt": "b.mp4\n", "test.txt": "d.mp4\n", "metadata.csv": "file_name\na.mp4\nb.mp4\nc.mp4\nd.mp4\n"},
    ],
)
@pytest.mark.parametrize("below", ["", "videos/"])
def test_tables_that_are_named_after_splits_give_them(tmp_path, tables, below):
    manifest = lay_out(tmp_path, {below + name: "" for name in CLASSES} | tables)
    assert sorted(columns(manifest, "video", "label", "split")) == [
        (below + name, name[:3], split) for name, split in zip(CLASSES, ["train", "val", "train", "test"], strict=True)
    ]


def test_folders_that_are_not_the_tables_classes_fill_in_no_label(tmp_path):
    tables = {"train.csv": "part0/a.mp4,dog\npart0/b.mp4,cat\n", "test.csv": "part1/c.mp4\n"}
    assert columns(lay_out(tmp_path, PARTS | tables), "label") == [(None,), ("dog",), ("cat",)]


def test_tables_that_are_about_something_else_are_not_read(tmp_path, caplog):
    others = {"metadata.csv": "speaker,age\nx,3\n", "test.mp4": "", "test.txt": "a transcript", "train_log.txt": "1"}
    assert [label for (label,) in columns(lay_out(tmp_path, CLASSES | others), "label")][:4] == 2 * ["cat"] + 2 * [
        "dog"
    ]
    assert "to use metadata.csv instead, give that as the data" in caplog.text


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"test.csv": "clip,score\n1,2\n"}, r"test\.csv has no column named video.*move or rename it"),
        ({"test.csv": "video\nelsewhere.mp4\n"}, "lists files that are not in its folder, such as elsewhere.mp4"),
        ({"test.csv": "video\na.mp4\n", "dog/a.mp4": ""}, "a.mp4 could be cat/a.mp4 or dog/a.mp4"),
        ({"test.csv": "a.mp4\n", "test.txt": "b.mp4\n"}, "two tables of the test split"),
    ],
)
def test_a_table_that_cannot_be_followed_is_named(tmp_path, tables, message):
    with pytest.raises(DataError, match=message):
        lay_out(tmp_path, CLASSES | tables)
