"""A run goes on with mended data, and with no other."""

import json
import shutil

import pytest

from tests.tasks.support import rows_of, write_manifest
from tests.train.support import cli, metrics, snapshot, train_arguments
from tvlt_fast.models.weights.storage import checkpoints_of


def train(data, run, steps, *more, status=0, **fields):
    return cli(*train_arguments(data, run, steps=steps, **fields), *more, status=status).stderr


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


CHANGES = {
    "paths mended": (lambda bad, good: good, None),
    "bad rows dropped": (lambda bad, good: bad[2:], None),
    "validation rows dropped": (lambda bad, good: bad[:-3], None),
    "reordered": (lambda bad, good: bad[::-1], None),
    "a good row dropped": (lambda bad, good: bad[:2] + bad[3:], "002.mp4 could be read"),
    "a label changed": (lambda bad, good: [*bad[:2], bad[2] | {"label": "x"}, *bad[3:]], "002.mp4 could be read"),
    "a trained row held out": (lambda bad, good: [*bad[:2], bad[2] | {"split": "val"}, *bad[3:]], "could be read"),
    "rows added": (lambda bad, good: bad + good[:2], "2 new training rows, such as row 34"),
    "other data": (lambda bad, good: [row | {"video": f"x{at}.mp4"} for at, row in enumerate(bad)], "most of its"),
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


def test_a_run_on_shards_goes_on_after_they_are_repaired(clips, tmp_path):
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
    assert "5 rows to train on" in train(tmp_path / "shards", tmp_path / "run", 2)
