import datetime
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvlt_fast.data.source import open_source, rows_to_score, split_for_training
from tvlt_fast.errors import DataError

CLEAN = 'video,start,end,text,label\nclips/a.mp4,1.5,62.5,"Hello, wörld",007\nb.mp4,,,=1+1,NA\n'
ROWS = [
    {"video": "clips/a.mp4", "start": 1.5, "end": 62.5, "text": "Hello, wörld", "label": "007"},
    {"video": "b.mp4", "start": None, "end": None, "text": "=1+1", "label": "NA"},
]


def read(tmp_path, content, name="manifest.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_source(tmp_path / name)


def rows_of(manifest):
    return manifest.table.select(list(ROWS[0])).to_pylist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "Video clips, March\n\n" + CLEAN,
        "video,,,,\n,,,,\n" + CLEAN,
        "sep=,\n" + CLEAN,
        CLEAN.replace("\nb", "\n\n,,,,\n  \nb") + "\n\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("video,start,end", " Video , START,End"),
        CLEAN.replace("video", "image"),
        CLEAN.replace("1.5,62.5", " 1.5 , 62.5 "),
        CLEAN.replace("1.5,62.5", "0:01.5,00:01:02.5"),
        CLEAN.replace("1.5,62.5", '"00:00:01,500","00:01:02,500"'),
        CLEAN.replace("clips/", ".\\clips\\"),
        "video;start;end;text;label\nclips/a.mp4;1,5;62,5;Hello, wörld;007\nb.mp4;;;=1+1;NA\n",
        "label\tvideo\tstart\tend\ttext\n007\tclips/a.mp4\t1.5\t62.5\tHello, wörld\nNA\tb.mp4\t\t\t=1+1\n",
    ],
)
def test_a_csv_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    manifest = read(tmp_path, content)
    assert rows_of(manifest) == ROWS
    assert manifest.segment(0).video == str(tmp_path / "clips/a.mp4")
    assert (manifest.segment(1).start, manifest.segment(1).end) == (0, None)


def test_json_lines_and_parquet_read_as_the_csv(tmp_path):
    lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))
    assert rows_of(read(tmp_path, lines, "a.jsonl")) == ROWS
    mixed = json.dumps(ROWS[0] | {"start": "0:01.5"}) + "\n" + json.dumps(ROWS[1])
    assert rows_of(read(tmp_path, mixed, "b.jsonl")) == ROWS
    table = pa.Table.from_pylist(
        [ROWS[0] | {"end": datetime.timedelta(seconds=62.5)}, ROWS[1] | {"start": float("nan")}]
    )
    pyarrow.parquet.write_table(
        table.set_column(0, "Video", table["video"].dictionary_encode()), tmp_path / "a.parquet"
    )
    assert rows_of(open_source(tmp_path / "a.parquet")) == ROWS


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59_999), st.sampled_from(".,"))
def test_clock_times(tmp_path_factory, hours, minutes, milliseconds, mark):
    cell = f"{hours:02}:{minutes:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"
    manifest = read(tmp_path_factory.mktemp("times"), f"video;start\na.mp4;{cell}\n")
    assert manifest.segment(0).start == pytest.approx(3600 * hours + 60 * minutes + milliseconds / 1000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,start\na.mp4,1\n", "no column named video or image"),
        ("video\n", "lists no videos"),
        ("", "no column named video"),
        ("video,Video\na,b\n", "two columns named video"),
        ("Title\n\nvideo,start\na,1\n\n \n,2\n", "row 7: video is empty"),
        ("video,start\na,1\nb,soon\nc,later\n", r"row 3: start 'soon' is not a time.*1 more row"),
        ("video,start\na,-1\n", "row 2: start '-1' must be 0 or more"),
        ("video,start\na,1:75\n", "row 2: start '1:75' is not a time"),
        ('video,start\na,"1,234"\n', "row 2: start '1,234' could be thousands or a decimal"),
        ("video,start,end\na,2,2\n", "row 2: end '2' is not after start"),
        ("video,text\na,fine\nb,one,two\n", "row 3: it has 3 cells where the header has 2"),
        ('video,text\na,"never closed\nb,two\nc,three\n', "row 2: .*quote"),
        ("video,split\na,holdout\n", "row 2: split 'holdout' must be train, val or test"),
        ("video,image\na,b\n", "row 2: image 'b' stands beside a video"),
        ("video\nvidéo.mp4\n".encode("cp1252"), "save it as UTF-8"),
        ("video\na.mp4\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_row_and_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"manifest\.csv.*{message}"):
        read(tmp_path, content)


def test_a_folder_lists_its_videos_in_order_and_nothing_else(tmp_path):
    for name in ("b.MP4", "a/c.webm", "a/._c.webm", ".cache/d.mp4", "b.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert open_source(tmp_path).table["video"].to_pylist() == ["a/c.webm", "b.MP4"]
    (tmp_path / "empty").mkdir()
    for name, message in (("empty", "holds no videos"), ("absent", "does not exist"), ("b.jpg", "is not a folder")):
        with pytest.raises(DataError, match=message):
            open_source(tmp_path / name)


@given(st.integers(1, 600), st.integers(0, 9))
def test_held_out_rows_never_share_a_video_with_training(tmp_path_factory, videos, seed):
    rows = "".join(f"{number % videos}.mp4,{number}\n" for number in range(3 * videos))
    training, validation = split_for_training(read(tmp_path_factory.mktemp("m"), "video,start\n" + rows), 0.01, seed)
    assert len(validation) == (3 * (videos // 100) if videos >= 200 else 0)
    assert len(training) + len(validation) == 3 * videos
    assert not set(training.sources.to_pylist()) & set(validation.sources.to_pylist())


def test_a_split_column_is_followed_and_checked(tmp_path):
    manifest = read(tmp_path, "video,split\na,Train\nb,dev\nc,TEST\n")
    parts = *split_for_training(manifest, 0.5, 0), rows_to_score(manifest, None), rows_to_score(manifest, "all")
    assert [part.sources.to_pylist() for part in parts] == [["a"], ["b"], ["c"], ["a", "b", "c"]]
    with pytest.raises(DataError, match="row 2: video 'a' is in both train and val"):
        split_for_training(read(tmp_path, "video,split\na,train\n./a,val\n"), 0, 0)


def test_the_fingerprint_follows_the_rows_not_the_formatting(tmp_path):
    same = {read(tmp_path, each).fingerprint() for each in (CLEAN, "Title\n" + CLEAN.replace("\n", "\r\n"))}
    others = {read(tmp_path, CLEAN.replace(*change)).fingerprint() for change in (("1.5", "2.5"), ("b.", "c."))}
    assert len(same) == 1
    assert len(same | others) == 3
