"""Training rows change only if the run listed them as unreadable, or by a flag. Held-out videos stay held out."""

import json
import shutil

import pytest

from tests.tasks.support import rows_of, write_manifest
from tests.train.support import cli, metrics, snapshot, train_arguments
from tvlt_fast.models.weights.storage import checkpoints_of

BATCH = 25  # so that one step meets every training row


def train(data, run, steps, *more, status=0, **fields):
    return cli(*train_arguments(data, run, steps=steps, batch=BATCH, **fields), *more, status=status).stderr


def held_out(run):
    return sorted(row["video"].rpartition("/")[2] for row in metrics(run, "held_out.jsonl"))


@pytest.fixture(scope="module")
def begun(clips, tmp_path_factory):
    """A run of one step on rows of which the first two are bad."""
    folder = tmp_path_factory.mktemp("begun")
    (folder / "empty.mp4").touch()
    rows = rows_of(clips)
    rows[0]["video"] = "typo.mp4"
    rows[1]["video"] = "empty.mp4"
    train(write_manifest(folder / "m.csv", rows), folder / "run", 1)
    return folder, rows


NOT_LISTED = "002.mp4 has changed or gone, and was not listed as unreadable"
CHANGES = {
    "paths fixed": (lambda bad, good: good, None),
    "bad rows dropped": (lambda bad, good: bad[2:], None),
    "validation rows dropped": (lambda bad, good: bad[:-3], None),
    "reordered": (lambda bad, good: bad[::-1], None),
    "a good row dropped": (lambda bad, good: bad[:2] + bad[3:], NOT_LISTED),
    "a label changed": (lambda bad, good: [*bad[:2], bad[2] | {"label": "x"}, *bad[3:]], NOT_LISTED),
    "a trained row held out": (lambda bad, good: [*bad[:2], bad[2] | {"split": "val"}, *bad[3:]], NOT_LISTED),
    "rows added": (lambda bad, good: bad + good[:2], "2 new training rows, such as row 34"),
    "other data": (lambda bad, good: [row | {"video": f"x{at}.mp4"} for at, row in enumerate(bad)], NOT_LISTED),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_bad_rows_and_validation_rows_may_change(begun, clips, tmp_path, name):
    folder = shutil.copytree(begun[0], tmp_path / "copy", symlinks=True)
    change, objection = CHANGES[name]
    data = write_manifest(folder / "m.csv", change(begun[1], rows_of(clips)))
    before = snapshot(folder)
    if objection:
        assert objection in train(data, folder / "run", 2, status=1)
        assert snapshot(folder) == before
    if name != "other data":
        said = train(data, folder / "run", 2, *["--accept-changed-data"] * bool(objection))
        assert "Accepting changed rows" in said
        assert [row["step"] for row in metrics(folder / "run")] == [1, 2]
        assert "changed rows" not in train(data, folder / "run", 3)


def test_swapped_answers_in_a_list_column_are_other_data(clips, tmp_path):
    rows = [{"video": row["video"], "answer": [row["answer"], str(at)]} for at, row in enumerate(rows_of(clips)[:6])]
    (data := tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(data, tmp_path / "run", 1)
    rows[0]["answer"], rows[1]["answer"] = rows[1]["answer"], rows[0]["answer"]
    data.write_text("\n".join(map(json.dumps, rows)))
    assert "holds another run: the data had 6 rows" in train(data, tmp_path / "run", 1, status=1)


def test_the_hold_out_survives_a_deleted_file_and_a_move(clips, tmp_path):
    folder = shutil.copytree(clips.parent, tmp_path / "videos")
    for name in "abc":
        (folder / f"000{name}.mp4").touch()
    run = tmp_path / "run"
    train(folder, run, 1, validation_share=0.3)
    before = [name for name in held_out(run) if len(name) == 7]
    assert len(before) >= 7
    for name in "abc":
        (folder / f"000{name}.mp4").unlink()
    train(folder.rename(tmp_path / "moved"), run, 2)
    assert held_out(run) == before


def test_absolute_paths_may_follow_their_files(clips, tmp_path):
    def manifest_for(folder):
        return write_manifest(tmp_path / "m.csv", [{"video": path} for path in sorted(folder.glob("*.mp4"))])

    folder = shutil.copytree(clips.parent, tmp_path / "videos")
    train(manifest_for(folder), tmp_path / "run", 1, validation_share=0.25)
    before = held_out(tmp_path / "run")
    train(manifest_for(folder.rename(tmp_path / "moved")), tmp_path / "run", 2)
    assert held_out(tmp_path / "run") == before
    assert len(before) == 8


def test_the_best_checkpoint_is_chosen_among_scores_of_the_same_rows(begun, tmp_path):
    folder = shutil.copytree(begun[0], tmp_path / "copy", symlinks=True)
    first = checkpoints_of(folder / "run")[0]
    state = json.loads((first / "state.json").read_text())
    (first / "state.json").write_text(json.dumps(state | {"validation_loss": 0.0}))
    train(write_manifest(folder / "m.csv", begun[1][:-3]), folder / "run", 5, save_every=1, keep=2)
    assert (folder / "run/best").resolve() != first
    assert first.exists()


def test_a_run_on_shards_resumes_after_a_repair_that_gives_the_same_rows(clips, tmp_path):
    folder = tmp_path / "videos"
    folder.mkdir()
    for number in range(5):
        shutil.copy(clips.with_name(f"00{number}.mp4"), folder)
    (folder / "000.mp4").write_bytes(b"")
    prepare = (
        "prepare",
        folder,
        "--out",
        tmp_path / "shards",
        "--workers",
        0,
        "--num-frames",
        1,
        "--window-samples",
        16_000,
    )
    cli(*prepare)
    train(tmp_path / "shards", tmp_path / "run", 1)
    shutil.copy(clips.with_name("000.mp4"), folder)
    (tmp_path / "shards/shard-000000.tar").unlink()
    cli(*prepare)
    assert "1 new training rows" in train(tmp_path / "shards", tmp_path / "run", 2, status=1)
    assert "5 rows to train on" in train(tmp_path / "shards", tmp_path / "run", 2, "--accept-changed-data")
    (tmp_path / "shards/shard-000000.tar").unlink()
    cli(*prepare)
    assert "Resuming from step 2" in train(tmp_path / "shards", tmp_path / "run", 3)


def class_folders(clips, folder, count=16):
    for row in rows_of(clips)[:count]:
        (folder / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(row["video"], folder / row["label"])
    return folder


def test_a_class_folder_that_is_away_is_refused_and_its_hold_out_is_remembered(clips, tmp_path):
    folder = class_folders(clips, tmp_path / "videos")
    run = tmp_path / "run"
    train(folder, run, 1, validation_share=0.5)
    before = held_out(run)
    (folder / "blue").rename(tmp_path / "away")
    assert "the training row of blue/" in train(folder, run, 2, status=1)
    train(folder, run, 2, "--accept-changed-data")
    assert set(held_out(run)) < set(before)
    (tmp_path / "away").rename(folder / "blue")
    train(folder, run, 3, "--accept-changed-data")
    assert held_out(run) == before
    moved = next(path for path in folder.glob("blue/*") if path.name in before)
    moved.rename(folder / "red" / moved.name)
    train(folder, run, 4)
    assert held_out(run) == before


def test_a_video_stays_held_out_though_its_split_becomes_train(clips, tmp_path):
    rows = rows_of(clips)
    data = write_manifest(tmp_path / "m.csv", rows)
    train(data, tmp_path / "run", 1)
    write_manifest(data, [*rows[:-2], *(row | {"split": "train"} for row in rows[-2:])])
    said = train(data, tmp_path / "run", 2, "--accept-changed-data")
    assert "2 rows stay held out" in said
    assert "24 rows to train on and 6 held out" in said


def test_a_new_clip_of_a_held_out_group_is_held_out(clips, tmp_path):
    rows = [{"video": row["video"], "group": at % 4} for at, row in enumerate(rows_of(clips))]
    data = write_manifest(tmp_path / "m.csv", rows[:8])
    assert "6 rows to train on and 2 held out" in train(data, tmp_path / "run", 1, validation_share=0.25)
    write_manifest(data, rows[:12])
    assert "9 rows to train on and 3 held out" in train(data, tmp_path / "run", 2, "--accept-changed-data")
    assert len({int(name[:3]) % 4 for name in held_out(tmp_path / "run")}) == 1
