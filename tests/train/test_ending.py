"""Which checkpoint is the best, when a run stops early, and what it says and publishes in the end."""

import dataclasses
import shutil

import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvlt_fast
from tests.tasks.support import rows_of, write_manifest
from tests.train.support import QUICK, cli, flags, metrics, train_arguments
from tvlt_fast import Tvlt
from tvlt_fast.inference.evaluate import Scores
from tvlt_fast.models.weights.storage import checkpoints_of
from tvlt_fast.runs import best, checkpoints
from tvlt_fast.training import validation, verdict
from tvlt_fast.training.step import Trainer

FIELDS = QUICK | {"workers": 0}


def validate(run, losses_and_rows):
    """Save, score and prune a checkpoint for each pair. Returns the best one's step."""
    for step, (loss, rows) in enumerate(losses_and_rows, 1):
        folder = checkpoints.folder_of(run, step)
        folder.mkdir(parents=True)
        checkpoints.write_state(folder, {"step": step, "validation_loss": None})
        best.record_score(run, folder, best.Score(loss, None, 0, f"{rows} rows", rows))
        best.prune(run, keep=2)
    return checkpoints.read_state(run / "best")["step"]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([(3, 40), (2, 40), (0, 1), (4, 40), (5, 40)], 2),
        ([(0, 1), (3, 40), (2, 40), (4, 40)], 3),
        ([(2, 40), *[(0, 1)] * 8], 1),
        ([(2, 40), (3, 40), (0, 39)], 1),
        ([(9, 40), (8, 40), (5, 39), (3, 39), (4, 39), (6, 39)], 4),
    ],
    ids=["away for a moment", "away at first", "most are gone", "one is away at the end", "one is gone for good"],
)
def test_only_scores_on_the_same_rows_are_compared(tmp_path, scores, expected):
    assert validate(tmp_path, scores) == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 3)), max_size=9))
def test_files_that_come_and_go_neither_lose_the_best_nor_fill_the_disk(tmp_path_factory, partial_scores):
    run = tmp_path_factory.mktemp("run")
    assert validate(run, [(20, 40), (10, 40), *partial_scores, (30, 40)]) == 2
    assert len(checkpoints_of(run)) <= 4


def test_validation_files_that_are_away_for_a_moment_do_not_change_the_best(clips, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(clips.parent, tmp_path / "data")
    away = [folder / f"{number:03}.mp4" for number in range(25, 32)]
    score = validation.score

    def lucky_on_few_rows(*arguments):
        scores = score(*arguments)
        return dataclasses.replace(scores, metrics={"loss": 0.0}) if scores.skipped else scores

    def move_files(row):
        for path in away * (row["step"] == 1):
            path.rename(path.with_suffix(".away"))
        for path in away * (row["step"] == 2):
            path.with_suffix(".away").rename(path)

    monkeypatch.setattr(validation, "score", lucky_on_few_rows)
    run = tmp_path / "run"
    tvlt_fast.train("pretrain-tiny", folder / clips.name, run, report=move_files, steps=3, save_every=1, **FIELDS)
    assert [row["validation_skipped"] for row in metrics(run)] == [0, 7, 0]
    assert checkpoints.read_state(run / "best")["validation_rows"] == 8
    assert "Step 2 is not compared with the best so far" in caplog.text


def test_patience_stops_the_run_and_publishes_the_best_weights(clips, tmp_path, monkeypatch):
    def train(patience):
        return cli(*train_arguments(clips, tmp_path, steps=9, save_every=1, patience=patience)).stderr

    def published():
        step = checkpoints.read_state(tmp_path)["step"]
        weights = (folder / "model.safetensors" for folder in (tmp_path, checkpoints.folder_of(tmp_path, step)))
        assert len({path.read_bytes() for path in weights}) == 1
        return step

    losses = iter([5, 3, 4, 3.5, 3, *[2, 6, 6, 6, 2], 7])  # each early stop scores the best weights once more
    monkeypatch.setattr(validation, "score", lambda *_: Scores({"loss": next(losses)}, 8, [], [], {}))
    assert "Stopping at step 4" in train(2)
    assert (len(metrics(tmp_path)), published()) == (4, 2)
    assert "already stopped early, at step 4" in train(2)
    assert "Stopping at step 8" in train(3)
    assert published() == 5
    train(0)
    assert published() == 9


def test_patience_leaves_a_model_object_with_the_best_weights(clips, tmp_path):
    model = Tvlt.untrained(["blue", "green", "red", "yellow"], width=32, depth=1, heads=1, decoder_depth=0)
    fields = {name: FIELDS[name] for name in ("num_frames", "window_samples", "batch", "device", "workers")}
    outcome = tvlt_fast.train(
        "classify", clips, tmp_path, model=model, steps=20, save_every=1, patience=1, learning_rate=1.0, **fields
    )
    state = checkpoints.read_state(tmp_path / "best")
    assert outcome.step == state["step"] + 1
    assert outcome.scores.metrics["loss"] == pytest.approx(state["validation_loss"])
    torch.testing.assert_close(model.state_dict(), Tvlt.from_pretrained(tmp_path / "best").state_dict())


@pytest.fixture
def unsplit(clips, tmp_path):
    """Too few clips for a hold-out."""
    return write_manifest(tmp_path / "m.csv", [{"video": row["video"]} for row in rows_of(clips)[:6]])


def test_patience_without_validation_rows_is_refused(unsplit, tmp_path):
    assert "needs validation rows" in cli(*train_arguments(unsplit, tmp_path / "run", patience=2), status=1).stderr


@pytest.mark.parametrize("steps", [1, 4], ids=["the last update", "the last steps"])
@pytest.mark.parametrize("has_hold_out", [True, False])
def test_a_run_that_ends_with_broken_weights_fails_every_time(clips, unsplit, tmp_path, steps, has_hold_out):
    arguments = train_arguments(clips if has_hold_out else unsplit, tmp_path / "run", steps=steps, learning_rate=1e30)
    for _ in range(2):
        said = cli(*arguments, status=1).stderr
        assert "training has diverged" in said
        assert "--init" not in said
        assert not (tmp_path / "run/model.safetensors").exists()
    assert "NaN" not in (checkpoints_of(tmp_path / "run")[-1] / "state.json").read_text()


def test_a_diverged_run_advises_starting_from_its_best_checkpoint(clips, tmp_path, monkeypatch):
    update_weights = Trainer.update_weights

    def break_at_step_2(trainer, step):
        update_weights(trainer, step)
        trainer.task.model.cls_token.data *= 1e38 if step == 1 else 1

    monkeypatch.setattr(Trainer, "update_weights", break_at_step_2)
    said = cli(*train_arguments(clips, tmp_path, steps=5, save_every=1, keep=2), status=1).stderr
    assert f"--init {checkpoints.folder_of(tmp_path, 1)}" in said
    assert checkpoints.folder_of(tmp_path, 1).is_dir()


def test_matching_is_shown_beside_chance_and_a_run_that_ends_there_says_so(clips, tmp_path):
    said = cli(*train_arguments(clips, tmp_path, steps=1, learning_rate=0)).stderr
    (row,) = metrics(tmp_path)
    assert f"matching_accuracy {row['matching_accuracy']:.4f} (chance 0.500)  grad norm" in said
    assert f"On 8 validation rows: loss {row['validation_loss']:.4f}  matching_accuracy" in said
    assert "The run ends at chance" in said
    assert f"See {tmp_path / 'reconstruction-1.png'}" in said
    assert PIL.Image.open(tmp_path / "reconstruction-1.png").mode == "RGB"


def test_a_run_that_has_learned_does_not_and_leaves_its_confusion_matrix(clips, tmp_path):
    said = cli("train", "classify-tiny", *flags(data=clips, out=tmp_path, steps=20, **FIELDS)).stderr
    assert "top1 1.0000 (chance 0.250)" in said.partition("Finished")[2]
    assert "at chance" not in said
    assert PIL.Image.open(tmp_path / "confusion-20.png").format == "PNG"


@pytest.mark.parametrize(
    ("value", "chance", "rows", "expected"),
    [(0.51, 0.5, 700, True), (0.55, 0.5, 700, False), (0.2, 0.1, 20, True), (1.0, 0.5, 2, False), (1.0, 1.0, 5, False)],
)
def test_chance_allows_for_the_number_of_rows(value, chance, rows, expected):
    assert verdict.is_at_chance(value, chance, rows) == expected
