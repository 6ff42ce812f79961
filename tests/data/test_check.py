import json

import numpy as np
import PIL.Image
import pytest

from tests.media.support import cut_short, picture, write_video
from tests.media.test_sound import with_damaged_sound
from tests.train.support import cli


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_video(folder / "good.mp4")
    write_video(folder / "mute\x1b[2J.mp4", audio=None)
    write_video(folder / "sound.mp4", codec=None)
    cut_short(write_video(folder / "cut.mp4", seconds=20, muxer={"movflags": "faststart"}), 0.5)
    data = bytearray(write_video(folder / "damaged.mp4", seconds=20).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 20_000] = np.random.default_rng(0).bytes(20_000)
    (folder / "damaged.mp4").write_bytes(data)
    PIL.Image.fromarray(picture(1)).save(folder / "still.png")
    rows = "good.mp4,,", "absent.mp4,,", "mute\x1b[2J.mp4,,", "sound.mp4,,", "cut.mp4,,", "damaged.mp4,,"
    rows += "good.mp4,,9", "still.png,good.mp4,", "good.mp4,absent.wav,", "cut.mp4,,2"
    (folder / "m.csv").write_text("\n".join(["video,audio,end", *rows]))
    return folder / "m.csv"


@pytest.mark.parametrize("quick", [False, True])
def test_every_problem_is_listed_with_its_row_and_the_rest_is_summed(manifest, quick):
    report = json.loads(cli("check", manifest, "--json", *["--quick"] * quick, status=1).stdout)
    found = {each["row"]: (each["file"].rpartition("/")[2], each["problem"]) for each in report["problems"]}
    assert found == {
        3: ("absent.mp4", "unusable"),
        4: ("mute\x1b[2J.mp4", "without_sound"),
        5: ("sound.mp4", "without_picture"),
        6: ("cut.mp4", "cut_short"),
        8: ("good.mp4", "cut_short"),
        10: ("absent.wav", "unusable"),
    } | ({} if quick else {7: ("damaged.mp4", "unusable")})
    assert (report["rows"], report["usable"], report["images"]) == (10, 7 + quick, 1)
    assert 3600 * report["hours"] == pytest.approx(4 + 4 + 4 + 10 + 4 + 4 + 2 + 20 * quick, abs=1.5)


def test_the_table_gives_reasons_and_obeys_no_file_name(manifest):
    output = cli("check", manifest, "--quick", "--workers", 0, status=1).stdout
    assert "it has no video stream" in output
    assert "it ends at 4.00 s, before the row's end at 9 s" in output
    assert "\x1b" not in output


def test_a_caption_file_is_checked_too(manifest, tmp_path):
    (tmp_path / "m.csv").write_text(f"video,captions\n{manifest.parent}/good.mp4,absent.vtt\n")
    report = json.loads(cli("check", tmp_path / "m.csv", "--quick", "--json", status=1).stdout)
    assert (report["usable"], report["bad_captions"]) == (1, 1)
    assert report["problems"][0]["file"].endswith("absent.vtt")


def test_what_is_skipped_within_a_usable_row_is_listed(tmp_path):
    with_damaged_sound(write_video(tmp_path / "a.mp4"), 1, 1.04)
    (tmp_path / "a.vtt").write_text("WEBVTT\n\nstray\n\n00:00.000 --> 00:01.000\none\n")
    report = json.loads(cli("check", tmp_path, "--json", "--workers", 0).stdout)
    assert (report["usable"], report["partly_read"]) == (1, 1)
    assert [problem["reason"] for problem in report["problems"]] == [
        "0.02 s of its sound is damaged and left silent, first at 1.02 s",
        "the block at line 3 is not a cue and was skipped",
    ]


def test_good_data_passes(clips):
    assert json.loads(cli("check", clips, "--json", "--quick").stdout)["problems"] == []
