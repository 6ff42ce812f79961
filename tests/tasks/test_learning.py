"""Each tiny recipe learns on the demo clips, and its score on the held-out ones rests on what it should."""

import random
import statistics

import pytest

from tests.tasks.support import as_json, rows_of, train, write_manifest
from tests.train.support import metrics
from tvlt_fast.data.demo import ensure_demo


@pytest.fixture(scope="module")
def shuffled_sound(tmp_path_factory):
    rows = [row for row in rows_of(ensure_demo()) if row["split"] == "val"]
    others = random.Random(0).sample(rows, len(rows))
    rows = [row | {"audio": other["video"]} for row, other in zip(rows, others, strict=True)]
    return write_manifest(tmp_path_factory.mktemp("shuffled") / "manifest.csv", rows)


@pytest.mark.parametrize(
    ("recipe", "steps", "metric", "at_least", "chance"),
    [
        ("retrieval", 100, "r10", 0.6, 10 / 64),
        ("vqa", 100, "accuracy", 0.75, 0.5),  # the picture alone does not say which of two questions is asked
        ("sentiment", 50, "a2", 0.9, 0.5),
        ("emotion", 100, "wa", 0.9, 0.5),
        ("classify", 20, "top1", 0.9, None),
    ],
)
def test_tvlt_tasks(recipe, steps, metric, at_least, chance, shuffled_sound, tmp_path):
    run = train(f"{recipe}-tiny", "demo", tmp_path, steps=steps)
    scores = as_json("eval", run, "--data", "demo")
    assert (scores["scored"], scores["skipped"]) == (64, 0)
    assert scores[metric] >= at_least
    if chance:
        assert as_json("eval", run, "--data", shuffled_sound)[metric] < chance + 0.15
    if recipe == "retrieval":
        rows = {row["video"].rpartition("/")[2]: row for row in rows_of(shuffled_sound)}
        query = next(iter(rows.values()))
        found = as_json("search", run, "--query", query["video"], "--data", shuffled_sound, "--top", 8)
        assert [rows[each["file"].rpartition("/")[2]]["label"] for each in found] == [query["label"]] * 8
        assert [each["score"] for each in found] == sorted((each["score"] for each in found), reverse=True)


def test_the_text_counterpart_pretrains_and_then_reads_the_sentiment(tmp_path):
    first = train("pretrain-tiny", "demo", tmp_path / "first", steps=15, language="text", num_frames=1, batch=8)
    assert metrics(first)[-1]["word_loss"] < 0.9 * metrics(first)[0]["word_loss"]
    run = train("sentiment-tiny", "demo", tmp_path / "second", init=first)
    assert as_json("eval", run, "--data", "demo")["a2"] >= 0.9
    (answer,) = as_json("predict", run, ensure_demo().parent / "000.mp4", "--text", "a small red disc, sad")
    assert answer["label"] == "negative"


def assert_loss_falls_by_a_tenth_within_60_steps(run):
    losses = [row["loss"] for row in metrics(run)][:60]
    assert statistics.mean(losses[-5:]) < 0.9 * statistics.mean(losses[:5])


def test_vatt_finds_clips_by_their_text_and_then_classifies(tmp_path):
    run = train("vatt-tiny", "demo", tmp_path / "first")
    assert_loss_falls_by_a_tenth_within_60_steps(run)
    assert as_json("eval", run, "--data", "demo")["r10"] > 0.6
    found = as_json("search", run, "--query", "a large blue disc, happy", "--data", "demo", "--top", 5)
    assert [int(each["file"][:3]) % 4 for each in found] == [2] * 5
    tuned = train("vatt-classify-tiny", "demo", tmp_path / "second", steps=15, init=run)
    assert as_json("eval", tuned, "--data", "demo")["top1"] > 0.9


def test_merlot_orders_stories_and_then_answers_questions(tmp_path):
    run = train("merlot-tiny", "demo", tmp_path / "first", steps=100)
    assert_loss_falls_by_a_tenth_within_60_steps(run)
    assert as_json("eval", run, "--data", "demo")["pairwise_accuracy"] > 0.75
    tuned = train("merlot-choice-tiny", "demo", tmp_path / "second", init=run)
    assert as_json("eval", tuned, "--data", "demo")["accuracy"] > 0.55  # chance is 3/8


def test_reserve_fills_blanks_untaught_and_then_answers_questions(tmp_path):
    run = train("reserve-tiny", "demo", tmp_path / "first", steps=80)
    assert_loss_falls_by_a_tenth_within_60_steps(run)
    assert as_json("eval", run, "--recipe", "reserve-cloze-tiny", "--data", "demo")["accuracy"] > 0.6  # chance is 3/8
    tuned = train("reserve-choice-tiny", "demo", tmp_path / "second", steps=60, init=run)
    assert as_json("eval", tuned, "--data", "demo")["accuracy"] > 0.8
    question = "--text", "what colour is the disc?", *(f"--choice={each}" for each in ("red", "green", "blue"))
    assert as_json("predict", tuned, ensure_demo().parent / "025.mp4", *question)[0]["answer"] == "green"
