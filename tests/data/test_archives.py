"""Media inside tars and Parquet gives the clips that the same files give by themselves."""

import io
import json
import os
import tarfile

import PIL.Image
import pyarrow as pa
import pyarrow.parquet
import pytest

import tvlt_fast
from tests.data.support import SETTINGS, batches, contents
from tests.data.test_datasets import columns
from tests.media.support import picture, write_video
from tests.train.support import QUICK, losses
from tvlt_fast.batch import Needs
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources import archives
from tvlt_fast.data.sources.source import is_sound_only, open_source
from tvlt_fast.errors import DataError


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loose")
    write_video(folder / "a.mp4", 2)
    write_video(folder / "b.webm", 2, codec="libvpx", audio=None)
    for name, codec in (("b.m4a", "aac"), ("c.mp3", "mp3"), ("d.wav", "pcm_s16le"), ("e.flac", "flac")):
        write_video(folder / name, 2, codec=None, audio=codec)
    PIL.Image.fromarray(picture(9)).save(folder / "d.jpg")
    (folder / "m.csv").write_text("video,audio\na.mp4,\nb.webm,b.m4a\n,c.mp3\nd.jpg,d.wav\n,e.flac\n")
    return folder


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def media_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("[a-e].*"))}


def clips_of(source):
    found = []
    for batch in batches(source, 10, needs=Needs(frames_required=False)):
        assert not batch.skipped
        found += [contents([batch]), batch.frame_counts]
    return found


def test_a_tar_gives_the_clips_of_its_files(loose, tmp_path):
    write_tar(tmp_path / "00000.tar", media_in(loose) | {"._a.mp4": b"x", "a.jpg": b"a thumbnail"})
    assert clips_of(tmp_path) == clips_of(tmp_path / "00000.tar") == clips_of(loose / "m.csv")


def test_parquet_gives_the_clips_of_its_files(loose, tmp_path):
    media = media_in(loose)
    rows = [
        {
            column: name and {"bytes": media[name], "path": name}
            for column, name in zip(("video", "audio"), names, strict=True)
        }
        for names in [("a.mp4", None), ("b.webm", "b.m4a"), (None, "c.mp3"), ("d.jpg", "d.wav"), (None, "e.flac")]
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    assert clips_of(tmp_path) == clips_of(tmp_path / "a.parquet") == clips_of(loose / "m.csv")


def test_video2datasets_text_and_groups(tmp_path):
    meta = {"url": "u", "caption": "a caption", "clips": [[3, 9]], "status": "success", "error_message": None}
    members = {f"0000_{clip}.{suffix}": b"x" for clip in range(2) for suffix in ("mp4", "txt")}
    members |= {"0000_1.txt": b"", "0000_0.cls": b"3"} | {
        f"0000_{clip}.json": json.dumps(meta).encode() for clip in range(2)
    }
    write_tar(tmp_path / "train/00000.tar", members)
    write_tar(tmp_path / "val-00000.tar", {"k.mp4": b"x"})
    pyarrow.parquet.write_table(pa.table({"url": ["u"]}), tmp_path / "train/00000.parquet")
    assert columns(open_source(tmp_path), "video", "text", "label", "group", "split", "start") == [
        ("train/00000.tar/0000_0.mp4", "x", "3", "u", "train", None),
        ("train/00000.tar/0000_1.mp4", "a caption", None, "u", "train", None),
        ("val-00000.tar/k.mp4", None, None, None, "val", None),
    ]


def test_hugging_faces_class_names_and_splits(loose, tmp_path):
    features = {"audio": {"_type": "Audio"}, "label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    sound = {"bytes": (loose / "d.wav").read_bytes(), "path": None}
    (tmp_path / "data").mkdir()
    (tmp_path / "banner.png").touch()
    for split, labels in (("train", [1, 0]), ("test", [-1])):
        table = pa.table({"audio": [sound] * len(labels), "label": labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, tmp_path / f"data/{split}-00000-of-00001.parquet")
    manifest = open_source(tmp_path)
    assert columns(manifest, "label", "split") == [(None, "test"), ("dog", "train"), ("cat", "train")]
    assert is_sound_only(manifest)


def test_an_archive_is_indexed_once_until_it_changes(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", {"a.mp4": b"x"})
    assert len(open_source(path)) == 1
    with monkeypatch.context() as patch:
        patch.setattr(archives, "_index_tar", None)
        assert len(open_source(path)) == 1
    assert len(open_source(write_tar(path, {"a.mp4": b"x", "b.mp4": b"x"}))) == 2


def test_a_tar_that_is_cut_short_gives_its_whole_files_and_a_warning_each_time(tmp_path, caplog):
    path = write_tar(tmp_path / "a.tar", {f"{key}.mp4": bytes(1000) for key in "abc"})
    os.truncate(path, 4000)
    for count in (1, 2):
        assert open_source(path).sources.to_pylist() == ["a.tar/a.mp4", "a.tar/b.mp4"]
        assert caplog.text.count("a.tar is damaged or cut short") == count


def test_a_sample_with_bad_text_costs_only_itself(tmp_path, caplog):
    path = write_tar(tmp_path / "a.tar", {"a.mp4": b"x", "a.json": b"{", "b.mp4": b"x"})
    assert open_source(path).sources.to_pylist() == ["a.tar/b.mp4"]
    assert "such as a.json" in caplog.text


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"\x1f\x8b" * 600), "is not an uncompressed tar file"),
        (lambda path: write_tar(path, {"a.npy": b"x"}), "lists no videos"),
    ],
)
def test_a_bad_tar_is_named(tmp_path, write, message):
    write(tmp_path / "a.tar")
    with pytest.raises(DataError, match=message):
        open_source(tmp_path)


def test_a_run_on_tars_equals_one_on_their_files_and_resumes_after_they_move(folder, tmp_path):
    members = {f"{video}.mkv": (folder / f"{video}.mkv").read_bytes() for video in range(5)}
    tars = write_tar(tmp_path / "tars/0.tar", members).parent
    (tmp_path / "m.csv").write_text("video\n" + "".join(f"{folder / name}\n" for name in members))
    fields = QUICK | {"workers": 0, "warmup_share": 0.0, "final_rate_share": 1.0}
    tvlt_fast.train("pretrain-tiny", tmp_path / "m.csv", tmp_path / "plain", steps=3, **fields)
    tvlt_fast.train("pretrain-tiny", tars, tmp_path / "run", steps=2, **fields)
    tvlt_fast.train("pretrain-tiny", tars.rename(tmp_path / "moved"), tmp_path / "run", steps=3, **fields)
    assert losses(tmp_path / "run") == losses(tmp_path / "plain")
    (row, *_) = tvlt_fast.embed(tmp_path / "run", tmp_path / "moved/0.tar", workers=0).rows
    assert row["file"] == "0.tar/0.mkv"
    assert prepare(open_source(tmp_path / "moved"), tmp_path / "shards", SETTINGS, workers=0).rows == 5
    assert open_source(tmp_path / "shards").sources.to_pylist() == [f"0.tar/{name}" for name in members]
