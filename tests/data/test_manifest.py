import csv
import datetime
import json
import os

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.media.support import write_video
from tests.train.support import cli
from tvlt_fast.data.sources.cells import decoded
from tvlt_fast.data.sources.source import open_inputs, open_source
from tvlt_fast.errors import DataError
from tvlt_fast.media.captions import Cue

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
        ("a.mp4 0\nb.mp4 0 -1 5\n", "row 2: 'b.mp4 0 -1 5' is not a video's path and one label"),
        ("video,start_frame,end_frame\na,0,30\n", "column start_frame counts frames"),
        ("video,start_time,begin\na,0,1\n", "columns start_time and begin could each be a row's start"),
        ("video,start_time\na,soon\n", "row 2: start_time 'soon' is not a time"),
        ("video,start,duration\na,1,0\n", "row 2: duration '0' must be more than 0"),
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


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start_time,end_time", "1.5,4"),
        ("Start Time (s),End Time (s)", "0:01.5,0:04"),
        ("time_start,time_end", "1.5,4"),
        ("startSeconds,stopSeconds", "1.5,4"),
        ("start_ms,end_ms", "1500,4000"),
        ("onset,offset", "1.5,4"),
        ("offset,duration", "1.5,2.5"),
        ("start,duration", "1.5,2.5"),
        ("start_time,end,duration", "1.5,4,600"),
        ("start_frame,stop_frame,start_timestamp,stop_timestamp", "45,120,00:00:01.50,00:00:04.00"),
        ("start,end,start_time,end_frame", "1.5,4,900,7"),
    ],
)
def test_times_are_read_under_the_names_that_people_give_them(tmp_path, header, cells):
    segment = read(tmp_path, f"video,{header},label\na.mp4,{cells},dog\n").segment(0)
    assert (segment.start, segment.end) == (1.5, 4)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("video,duration\na.mp4,PT10S\n", "column duration is not read"),
        ("video,start_min,end_min\na.mp4,1,2\n", "column start_min is not read"),
        ("video,to,from\na.mp4,2,1\n", "column from is not read"),
        ("video,source_start_time,source_end_time\na.mp4,1,2\n", ""),
        ("video,start_time\na.mp4,2024-05-01 10:00\n", ""),
        ("video,time_start,time_end\nab_000010_000020.mp4,10,20\n", ""),
        ("video,friend,trend,starter\na.mp4,1,2,3\n", ""),
    ],
)
def test_columns_that_are_not_times_within_the_file_are_kept_as_they_are(tmp_path, caplog, content, named):
    manifest = read(tmp_path, content)
    assert manifest.table.column_names[:-1] == content.partition("\n")[0].split(",")
    assert (named in caplog.text, bool(caplog.text)) == (True, bool(named))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['red', 'dark red']", ["red", "dark red"]),
        ("['red' 'dark red'\n \"it's\"]", ["red", "dark red", "it's"]),
        ("[np.str_('red'), np.int64(2)]", ["red", 2]),
        ('["r\\u00e9d", 2]', ["réd", 2]),
        ("[1 2]", [1, 2]),
        ("{'red': 1.0, 'pink': 0.3}", {"red": 1.0, "pink": 0.3}),
        ("('red', 'pink')", ["red", "pink"]),
        ("{'red', 'pink'}", ["pink", "red"]),
        ("(0, 10)", "(0, 10)"),
        ("(laughs)", "(laughs)"),
        ("[Music]", "[Music]"),
        ("[__import__('os').getpid()]", "[__import__('os').getpid()]"),
    ],
)
def test_a_list_as_pandas_writes_it_is_a_list(tmp_path, cell, expected):
    quoted = cell.replace('"', '""')
    manifest = read(tmp_path, f'video,answer,title,text\na.mp4,"{quoted}","{quoted}",[1]\n')
    cells = {"answer": expected, "title": cell, "text": "[1]"}
    assert manifest.cells(0) == cells
    assert next(manifest.all_cells()) == cells | {"#row": 2}


@given(st.lists(st.text(), max_size=4))
def test_any_list_of_strings_survives_its_repr(items):
    assert decoded("text", repr(items)) == items


def test_captions_as_pandas_writes_them(tmp_path):
    cues = [{"start": 0, "end": 1.5, "text": 'it\'s a "\\"'}]
    quoted = repr(cues).replace('"', '""')
    assert read(tmp_path, f'video,captions\na.mp4,"{quoted}"\n').cues(0) == [Cue(0, 1.5, cues[0]["text"])]


def test_json_lines_may_mix_types_in_a_column(tmp_path):
    answers = ["yes", 2, ["no", 3], None, True]
    manifest = read(tmp_path, "\n".join(json.dumps({"video": "a", "answer": cell}) for cell in answers), "a.jsonl")
    assert [cells["answer"] for cells in manifest.all_cells()] == ["yes", "2", ["no", 3], None, "true"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'video': 'b'}", "line 3: it is not JSON"),
        ('{"video": "b"', "line 3: it is not JSON"),
        ('["b"]', "line 3: each line must be one object"),
        ('{"video": "b", "start": -1}', "row 3: start -1 must be 0 or more"),
    ],
)
def test_a_json_lines_error_names_its_line(tmp_path, line, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, f'{{"video": "a"}}\n\n{line}\n{{"video": "c"}}\n', "a.jsonl")


@pytest.mark.parametrize("name", ["train.csv", "list.txt"])
@pytest.mark.parametrize("line", ["{} {}\n", "{}\t{}\r\n", "{},{}\n\n", '"{}" {}\n'])
def test_a_list_of_paths_and_labels_needs_no_header(tmp_path, name, line):
    rows = [{"video": "air drumming/a 1.mp4", "label": "0"}, {"video": "/data/b.AVI", "label": "video"}]
    manifest = read(tmp_path, "".join(line.format(*row.values()) for row in rows), name)
    assert manifest.table.drop_columns(["#row"]).to_pylist() == rows


@pytest.mark.parametrize("delimiter", ", ;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_list_without_a_header_follows_csvs_quoting(tmp_path, delimiter, quoting):
    rows = [["a.mp4", "rain, heavy"], ["b, c;d.mp4", 'say "hi"'], ['the "e".wav', "air drumming"]]
    with (tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows if delimiter in ", ;" else rows[::2])
    found = open_source(tmp_path / "list.csv").table.select(["video", "label"]).to_pylist()
    assert [list(row.values()) for row in found] == (rows if delimiter in ", ;" else rows[::2])


def test_mmaction2s_lists_of_several_classes(tmp_path):
    assert read(tmp_path, "a.mp4 1 3\nb.mp4 2\nc.mp4 0 1 5\n").table["label"].to_pylist() == ["1|3", "2", "0|1|5"]
    for unclear in ("a.mp4 1 3\nb.mp4 2 9\n", "a.mp4,dog,rain\nb.mp4,dog\n", 'a.mp4,"dog\nb.mp4,dog\n'):
        with pytest.raises(DataError, match=r"row 1: .* is not a video's path and one label"):
            read(tmp_path, unclear)


def test_a_name_that_is_not_utf_8_is_escaped_and_its_file_is_read(tmp_path):
    path = tmp_path / os.fsdecode(b"\xe9t\xe9/caf\xe9.mp4")
    path.parent.mkdir()
    write_video(tmp_path / "a.mp4", 1).rename(path)
    write_video(tmp_path / r"b\xe9.mp4", 1)
    manifest = open_source(tmp_path)
    assert manifest.table.select(["video", "label"]).to_pylist() == [
        {"video": r"\xe9t\xe9/caf\xe9.mp4", "label": r"\xe9t\xe9"},
        {"video": r"b\xe9.mp4", "label": None},
    ]
    assert open_inputs(path)[0].segment(0).video == manifest.segment(0).video == str(path)
    assert json.loads(cli("check", tmp_path, "--json", "--workers", 0).stdout)["usable"] == 2
