"""Each published layout, in miniature."""

import json

import pytest

from tests.media.support import write_video
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError
from tvlt_fast.media.captions import Cue
from tvlt_fast.tasks.supervised.vqa import soft_scores


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return open_source(folder)


def columns(manifest, *names):
    return [tuple(manifest.cell(row, name) for name in names) for row in range(len(manifest))]


def test_howto100m_and_yt_temporal(tmp_path):
    captions = {name: {"start": [0, 2.5], "end": [2.5, 4], "text": ["first", float("nan")]} for name in ("a", "absent")}
    manifest = lay_out(
        tmp_path, {"videos_ht/a.mp4": "", "videos_ht/b.webm": "", "videos_yt/c.mkv": "", "caption.json": captions}
    )
    assert columns(manifest, "video") == [("videos_ht/a.mp4",), ("videos_ht/b.webm",), ("videos_yt/c.mkv",)]
    assert [manifest.cues(row) for row in range(3)] == [[Cue(0, 2.5, "first"), Cue(2.5, 4, "")], None, None]


def test_msr_vtt_tests_on_jsfusions_list_and_never_trains_on_it(tmp_path):
    lists, captions = (
        "high-quality/structured-symlinks",
        [{"image_id": f"video{n // 2}", "caption": f"c{n}"} for n in range(6)],
    )
    files = {
        f"{lists}/train_list_miech.txt": "video0\r\nvideo1\r\n",
        f"{lists}/val_list_jsfusion.txt": "video1\nvideo2",
    }
    manifest = lay_out(tmp_path, files | {"annotation/MSR_VTT.json": {"annotations": captions}})
    assert columns(manifest, "video", "text", "split") == [
        (f"videos/all/video{n}.mp4", [f"c{2 * n}", f"c{2 * n + 1}"], "test" if n else "train") for n in range(3)
    ]


def test_youcook2(tmp_path):
    steps = [{"id": 0, "segment": [3, 9], "sentence": "chop"}, {"id": 1, "segment": [12, 20], "sentence": "fry"}]
    database = {
        "a": {"subset": "training", "annotations": steps},
        "b": {"subset": "validation", "annotations": steps[:1]},
    }
    listing = {"database": {name: entry | {"recipe_type": "101"} for name, entry in database.items()}}
    manifest = lay_out(tmp_path, {"youcookii_annotations_trainval.json": listing, "raw_videos/training/101/a.mkv": ""})
    assert columns(manifest, "video", "start", "end", "text", "split") == [
        ("raw_videos/training/101/a.mkv", 3, 9, "chop", "train"),
        ("raw_videos/training/101/a.mkv", 12, 20, "fry", "train"),
        ("raw_videos/validation/101/b.mp4", 3, 9, "chop", "val"),
    ]


def test_crosstask(tmp_path):
    files = {
        "tasks_primary.txt": "7\nMake tea\nurl\n2\nboil water,pour\n\n8\nFix it\nurl\n1\nglue\n\n",
        "videos/a_b.webm": "",
    }
    files |= {"videos.csv": "7,a_b,url\n8,c,url\n", "videos_val.csv": "8,c,url\n"}
    manifest = lay_out(
        tmp_path, files | {"annotations/7_a_b.csv": "2,1.5,3\n1,4,4\n", "annotations/8_c.csv": "1,0,2\n"}
    )
    assert columns(manifest, "video", "start", "end", "text", "split") == [
        ("videos/a_b.webm", 1.5, 3, "pour", "train"),
        ("videos/c.mp4", 0, 2, "glue", "val"),
    ]


def test_places_audio_captions(tmp_path):
    def listing(images, name):
        return {
            "image_base_path": images,
            "audio_base_path": "/nowhere",
            "data": [{"wav": f"wavs/{name}.wav", "image": f"b/{name}.jpg"}],
        }

    manifest = lay_out(
        tmp_path, {"train.json": listing("/nowhere", "x"), "val.json": listing("mine", "y"), "mine/b/y.jpg": ""}
    )
    assert columns(manifest, "video", "audio", "split") == [
        ("images/b/x.jpg", "wavs/x.wav", "train"),
        ("mine/b/y.jpg", "wavs/y.wav", "val"),
    ]


def test_cmu_mosei(tmp_path):
    files = {f"labels/label_file_{split}.csv": "FileName,sentiment_score\n-a_1,-0.33\n" for split in ("train", "valid")}
    files |= {"labels_emotion/label_file_train.csv": ",FileName,sentiment_score,surprise,fear\n0,-a_1,9,1,0\n"}
    manifest = lay_out(tmp_path, files | {"train/audio_wav/-a_1.wav": "", "valid/audio/-a_1.wav": ""})
    assert columns(manifest, "video", "audio", "sentiment_score", "surprise", "fear", "split") == [
        ("train/video/-a_1.mp4", "train/audio_wav/-a_1.wav", "-0.33", "1", "0", "train"),
        ("valid/video/-a_1.mp4", "valid/audio/-a_1.wav", "-0.33", None, None, "val"),
    ]


def test_vqa_as_the_authors_lay_it_out(tmp_path):
    train = {
        "img_id": "COCO_val2014_000000000009",
        "question_id": 9001,
        "label": {"yes": 1, "no": 0.3},
        "sent": "Is it?",
    }
    manifest = lay_out(
        tmp_path, {"train.jsonl": train, "test.jsonl": {"img_id": "x", "question_id": 7}, "audios/7.mp3": ""}
    )
    assert columns(manifest, "video", "audio", "question", "split") == [
        ("val2014/COCO_val2014_000000000009.jpg", "audios/9001.mp3", "Is it?", "train"),
        ("test2015/x.jpg", "audios/7.mp3", None, "test"),
    ]
    assert soft_scores(manifest.cells(0)) == {"yes": 1, "no": 0.3}


@pytest.mark.parametrize("version", ["", "v2_"])
def test_vqa_as_published(tmp_path, version):
    questions = {"questions": [{"image_id": 42, "question_id": 420, "question": "How many?"}]}
    answers = {"annotations": [{"question_id": 420, "answers": [{"answer": "two"}] * 8 + [{"answer": "3"}] * 2}]}
    files = {f"{version}OpenEnded_mscoco_{part}_questions.json": questions for part in ("train2014", "test-dev2015")}
    manifest = lay_out(tmp_path, files | {f"{version}mscoco_train2014_annotations.json": answers})
    assert columns(manifest, "video", "question_id", "split") == [
        ("train2014/COCO_train2014_000000000042.jpg", 420, "train"),
        ("test2015/COCO_test2015_000000000042.jpg", 420, "test"),
    ]
    assert soft_scores(manifest.cells(0)) == pytest.approx({"2": 1, "3": 0.6})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/air drumming/a.mp4", "val/yoga/deep/b.mp4"], [("air drumming", "train"), ("yoga", "val")]),
        (["test/a.mp4", "yoga/b.mp4", "z.mp4"], [("test", None), ("yoga", None), (None, None)]),
        (["cat/a.jpg", "dog/b.PNG"], [("cat", None), ("dog", None)]),
        (["cat/a.gif", "dog/b.heic"], [("cat", None), ("dog", None)]),
        (["cat/a.mp4", "cat/a.gif", "cat/a.jpg", "dog/b.gif"], [("cat", None), ("dog", None)]),
        (["bus/a.mp4", "train/b.mp4"], [("bus", None), ("train", None)]),
        (["bus/day/a.mp4", "train/day/b.mp4", "train/night/c.mp4"], [("bus", None), ("train", None), ("train", None)]),
        (["Test_256/cat/a.mp4", "training set/cat/b.mp4"], [("cat", "test"), ("cat", "train")]),
        (["test/cat/a.mp4", "val/dog/b.mp4"], [("cat", "test"), ("dog", "val")]),
        (["unzipped/test/cat/a.mp4", "unzipped/train/dog/b.mp4"], [("cat", "test"), ("dog", "train")]),
        (["a/1.mp4", "a/2.mp4", "b/test/3.mp4", "b/train/4.mp4"], [("a", None)] * 2 + [("b", None)] * 2),
        (["cat/test/a.mp4", "dog/train/b.mp4"], [("cat", "test"), ("dog", "train")]),
    ],
)
def test_a_folder_for_each_class(tmp_path, files, expected):
    assert columns(lay_out(tmp_path, dict.fromkeys(files, "")), "label", "split") == expected


@pytest.mark.parametrize("stray", ["intro.mp4", "extra/x.mp4", "old/cat/x.mp4"])
def test_a_stray_beside_the_splits_is_named_and_left_out(tmp_path, caplog, stray):
    manifest = lay_out(tmp_path, dict.fromkeys(["train/cat/a.mp4", "train/dog/b.mp4", "test/cat/c.mp4", stray], ""))
    assert columns(manifest, "label", "split") == [("cat", "test"), ("cat", "train"), ("dog", "train")]
    assert f"1 files, such as {stray}" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "splits"),
    [
        ("train_rgb", "val_rgb", ["train", "val"]),
        ("k400-Train", "k400-test", ["train", "test"]),
        ("train", "eval", ["train", "test"]),
        ("train_station", "test_tube", [None, None]),
    ],
)
def test_splits_under_other_names_do_not_become_classes(tmp_path, first, second, splits):
    manifest = lay_out(tmp_path, dict.fromkeys([f"{first}/cat/a.mp4", f"{second}/dog/b.mp4"], ""))
    rows = {row["label"]: row.get("split") for row in manifest.all_cells()}
    assert rows == dict(zip(("cat", "dog") if splits[0] else (first, second), splits, strict=True))


def test_a_stray_beside_a_lone_train_folder_does_not_make_it_a_class(tmp_path):
    manifest = lay_out(tmp_path, dict.fromkeys(["train/cat/a.mp4", "train/dog/b.mp4", "intro.mp4"], ""))
    assert columns(manifest, "label", "split") == [("cat", "train"), ("dog", "train")]


KINETICS = "label,youtube_id,time_start,time_end,split\n"


@pytest.mark.parametrize("tables", ["", "annotations/"])
def test_kinetics_as_it_is_downloaded(tmp_path, caplog, tables):
    files = {
        f"{tables}train.csv": KINETICS + "rowing,-a_1,10,20,train\nbaking,b,5,15,train\nyoga,gone,0,10,train\n",
        f"{tables}val.csv": KINETICS + "rowing,c,0,10,val\n",
        f"{tables}test.csv": "youtube_id,time_start,time_end,split\nd,1,11,test\n",
    }
    videos = ["train/-a_1_000010_000020", "train/b_000005_000015", "replacement/b_000005_000015", "train/other"]
    videos += ["val/c_000000_000010", "test/d_000001_000011"]
    manifest = lay_out(tmp_path, files | {f"{name}.mp4": "" for name in videos})
    assert columns(manifest, "video", "label", "split", "start") == [
        ("replacement/b_000005_000015.mp4", "baking", "train", None),
        ("test/d_000001_000011.mp4", None, "test", None),
        ("train/-a_1_000010_000020.mp4", "rowing", "train", None),
        ("val/c_000000_000010.mp4", "rowing", "val", None),
    ]
    assert "train/other.mp4" in caplog.text
    assert columns(open_source(tmp_path / f"{tables}val.csv"), "video") == [("val/c_000000_000010.mp4",)]


def test_kinetics_that_is_sorted_into_classes_reads_as_its_folders(tmp_path):
    videos = dict.fromkeys(["train/air_drumming/a_000000_000010.mp4", "train/yoga/b.mp4", "val/yoga/c.mp4"], "")
    plain = lay_out(tmp_path, videos).table
    assert lay_out(tmp_path, {"train.csv": KINETICS + "air drumming,a,0,10,train\n"}).table == plain


@pytest.mark.parametrize(("seconds", "times"), [(1, (None, None)), (6, (4, 5))], ids=["cut", "whole"])
def test_kinetics_files_named_by_id_alone_are_cut_only_if_they_are_whole(tmp_path, seconds, times):
    write_video(tmp_path / "a.mp4", seconds, audio=None)
    assert columns(lay_out(tmp_path, {"train.csv": KINETICS + "yoga,a,4,5,train\n"}), "start", "end") == [times]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"annotation/MSR_VTT.json": {"annotations": []}}, "looks like MSR-VTT, .*train_list_miech.txt"),
        ({"youcookii_annotations_trainval.json": "{"}, "looks like YouCook2, .*trainval.json: Expecting"),
        ({"youcookii_annotations_trainval.json": {"database": {"a": {}}}}, "an entry has no 'subset'"),
        ({"labels/label_file_train.csv": "name,score\na,1\n"}, "has no column named filename"),
    ],
)
def test_a_broken_layout_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        lay_out(tmp_path, files)


def test_ucf_101(tmp_path):
    names = ["Punch/v_Punch_g08_c01.avi", "YoYo/v_YoYo_g25_c04.avi", "YoYo/v_YoYo_g01_c01.avi"]
    files = {"ucfTrainTestlist/trainlist01.txt": f"{names[0]} 71\r\n{names[1]} 101\r\n"}
    files |= {"ucfTrainTestlist/testlist01.txt": f"{names[2]}\r\n"} | {f"UCF-101/{name}": "" for name in names}
    assert columns(lay_out(tmp_path, files), "video", "label", "split") == [
        (f"UCF-101/{name}", name.partition("/")[0], split)
        for name, split in zip(names, ["train", "train", "test"], strict=True)
    ]


@pytest.mark.parametrize(
    ("table", "text", "clip"),
    [
        (
            "meta/esc50.csv",
            "filename,fold,target,category,esc10,src_file,take\n7-A.wav,5,0,dog,True,7,A",
            "audio/7-A.wav",
        ),
        (
            "metadata/UrbanSound8K.csv",
            "slice_file_name,fsID,start,end,salience,fold,classID,class\n7-3.wav,7,58.5,62.5,1,5,3,dog",
            "audio/fold5/7-3.wav",
        ),
    ],
)
def test_esc_50_and_urbansound8k(tmp_path, table, text, clip):
    manifest = lay_out(tmp_path, {table: text, clip: ""})
    assert columns(manifest, "video", "label", "fold", "group", "start", "end") == [(clip, "dog", "5", "7", None, None)]


def test_speech_commands(tmp_path):
    names = ["go/0a_nohash_0.wav", "go/1b_nohash_0.wav", "no/2c_nohash_1.wav"]
    files = {"validation_list.txt": names[1], "testing_list.txt": names[2], "_background_noise_/pink.wav": ""}
    assert columns(lay_out(tmp_path, files | dict.fromkeys(names, "")), "label", "speaker", "split") == [
        ("go", "0a", "train"),
        ("go", "1b", "val"),
        ("no", "2c", "test"),
    ]


@pytest.mark.parametrize("name", ["Y{}.wav", "{}_30000_40000.flac", "{}_000030.mp4"])
def test_audioset(tmp_path, name):
    heading = "# Segments csv\n# num_ytids=2\n# YTID, start_seconds, end_seconds, positive_labels\n"
    files = {
        "class_labels_indices.csv": 'index,mid,display_name\n0,/m/a,"Speech"\n1,/m/b,"Bee, wasp"\n',
        "balanced_train_segments.csv": heading + '--a_0000001, 30.000, 40.000, "/m/a,/m/b"\ngone0000000, 0, 10, "/m/a"',
        "eval_segments.csv": heading + 'Yb000000002, 30.000, 40.000, "/m/b"\n',
    }
    files |= {f"clips/{name.format(video)}": "" for video in ("--a_0000001", "Yb000000002")}
    assert columns(lay_out(tmp_path, files), "label", "split", "start") == [
        (["Speech", "Bee, wasp"], "train", None),
        (["Bee, wasp"], "test", None),
    ]


def test_vggsound_cuts_only_whole_videos(tmp_path):
    table = 'a0000000001,1,"race car, racing",train\na0000000001,30,wind,train\nb0000000002,3,rain,test\n'
    write_video(tmp_path / "b0000000002.mp4", 14, 1, audio=None)
    manifest = lay_out(tmp_path, {"vggsound.csv": table, "a0000000001_000001.mp4": "", "a0000000001_000030.mp4": ""})
    assert columns(manifest, "label", "split", "start", "end") == [
        ("race car, racing", "train", None, None),
        ("wind", "train", None, None),
        ("rain", "test", 3, 13),
    ]
