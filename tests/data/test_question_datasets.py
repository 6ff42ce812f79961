"""VCR and TVQA in miniature, with the painted boxes and folders of frames that they need."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest

from tests.media.support import numbers_of, picture, sweep, write_video
from tests.tasks.support import as_json, train, write_manifest
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading.dataset import ClipDataset
from tvlt_fast.data.loading.decoders import DaliCodecs
from tvlt_fast.data.loading.row_decoder import open_row
from tvlt_fast.data.loading.survey import survey
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError, MediaError
from tvlt_fast.media import dali
from tvlt_fast.media.picture import SQUARE, Canvas
from tvlt_fast.media.regions import colour_of
from tvlt_fast.media.segment import OpenSegment, Segment
from tvlt_fast.tasks.siblings.choice import ChoiceLabels

GREY = 128
BOXES = [[20, 20, 100, 100, 0.9], [120, 20, 200, 100, 0.9], [220, 20, 300, 100, 0.9], [20, 120, 100, 150, 0.8]]


def write_lines(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def write_frames(folder, numbers, name="{:05}.jpg"):
    folder.mkdir(parents=True)
    for number in numbers:
        PIL.Image.fromarray(picture(number, 64, 48)).save(folder / name.format(number), quality=95)
    return str(folder)


@pytest.fixture
def vcr(tmp_path):
    folder = tmp_path / "vcr"
    (folder / "vcr1images/film").mkdir(parents=True)
    for split in ("train", "val", "test"):
        PIL.Image.new("RGB", (320, 160), (GREY,) * 3).save(folder / f"vcr1images/film/{split}@0.jpg")
        described = {"boxes": BOXES, "segms": [], "width": 320, "height": 160}
        (folder / f"vcr1images/film/{split}@0.json").write_text(json.dumps(described))
        entry = {
            "img_id": f"{split}-0",
            "img_fn": f"film/{split}@0.jpg",
            "metadata_fn": f"film/{split}@0.json",
            "objects": ["person", "person", "person", "car"],
            "question": ["Why", "isn", "'", "t", [1], "driving", "?"],
            "answer_choices": [["No", ",", "never", "."], [[0, 1], "do", "n't", "drive", "."], ["2"], ["0"]],
            "rationale_choices": [["It", "'s", "late"], ["Rain"], ["Snow"], [[3], "is", "broken", "."]],
        }
        labels = {} if split == "test" else {"answer_label": 1, "rationale_label": 3}
        write_lines(folder / f"{split}.jsonl", [entry | labels | {"annot_id": f"{split}-{n}"} for n in range(2)])
    return folder


@pytest.fixture(scope="module")
def tvqa(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tvqa")
    (folder / "tvqa_subtitles").mkdir()
    (folder / "tvqa_frames/audios/met/met_audios").mkdir(parents=True)
    splits = {"train": (60, ["25.1-34.9", "1.0-3.0", "55-70", "NaN-NaN"]), "val": (4, ["1-2", "0-4"])}
    for split, (seconds, moments) in splits.items():
        name = f"met_{split}_clip_00"
        write_frames(folder / "tvqa_frames/frames_hq/met_frames" / name, range(1, 3 * seconds + 1))
        sound = folder / f"tvqa_frames/audios/met/met_audios/{name}.mp3"
        # Below 32 kHz, PyAV 19's FFmpeg writes a wrong encoder delay into the header.
        write_video(sound, seconds, codec=None, audio="libmp3lame", sample_rate=32_000)
        subtitles = "1\n00:00:01,000 --> 00:00:02,000\n(Ted:) Early\n\n2\n00:00:30,000 --> 00:00:31,000\nLater on\n"
        (folder / f"tvqa_subtitles/{name}.srt").write_text(subtitles)
        entry = {"q": "How many? ", "vid_name": name, "answer_idx": 1} | {f"a{n}": f"{4 - n} " for n in range(5)}
        entries = [entry | {"ts": moment, "qid": number} for number, moment in enumerate(moments)]
        write_lines(folder / f"tvqa_qa_release/tvqa_{split}.jsonl", entries)
    return folder


def test_vcr_asks_for_the_answer_and_then_its_rationale(vcr):
    manifest = open_source(vcr)
    assert manifest.table["split"].to_pylist() == ["train"] * 4 + ["val"] * 4
    answer, rationale = manifest.cells(0), manifest.cells(1)
    assert answer["question"] == "Why isn't Person 2 driving?"
    assert answer["choices"] == ["No, never.", "Person 1 and Person 2 don't drive.", "2", "0"]
    assert rationale["question"] == "Why isn't Person 2 driving? answer: Person 1 and Person 2 don't drive."
    assert rationale["choices"] == ["It's late", "Rain", "Snow", "the car is broken."]
    found = [(row["question_id"], row["kind"], int(ChoiceLabels().target(row))) for row in (answer, rationale)]
    assert found == [("train-0", "answer", 1), ("train-0", "rationale", 3)]


@pytest.mark.parametrize(("canvas", "left"), [(Canvas(96, 160, letterbox=True), 0), (Canvas(80, 144), 8)])
def test_vcr_paints_what_is_named_and_nothing_else(vcr, canvas, left):
    with open_row(open_source(vcr), 0) as segment:
        (frame,) = segment.frames([0.0], canvas)
    shown = frame.transpose(1, 2, 0).astype(int)  # at half the size
    for name, line, column in (("Person 1", 30, 10), ("Person 2", 30, 60), ("the car", 67, 10)):
        colour = np.array(colour_of(name))
        assert shown[line, column - left].tolist() == colour.tolist()
        assert shown[line, column - left + 20] == pytest.approx(GREY + (colour - GREY) / 8, abs=2)
    assert np.abs(shown[:80, 102 - left :] - GREY).max() <= 1  # nobody speaks of the third person


def test_shards_keep_the_paint_and_get_no_second_coat(vcr, tmp_path):
    fields = {"frame_height": 80, "frame_width": 160}
    prepare(open_source(vcr), tmp_path / "shards", ClipSettings(**fields), workers=0)
    direct, stored = (ClipDataset(source, training=False, **fields)[0].clip for source in (vcr, tmp_path / "shards"))
    inside = np.s_[0, :, 20:40, 20:40]
    assert np.abs(direct.frames[inside].astype(int) - GREY).max() > 5
    assert np.abs(stored.frames[inside].astype(int) - direct.frames[inside]).mean() < 2


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        ("{", "must be JSON"),
        ({"boxes": BOXES}, "must be JSON with width"),
        ({"boxes": BOXES[:2], "width": 320, "height": 160}, "has 2 boxes, and its row names 4"),
        ({"boxes": [[9, 9, 1, 1]] * 4, "width": 320, "height": 160}, "box of Person 1 is not left, top"),
    ],
)
def test_bad_boxes_make_their_row_unreadable(vcr, content, reason):
    path = vcr / "vcr1images/film/train@0.json"
    path.unlink()
    if content:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(MediaError, match=reason):
        open_row(open_source(vcr), 0)


def test_a_download_that_is_not_whole_says_what_it_lacks(vcr, tmp_path):
    with (vcr / "val.jsonl").open("a") as file:
        file.write('{"objects": ["per')
    with pytest.raises(DataError, match=r"looks like VCR.*val\.jsonl, line 3"):
        open_source(vcr)
    shutil.rmtree(vcr / "vcr1images")
    with pytest.raises(DataError, match=r"looks like VCR.*no folder vcr1images"):
        open_source(vcr)
    write_lines(tmp_path / "tvqa/tvqa_val.jsonl", [{}])
    with pytest.raises(DataError, match=r"looks like TVQA.*no folder frames_hq"):
        open_source(tmp_path / "tvqa")


def test_tvqa_windows_lie_around_the_moment_and_within_the_clip(tvqa):
    manifest = open_source(tvqa)
    spans = [(round(3 * row["start"]), round(3 * row["end"])) for row in manifest.table.to_pylist()]
    assert spans == [(41, 139), (0, 98), (82, 180), (41, 139), (0, 12), (0, 12)]
    places = ["35 to 65", "3 to 9", "85 to 100", "0 to 100", "25 to 50", "0 to 100"]
    assert manifest.table["question"].to_pylist() == [f"{place}: How many?" for place in places]
    assert ChoiceLabels().target(manifest.cells(0)) == 1
    findings = survey(manifest.select(np.arange(6) >= 4), 0, decode=True, captions=True)
    assert [(found.error, found.shortfall, found.caption_error) for found in findings] == [(None, None, None)] * 2


def test_tvqa_frames_sound_and_subtitles_share_one_clock(tvqa):
    fields = {"num_frames": 7, "window_samples": 1_442_070, "middle_frames": True, "sample_rate": 16_000}
    clip = ClipDataset(tvqa, "train", training=False, text=True, **fields)[0].clip
    assert numbers_of(clip.frames) == list(range(49, 140, 14))
    assert clip.info.text == "Later on"
    expected = sweep(41 / 3 + np.arange(16_000) / 16_000)
    assert np.corrcoef(clip.waveform[:16_000], expected)[0, 1] > 0.9


def test_a_folder_of_frames_can_be_prepared(tvqa, tmp_path):
    manifest = open_source(tvqa).select(np.arange(6) == 5)
    fields = {"num_frames": 4, "window_samples": 4 * 44_100}
    prepare(manifest, tmp_path / "shards", ClipSettings(**fields), workers=0)
    assert numbers_of(ClipDataset(tmp_path / "shards", training=False, **fields)[0].clip.frames) == [1, 4, 7, 10]


@pytest.mark.parametrize("seed", range(3))
def test_a_folder_shows_the_last_frame_that_is_due(tmp_path, seed):
    random = np.random.default_rng(seed)
    numbers = np.sort(random.choice(30, 12, replace=False))
    folder = write_frames(tmp_path / "take 2", numbers, "cam1_{}.PNG")
    for name in ("._cam1_5.PNG", "Thumbs.db", "cover.jpg"):
        (tmp_path / "take 2" / name).write_text("junk")
    ticks = np.sort(random.integers(0, 2 * np.ptp(numbers) + 2, 10))  # two a frame
    with OpenSegment(Segment(folder, frame_rate=2.5)) as segment:
        assert segment.end == pytest.approx((np.ptp(numbers) + 1) / 2.5)
        shown = numbers_of(segment.frames((ticks / 5).tolist()))
    assert shown == [numbers[numbers <= numbers[0] + tick // 2].max() for tick in ticks]


def test_bad_folders_of_frames_say_why(tmp_path):
    folder = write_frames(tmp_path / "clip", [1, 2])
    (tmp_path / "clip/00002.jpg").write_bytes(b"")
    with OpenSegment(Segment(folder, frame_rate=1)) as segment, pytest.raises(MediaError, match=r"00002\.jpg.*empty"):
        segment.frames([1.0])
    with pytest.raises(MediaError, match=r"ends at 2\.00 s"):
        OpenSegment(Segment(folder, start=5, frame_rate=1))
    (tmp_path / "clip/1.png").touch()
    for path, reason in ((folder, "both frame 1"), (tmp_path, "no numbered"), (tmp_path / "absent", "No such")):
        with pytest.raises(MediaError, match=reason):
            OpenSegment(Segment(str(path), frame_rate=1))


def test_a_manifest_takes_folders_and_boxes_too(tmp_path):
    write_frames(tmp_path / "clip", [1, 2, 3])
    write_video(tmp_path / "a.mp4", 1, audio=None)
    (tmp_path / "boxes.json").write_text(json.dumps({"boxes": BOXES, "width": 320, "height": 160}))
    painted = {"video": "a.mp4", "boxes_file": "boxes.json", "drawn_boxes": ["", "a dog"]}
    manifest = open_source(write_manifest(tmp_path / "m.csv", [{"video": "clip", "folder_frame_rate": "1,5"}, painted]))
    with open_row(manifest, 0) as frames, open_row(manifest, 1) as video:
        assert frames.end == 2
        assert [region.name for region in video.regions] == ["a dog"]
        for segment, reason in ((frames, "images"), (video, "paint")):
            with pytest.raises(dali.Unfit, match=reason):
                DaliCodecs(("h264", "mjpeg")).pack(segment, [0.0], SQUARE)
    for rate in ("0", "-3", "fast"):
        with pytest.raises(DataError, match=r"folder_frame_rate .* must be a number"):
            open_source(write_manifest(tmp_path / "m.csv", [{"video": "clip", "folder_frame_rate": rate}]))
    with pytest.raises(DataError, match="give both"):
        open_source(write_manifest(tmp_path / "m.csv", [{"video": "a.mp4", "boxes_file": "boxes.json"}]))


@pytest.mark.parametrize("recipe", ["merlot-choice-tiny", "reserve-choice-tiny"])
def test_vcr_trains_and_gets_its_three_scores(vcr, tmp_path, recipe):
    run = train(recipe, vcr, tmp_path / "run", steps=1, batch=2, evidence="frames")
    scores = as_json("eval", run, "--data", vcr)
    assert scores["scored"] == 4
    assert scores["q_to_ar"] == scores["q_to_a"] * scores["qa_to_r"]


@pytest.mark.parametrize(("recipe", "evidence"), [("merlot-choice-tiny", "subtitles"), ("reserve-choice-tiny", "both")])
def test_tvqa_trains_and_is_scored(tvqa, tmp_path, recipe, evidence):
    run = train(recipe, tvqa, tmp_path / "run", steps=1, batch=2, evidence=evidence)
    scores = as_json("eval", run, "--data", tvqa)
    assert scores["scored"] == 2
    assert 0 < scores["loss"] < 10
    assert "q_to_a" not in scores
