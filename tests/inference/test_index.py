"""`index`, and `search` in one."""

import json
import os
import shutil
import signal

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

import tvlt_fast
from examples.timeline import write_recording
from tests.inference.support import EVENT, HERE, WINDOW
from tests.media.support import write_video
from tests.tasks.support import as_json, rows_of, train, write_manifest
from tests.test_overwriting import assert_refused
from tests.train.support import Forked, cli, finish, flags, on_two_ranks
from tvlt_fast import TvltError
from tvlt_fast.inference.library import build, changes, store
from tvlt_fast.media.container import Container
from tvlt_kernels import log_mel


@pytest.fixture
def videos(clips, tmp_path):
    """Six, in two folders. Number n has colour n % 4."""
    for number in range(6):
        folder = tmp_path / "videos" / "ab"[number // 3]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(clips.with_name(f"{number:03}.mp4"), folder)
    return tmp_path / "videos"


@pytest.fixture(scope="module")
def whistle(clips):
    """A red clip that is in no library."""
    return clips.with_name("028.mp4")


@pytest.fixture(scope="module")
def library(aligned, clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "videos").mkdir()
    write_recording(clips.parent, folder / "videos/late.mp4", [1, 5, 2, 6, 3, 7] * 2 + [4, 12, 20])
    write_recording(clips.parent, folder / "videos/never.mp4", [6, 2, 5, 1, 7, 3])
    tvlt_fast.index(aligned, folder / "videos", folder / "index", stride=0.5, **HERE)
    return folder / "index"


def counts(run, data, out, *options, status=0):
    done = as_json("index", run, "--data", data, "--out", out, *options, status=status)
    return {name: count for name, count in done.items() if count and name != "windows"}


def contents(folder):
    """Each window's vectors, as another tool would read them."""
    found = {}
    for part in json.loads((folder / "index.json").read_text())["parts"]:
        table = pq.read_table(folder / f"parts/{part['name']}.parquet").to_pylist()
        tensors = safetensors.numpy.load_file(folder / f"parts/{part['name']}.safetensors")
        for row, video, sound in zip(table, tensors["video"], tensors["sound"], strict=True):
            assert (row["video"], row["start"], row["end"]) not in found
            found[row["video"], row["start"], row["end"]] = np.stack([video, sound])
    return found


def assert_as_if_new(run, videos, folder):
    tvlt_fast.index(run, videos, folder.with_name("anew"), **HERE)
    got, expected = contents(folder), contents(folder.with_name("anew"))
    assert got.keys() == expected.keys()
    np.testing.assert_allclose([got[window] for window in expected], list(expected.values()), atol=1e-3)
    assert len(list(folder.glob("parts/*"))) == 2


def test_the_index_holds_the_models_own_vectors(aligned, library):
    model = tvlt_fast.Tvlt.from_pretrained(aligned)
    stored = contents(library)
    assert len(stored) == 29 + 11
    for (name, start, end), vectors in list(stored.items())[::13]:
        clip = tvlt_fast.load_clip(library.with_name("videos") / name, start, end, 1)
        expected = torch.cat([model.project(clip.frames[None]), model.project(mel=log_mel(clip.waveform[None])[0])])
        np.testing.assert_allclose(vectors, expected.detach(), atol=0.02)


def test_a_sound_finds_a_planted_event_and_no_video_is_opened(aligned, library, whistle, monkeypatch):
    opened = []
    original = Container.__init__
    monkeypatch.setattr(
        Container, "__init__", lambda *given, **more: opened.append(given[1]) or original(*given, **more)
    )
    arguments = "search", aligned, "--query", whistle, "--data", library, "--rerank", 0
    moments = as_json(*arguments, "--top", 4)
    assert set(map(str, opened)) == {str(whistle)}
    assert moments[0]["file"] == "late.mp4"
    assert EVENT[0] <= moments[0]["start"] < moments[0]["end"] <= EVENT[1]
    assert [moment["score"] for moment in moments] == sorted((moment["score"] for moment in moments), reverse=True)
    assert [moment["file"] for moment in as_json(*arguments, "--per-file", 1)] == ["late.mp4", "never.mp4"]


def joint_score(model, frames, waveform):
    """The matching logit, plus the cosine over the temperature."""
    mel, _lengths = log_mel(waveform[None])
    cosine = model.project(frames[None]) @ model.project(mel=mel).T
    return (model.match(frames[None], mel) + cosine / model.recipe["temperature"]).item()


def test_reranking_gives_the_scores_of_the_joint_model(aligned, library, whistle, tmp_path):
    scanned = tvlt_fast.search(aligned, whistle, library.with_name("videos"), 1, stride=0.5, **HERE).rows[0]
    reranked = tvlt_fast.search(aligned, whistle, library, 3, rerank=8, **HERE).rows
    assert len(reranked) == 3
    assert reranked[0]["score"] >= reranked[1]["score"] >= reranked[2]["score"]
    for moment in (scanned, reranked[0]):
        assert EVENT[0] <= moment["start"] < EVENT[1]
    model = tvlt_fast.Tvlt.from_pretrained(aligned)
    frames = tvlt_fast.load_clip(library.with_name("videos") / "late.mp4", reranked[0]["start"], reranked[0]["end"], 1)
    sound = tvlt_fast.media.clip.load_central_waveform(whistle, WINDOW)
    assert reranked[0]["score"] == pytest.approx(joint_score(model, frames.frames, sound), abs=1e-2)

    short = write_video(tmp_path / "short.mp4", 1)
    (hit,) = tvlt_fast.search(aligned, short, library, 1, by="video", find="sound", rerank=5, **HERE).rows
    sound = tvlt_fast.load_waveform(library.with_name("videos") / hit["file"], hit["start"], hit["end"])
    frames = tvlt_fast.load_clip(short, num_frames=1)
    assert hit["score"] == pytest.approx(joint_score(model, frames.frames, sound), abs=1e-2)


@pytest.mark.parametrize(
    "options", [{}, {"find": "sound", "rerank": 0}, {"by": "video"}, {"by": "sound", "find": "sound"}], ids=str
)
def test_pictures_and_clips_are_queries_too(options, aligned, library, whistle, tmp_path):
    query = whistle
    if "by" not in options:
        query = tmp_path / "red.png"
        PIL.Image.fromarray(tvlt_fast.load_clip(whistle).frames[4].permute(1, 2, 0).numpy()).save(query)
    (best,) = tvlt_fast.search(aligned, query, library, 1, **options, **HERE).rows
    assert (best["file"], EVENT[0] - 0.6 < best["start"] < EVENT[1]) == ("late.mp4", True)


@pytest.mark.parametrize("data", ["index", "videos"])
def test_the_picture_shows_the_hits(data, aligned, library, whistle, tmp_path):
    as_json(
        "search",
        aligned,
        "--query",
        whistle,
        "--data",
        library.with_name(data),
        *flags(top=1, picture=tmp_path / "a.png"),
    )
    red, green, blue = np.array(PIL.Image.open(tmp_path / "a.png").convert("RGB"), int).transpose(2, 0, 1)
    assert ((red - green > 80) & (red - blue > 80)).sum() > 500


def test_an_index_that_was_made_fast_stays_so(aligned, videos, whistle, tmp_path):
    assert counts(aligned, videos, tmp_path / "index", "--fast") == {"added": 6}
    assert counts(aligned, videos, tmp_path / "index") == {"unchanged": 6}
    for options in ({}, {"fast": True}):
        (best,) = tvlt_fast.search(aligned, whistle, tmp_path / "index", 1, **options, **HERE).rows
        assert best["file"] in ("a/000.mp4", "b/004.mp4")
    arguments = "index", aligned, *flags(data=videos, out=tmp_path / "index", merge_threshold=0)
    assert_refused(tmp_path, "merge_threshold 6.0, not 0.0", *arguments)


def test_repeating_adds_renews_and_drops(aligned, videos, clips, tmp_path):
    out = tmp_path / "index"
    assert counts(aligned, videos, out) == {"added": 6}
    assert counts(aligned, videos, out) == {"unchanged": 6}
    opened = tvlt_fast.Index(aligned, out, **HERE)
    (videos / "a/000.mp4").unlink()
    shutil.copy(clips.with_name("009.mp4"), videos / "a/001.mp4")
    shutil.copy(clips.with_name("010.mp4"), videos / "b")
    assert counts(aligned, videos, out) == {"added": 2, "unchanged": 4, "dropped": 2}
    assert_as_if_new(aligned, videos, out)
    hits = opened.search(clips.with_name("010.mp4"), 99, by="video", per_file=1).rows
    assert sorted(hit["file"][2:5] for hit in hits) == ["001", "002", "003", "004", "005", "010"]


def test_what_is_unmounted_stays_and_what_is_moved_is_found(aligned, videos, whistle, tmp_path):
    out = tmp_path / "index"
    counts(aligned, videos, out)
    whole = contents(out).keys()
    (videos / "b").rename(tmp_path / "disk")
    assert counts(aligned, videos, out) == {"unchanged": 3, "away": 3}
    (videos / "b").mkdir()
    assert counts(aligned, videos, out) == {"unchanged": 3, "away": 3}
    hits = tvlt_fast.search(aligned, whistle, out, 99, rerank=99, per_file=1, **HERE)
    assert [(hit["file"][0], hit["score"] is None) for hit in hits.rows] == [("a", False)] * 3 + [("b", True)] * 3
    assert len(hits.skipped) == 3
    (tmp_path / "disk").rename(videos / "b")
    moved = videos.rename(tmp_path / "moved")
    assert_refused(out, "does not exist", "index", aligned, "--data", videos, "--out", out)
    assert counts(aligned, moved, out) == {"unchanged": 6}
    assert contents(out).keys() == whole
    assert not tvlt_fast.search(aligned, whistle, out, rerank=5, **HERE).skipped
    shutil.rmtree(moved / "b")
    assert counts(aligned, moved, out, "--drop-missing") == {"unchanged": 3, "dropped": 3}


def test_an_unreadable_file_costs_only_itself_and_a_missing_modality_is_no_hit(aligned, videos, whistle, tmp_path):
    (videos / "a/empty.mp4").touch()
    write_video(videos / "a/silent.mp4", 1, audio=None)
    write_video(tmp_path / "sound.wav", 1, codec=None, audio="pcm_s16le")
    rows = [{"video": path} for path in (*sorted(videos.glob("a/*")), tmp_path / "sound.wav")]
    assert counts(aligned, write_manifest(tmp_path / "m.csv", rows), tmp_path / "index", status=1) == {
        "added": 5,
        "skipped": 1,
    }
    for find, odd_one in (("video", "silent.mp4"), ("sound", "sound.wav")):
        hits = tvlt_fast.search(aligned, whistle, tmp_path / "index", 99, find=find, per_file=1, **HERE).rows
        assert {os.path.basename(hit["file"]) for hit in hits} == {"000.mp4", "001.mp4", "002.mp4", odd_one}


def die_in_the_third_commit():
    build.COMMIT_SECONDS = 0
    commit = store.commit

    def or_die(folder, added=(), removed=()):
        if len(store.read_catalogue(folder)["parts"]) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        commit(folder, added, removed)

    store.commit = or_die


def test_a_killed_index_can_be_searched_and_resumes(aligned, videos, whistle, tmp_path):
    out = tmp_path / "index"
    arguments = "index", aligned, *flags(data=videos, out=out, micro_batch=2, **HERE)
    finish(Forked(arguments, die_in_the_third_commit), -signal.SIGKILL)
    done = len(tvlt_fast.search(aligned, whistle, out, 99, per_file=1, **HERE).rows)
    assert 2 <= done < 6
    assert counts(aligned, videos, out) == {"added": 6 - done, "unchanged": done}
    assert_as_if_new(aligned, videos, out)


def test_two_ranks_share_the_work(aligned, videos, tmp_path):
    arguments = "index", aligned, *flags(data=videos, out=tmp_path / "index", **HERE), "--json"
    (printed, _), (silent, _) = on_two_ranks(arguments)
    assert (json.loads(printed)["added"], silent) == (6, "")
    assert_as_if_new(aligned, videos, tmp_path / "index")


def test_parts_are_merged_up_to_a_size(aligned, videos, whistle, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(changes, "PART_WINDOWS", 6)
    done = tvlt_fast.index(aligned, videos, tmp_path / "index", micro_batch=1, **HERE)
    sizes = [part["windows"] for part in store.read_catalogue(tmp_path / "index")["parts"]]
    assert (len(sizes), max(sizes) <= 6, sum(sizes)) == (2, True, done.windows)
    assert len(tvlt_fast.search(aligned, whistle, tmp_path / "index", 99, **HERE).rows) == done.windows


@pytest.mark.parametrize("damage", ["vectors", "table", "cut short", "missing"])
def test_damage_is_named_and_repeating_the_command_fixes_it(damage, aligned, videos, whistle, tmp_path):
    out = tmp_path / "index"
    counts(aligned, videos, out)
    (path,) = out.glob("parts/*.parquet" if damage == "table" else "parts/*.safetensors")
    data = bytearray(path.read_bytes())
    data[-200] ^= 1  # in the vectors of the frames
    path.write_bytes(data[:-9] if damage == "cut short" else data)
    if damage == "missing":
        path.unlink()
    assert_refused(out, f"{path} is damaged", "search", aligned, "--query", whistle, "--data", out)
    assert counts(aligned, videos, out) == {"added": 6}
    assert_as_if_new(aligned, videos, out)


def test_other_weights_settings_sources_and_folders_are_refused_by_name(aligned, classifier, library, whistle, videos):
    other = tvlt_fast.Tvlt.from_pretrained(aligned)
    assert tvlt_fast.search(other, whistle, library, 1, **HERE).rows
    with torch.no_grad():
        other.cls_token += 1
    with pytest.raises(tvlt_fast.WeightsError, match=f"was made with other weights: {aligned}"):
        tvlt_fast.search(other, whistle, library, **HERE)
    own = library.with_name("videos")
    for message, *arguments in [
        ("stride 0.5, not 1.0", "index", aligned, "--data", own, "--out", library, "--stride", 1),
        ("window_samples 65535, not 44100", "search", aligned, *flags(query=whistle, data=library, window_seconds=1)),
        ("has none of its files", "index", aligned, "--data", videos, "--out", library),
        ("holds other files", "index", aligned, "--data", videos, "--out", own),
        ("adds one: tvlt-fast train retrieval --init", "index", classifier, "--data", own, "--out", library),
        ("need an index", "search", aligned, *flags(query=whistle, data=own, rerank=5)),
        ("no joint model to rerank", "search", aligned, *flags(query=whistle, data=library, by="video", rerank=5)),
        ("reads no text", "search", aligned, *flags(query="a red disc", data=library)),
    ]:
        assert_refused(library.parent, message, *arguments)


def test_an_edited_or_a_newer_catalogue_is_refused(aligned, library, tmp_path):
    out = shutil.copytree(library, tmp_path / "index")
    catalogue = json.loads((out / "index.json").read_text())
    for change, message in (({"parts": []}, "index.json is damaged"), ({"format_version": 2}, "upgrade tvlt-fast")):
        (out / "index.json").write_text(json.dumps(catalogue | change))
        with pytest.raises(TvltError, match=message):
            tvlt_fast.Index(aligned, out)


def test_shards_are_indexed_with_their_source_videos_times(aligned, recording, whistle, tmp_path):
    manifest = write_manifest(tmp_path / "m.csv", [{"video": recording, "start": 9, "end": 14}])
    cli("prepare", manifest, "--out", tmp_path / "shards", "--recipe", "retrieval-tiny", "--workers", 0)
    tvlt_fast.index(aligned, tmp_path / "shards", tmp_path / "index", **HERE)
    hits = tvlt_fast.search(aligned, whistle, tmp_path / "index", 1, rerank=4, picture=tmp_path / "a.png", **HERE)
    assert hits.rows[0]["file"].endswith(recording.name)
    assert (hits.rows[0]["start"] > 11.5, hits.skipped) == (True, [])


@pytest.mark.parametrize("recipe", ["vatt-tiny", "reserve-tiny", "retrieval-tiny"])
def test_models_that_read_take_a_text(recipe, clips, videos, tmp_path):
    fields = {"language": "text", "contrastive_width": 16, "contrastive_weight": 1} if "retrieval" in recipe else {}
    run = train(
        recipe, write_manifest(tmp_path / "m.csv", rows_of(clips)[:4]), tmp_path / "run", steps=1, batch=4, **fields
    )
    tvlt_fast.index(run, videos, tmp_path / "index", window_samples=132_300 if fields else 14_112, **HERE)
    opened = tvlt_fast.Index(run, tmp_path / "index", **HERE)
    red, blue = ([hit["score"] for hit in opened.search(text, 3).rows] for text in ("a red disc", "blue"))
    assert (len(red), red != blue) == (3, True)
    one = tvlt_fast.load_clip(videos / "b/004.mp4").frames[0]
    PIL.Image.fromarray(one.permute(1, 2, 0).numpy()).save(tmp_path / "still.png")
    assert len(opened.search(tmp_path / "still.png").rows) == 10 or fields
    if fields:
        assert "similarity" in opened.search("a red disc", 1, rerank=2).rows[0]
    else:
        assert len(opened.search(videos / "b/004.mp4", 2, find="sound").rows) == 2
    for query, message in (("", "the query is empty"), ("absent.wav", "is not a file")):
        with pytest.raises(TvltError, match=message):
            opened.search(query)
    if recipe == "vatt-tiny":
        scanned = tvlt_fast.search(run, "a red disc", videos, 3, **HERE).rows
        assert red == pytest.approx([hit["score"] for hit in scanned], abs=2e-3)


def test_eval_with_a_shortlist_of_everything_is_the_full_protocol(aligned, clips):
    full = tvlt_fast.evaluate(aligned, clips, **HERE).metrics
    assert tvlt_fast.evaluate(aligned, clips, rerank=8, **HERE).metrics == full
    alone = as_json("eval", aligned, "--data", clips, "--rerank", 0)
    assert (alone["r5"], alone["r1"]) == (1, tvlt_fast.evaluate(aligned, clips, rerank=1, **HERE).metrics["r1"])
    (printed, _), _ = on_two_ranks(["eval", aligned, *flags(data=clips, rerank=3, **HERE), "--json"])
    assert json.loads(printed)["r1"] == tvlt_fast.evaluate(aligned, clips, rerank=3, **HERE).metrics["r1"]
