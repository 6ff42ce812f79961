"""Every word comes once and at its time, and a bad block costs only itself."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvlt_fast.errors import MediaError
from tvlt_fast.media.captions import Cue, beside, read_captions, read_cues

CUES = [Cue(1, 2, "one"), Cue(3, 4, "two"), Cue(5, 6, "three")]
VTT = "WEBVTT\n\n00:01.000 --> 00:02.000\none\n\n00:03.000 --> 00:04.000\ntwo\n\n00:05.000 --> 00:06.000\nthree\n"
SRT = "".join(f"{at}\n00:00:0{cue.start},000 --> 00:00:0{cue.end},000\n{cue.text}\n\n" for at, cue in enumerate(CUES))


def read(tmp_path, text):
    path = tmp_path / ("a.vtt" if text.startswith("WEBVTT") else "a.srt")
    path.write_text(text)
    return read_captions(str(path))


def srt_of(*cues):
    return "".join(
        f"{at}\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n\n" for at, (start, end, text) in enumerate(cues, 1)
    )


@pytest.mark.parametrize(
    "text",
    [
        VTT.replace(".000", ",000"),
        VTT.replace("\n\n", "\n"),
        VTT.replace("\n\n", "\n \n\n"),
        VTT.replace("WEBVTT\n", "WEBVTT - a\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE a --> b\n"),
        VTT.replace("\n00:03", "\nsecond\n00:03").replace("04.000", "04.000 line:0"),
        VTT + "\n" + VTT,
        SRT.replace("\n\n", "\n"),
        SRT.replace(",000", ".0").replace(" --> ", "-->"),
        SRT.replace("000\n", "000\n\n"),
        "\n\n".join(reversed(SRT.strip().split("\n\n"))),
    ],
)
def test_slips_that_leave_no_doubt_cost_nothing(tmp_path, text):
    assert read(tmp_path, text) == (CUES, None)


@pytest.mark.parametrize(
    ("text", "kept", "line"),
    [
        (VTT.replace("one\n", "one\n\nstray line\n"), "one two three", 6),
        (VTT.replace("03.000", "0x.000"), "one three", 6),
        (VTT.replace("03.000 -->", "03.000 ->").replace("\n\n", "\n"), "one three", 4),
        (VTT.replace("00:04.000", "00:02.000"), "one three", 6),
        (SRT.replace("00:00:03,000 --> ", ""), "one three", 5),
        (SRT.replace("00:00:04,000", "00:00:74,000"), "one three", 6),
    ],
)
def test_a_bad_block_costs_only_itself_and_is_reported(tmp_path, caplog, text, kept, line):
    cues, problem = read(tmp_path, text)
    assert " ".join(cue.text for cue in cues) == kept
    assert f"the block at line {line} " in problem
    (path,) = tmp_path.iterdir()
    assert read_cues(str(path)) == read_cues(str(path)) == cues
    assert caplog.messages == [f"{path}: {problem}"]


@settings(max_examples=200)
@given(st.integers(0, len(VTT)), st.text("0:.,->< \nab&{", max_size=8))
def test_a_typo_costs_no_cue_but_its_own(tmp_path_factory, at, typo):
    cues, _ = read(tmp_path_factory.mktemp("typo"), VTT[:at] + typo + VTT[at:])
    assert len(set(cues) & set(CUES)) >= 2


@pytest.mark.parametrize(
    ("cues", "words"),
    [
        ([(0, 0.99, "\na b"), (0.99, 1, "a b\n "), (1, 1.99, "a b\nc"), (1.99, 2, "c\n "), (2, 3, "c\nc")], "a b c c"),
        ([(0, 1, "a"), (1, 2, "a\nb"), (2, 3, "a\nb\nc"), (3, 4, "b\nc\nd")], "a b c d"),
        ([(0, 1, "a"), (1, 2, "a b"), (2, 3, "a b c"), (3, 4, "d"), (4, 5, "d e")], "a b c d e"),
        ([(0, 1, "No."), (1, 2, "No."), (2, 3, "No.")], "No. No. No."),
        ([(0, 1, "Go"), (1, 2, "Go away")], "Go Go away"),
        ([(0, 1, "a\nb"), (1, 2, "b\nc"), (2, 3, "d"), (3, 4, "e"), (4, 5, "f")], "a b b c d e f"),
    ],
    ids=["two lines", "three lines", "word by word", "a refrain", "chance", "a song"],
)
def test_rolling_captions_give_each_word_once_and_others_keep_their_repeats(tmp_path, cues, words):
    assert " ".join(cue.text for cue in read(tmp_path, srt_of(*cues)).cues) == words


def test_words_land_on_their_own_stamps(tmp_path):
    cues = [
        (0, 10, " \nslice<00:00:00.400><c> the</c><00:00:00.900><c> onion</c>"),
        (10, 10.01, "slice the onion\n "),
        (10.01, 20, "slice the onion\nwarm<00:00:12.000><c> some</c><00:00:16.000><c> good butter</c>"),
        (30, 40, "<00:00:31.000>ka<00:00:32.000>ra<00:00:33.000>oke <00:00:34.000>&amp; so"),
    ]
    found = [timed for cue in read(tmp_path, "WEBVTT\n\n" + srt_of(*cues)).cues for timed in cue.timed_words()]
    assert " ".join(word for _, word in found) == "slice the onion warm some good butter karaoke & so"
    assert [time for time, _ in found] == pytest.approx([0, 0.4, 0.9, 10.01, 12, 16, 18, 31, 34, 37])


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["a.b.en-US.vtt", "a.b.de.vtt"], "a.b.en-US.vtt"),
        (["a.b.SRT", "a.b.en.vtt"], "a.b.SRT"),
        (["a.b.en.srt", "a.b.en.vtt", "a.b.en-GB.vtt"], "a.b.en.vtt"),
        (["a.b.mp4.srt"], "a.b.mp4.srt"),
        (["a.b.pt_BR.srt", "a.b.pt_BR.vtt"], "a.b.pt_BR.vtt"),
        (["a.vtt", "a.b.part2.vtt", "a.bc.vtt"], None),
    ],
)
def test_captions_are_found_as_downloaders_name_them(tmp_path, names, chosen):
    for name in names:
        (tmp_path / name).touch()
    assert beside(str(tmp_path / "a.b.mp4")) == (chosen and str(tmp_path / chosen))


def test_a_choice_of_languages_is_left_to_the_user(tmp_path):
    for name in ("a.de.vtt", "a.fr.vtt"):
        (tmp_path / name).touch()
    with pytest.raises(MediaError, match=r"several languages \(a\.de\.vtt, a\.fr\.vtt\)"):
        beside(str(tmp_path / "a.mp4"))
