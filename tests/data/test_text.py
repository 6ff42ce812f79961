"""Captions, and the bridges between text and speech."""

import json

import PIL.Image
import pytest

from tests.data.support import SETTINGS, batches
from tests.media.support import numbers_of, picture, write_video
from tests.train.support import cli
from tvlt_fast.batch import ClipSettings, Needs
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import MediaError
from tvlt_fast.media.captions import Cue, read_cues

TEXT = Needs(text_columns=("text",), text_required=True)
CUES = [Cue(0, 2, "one two"), Cue(2, 4, "thrée & four < 5")]
SRT = "1\n00:00:00,000 --> 00:00:02,000\n<i>one</i>\ntwo\n\n2\n00:00:02,000 --> 00:00:04,000\n{\\an8}thrée & four < 5\n"
VTT = "WEBVTT\n\nNOTE x\n\nid\n00:00.000 --> 00:02.000 align:start\n<v A>one two\n\n"
VTT += "00:02.000 --> 00:04.000\nthrée &amp; four &lt; 5\n"


@pytest.mark.parametrize(("suffix", "text"), [("srt", SRT), ("VTT", VTT)], ids=["srt", "vtt"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_caption_files_as_people_save_them(tmp_path, suffix, text, encoding, newline):
    (tmp_path / f"a.{suffix}").write_text(text, encoding, newline=newline)
    assert read_cues(str(tmp_path / f"a.{suffix}")) == CUES


def test_rolling_captions_give_each_line_once_and_bad_files_are_named(tmp_path):
    cues = "one<00:00:01.000><c> two</c>", "one two", "one two\nthree<00:00:02.500><c> four</c>"
    (path := tmp_path / "a.vtt").write_text(
        "WEBVTT\n" + "".join(f"\n00:0{at}.000 --> 00:0{at + 1}.000\n{cue}\n" for at, cue in enumerate(cues))
    )
    assert [cue.text for cue in read_cues(str(path))] == ["one two", "three four"]
    for text, encoding, reason in (
        (SRT, "latin-1", "not UTF-8"),
        (SRT, "utf-16", "not UTF-8"),
        ("404", "ascii", "no cue"),
    ):
        (path := tmp_path / "a.srt").write_text(text, encoding)
        with pytest.raises(MediaError, match=reason):
            read_cues(str(path))


@pytest.mark.parametrize("prepared", [False, True])
def test_a_clip_gets_the_words_in_its_window_from_any_kind_of_captions(tmp_path, prepared):
    for name in "abcde":
        write_video(tmp_path / f"{name}.mp4", audio=None)
    (tmp_path / "a.en.vtt").write_text(VTT)
    (tmp_path / "other.srt").write_text(SRT)
    (tmp_path / "1.csv").write_text(
        "video,captions,text,start\na.mp4,,,0.8\nb.mp4,other.srt,,0.8\nc.mp4,,v w x y z,\nd.mp4,,,\n"
    )
    (tmp_path / "2.jsonl").write_text(
        json.dumps({"video": "e.mp4", "start": 0.8, "captions": [cue._asdict() for cue in CUES]})
    )
    found, skipped = [], []
    for name, rows in ("1.csv", 4), ("2.jsonl", 1):
        source = tmp_path / name
        if prepared:
            prepare(open_source(source), source := tmp_path / name[0], ClipSettings(10, 44_100), 0)
        (batch,) = batches(source, rows, settings=SETTINGS, needs=TEXT, training=False, shuffled=False)
        found += [(clip.text, clip.words_by_part(2)) for clip in batch.clips]
        skipped += [reason for _, reason in batch.skipped]
    timed = "thrée &", [["thrée"], ["&"]]
    assert found == [timed, timed, ("v w x y z", [[], ["x"]]), timed]
    assert skipped == ["it has no captions, and its row no text"]


def test_word_timings_reach_a_clip_through_shards(tmp_path):
    write_video(tmp_path / "a.mp4", audio=None)
    (tmp_path / "a.vtt").write_text("WEBVTT\n\n00:00.500 --> 00:09.000\none<00:01.200> two<00:01.700> three\n")
    (tmp_path / "m.csv").write_text("video,start,end\na.mp4,1,2\n")
    prepare(open_source(tmp_path / "m.csv"), tmp_path / "out", SETTINGS, 0)
    for source in ("m.csv", "out"):
        (batch,) = batches(tmp_path / source, 1, needs=TEXT, training=False)
        assert batch.clips[0].words == ((pytest.approx(0.2), "two"), (pytest.approx(0.7), "three"))


def test_frames_may_be_letterboxed_and_taken_from_the_middle(tmp_path):
    write_video(tmp_path / "a.mp4", size=(96, 96))
    settings = ClipSettings(2, 176_400, frame_width=320, letterbox=True, middle_frames=True, sample_rate=8000)
    (batch,) = batches(tmp_path, 1, settings=settings)
    assert numbers_of(batch.video[0]) == [10, 30]
    assert not batch.video[..., 224:].any()
    assert batch.waveforms.shape == (1, 32_000)


def test_a_question_is_spoken_and_heard_again(tmp_path):
    pytest.importorskip("piper", reason="piper-tts is not installed")
    PIL.Image.fromarray(picture(9)).save(tmp_path / "still.png")
    (tmp_path / "m.csv").write_text(
        "image,question,answer\nstill.png,What is the man holding in his hand?,red\nstill.png,,none\n"
    )
    arguments = "prepare", tmp_path / "m.csv", "--out", tmp_path / "out", "--workers", 1
    try:
        said = cli(*arguments, "--speak", "--transcribe", "openai/whisper-tiny")
    except AssertionError as error:
        if "cannot be loaded" not in str(error):
            raise
        pytest.skip("the voice or Whisper cannot be downloaded")
    assert "its row has no text to speak" in said.stderr
    (batch,) = batches(tmp_path / "out", 1, settings=ClipSettings(), needs=Needs(text_columns=("question", "text")))
    assert len({"what", "man", "holding", "his"} & set(batch.clips[0].text.lower().split())) >= 3
    assert "question" not in batch.clips[0].cells
    assert 1 < batch.clips[0].samples / 44_100 < 5
    assert batch.frame_counts[0] == 1
