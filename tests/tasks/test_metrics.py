import itertools

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given

from tests.kernels.support import seeds
from tests.tasks.support import GivenRows, task_of
from tvlt_fast.batch import Batch, ClipInfo
from tvlt_fast.tasks import ranking
from tvlt_fast.tasks.siblings import ordering
from tvlt_fast.tasks.supervised.emotion import NAMES
from tvlt_fast.tasks.supervised.scheme import BadLabel
from tvlt_fast.tasks.supervised.vqa import normalised, soft_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def scored(task, logits, rows):
    clips = (ClipInfo(0, 0, 0, cells=cells) for cells in rows)
    return task.score(GivenRows(zip(clips, torch.as_tensor(logits).float(), strict=True))).metrics


@given(seeds)
def test_top_k_is_scikit_learns(seed):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=(40, 6)), random.integers(6, size=40)
    scores = scored(task_of("classify-tiny"), logits, [{"label": float(each)} for each in labels])
    for k in (1, 5):
        assert scores[f"top{k}"] == pytest.approx(
            sklearn.metrics.top_k_accuracy_score(labels, logits, k=k, labels=range(6))
        )


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_do_not_favour_the_right_answer(value):
    scores = scored(task_of("classify-tiny"), torch.full((6, 6), value), [{"label": each} for each in range(6)])
    assert (scores["top1"], scores["top5"]) == (0, 0)
    rows = [{"answer": "yes"}, {"answer": "no"}]
    assert scored(task_of("vqa-tiny", rows), torch.full((2, 2), value), rows)["accuracy"] == 0
    assert ordering.best_order(torch.full((4, 4, 3), 1 / 3)) == [3, 2, 1, 0]


def test_a2_counts_zero_as_positive():
    rows = [{"sentiment": each} for each in ("0", "0", "-0,5", "2.0", "\N{MINUS SIGN}1")]
    scores = scored(task_of("sentiment-tiny"), [[0.0], [-0.1], [-3.0], [0.5], [0.0]], rows)
    assert (scores["a2"], scores["mae"]) == pytest.approx((3 / 5, (0.1 + 2.5 + 1.5 + 1) / 5))


@given(seeds)
def test_emotion_scores_are_scikit_learns_whatever_the_columns_order(seed):
    random = np.random.default_rng(seed)
    logits, levels = random.normal(size=(30, 6)).round(), random.choice([0, 0.33], (30, 6), p=[0.93, 0.07])
    columns = {"surprise": 5, "anger": 2, "fear": 3, "happy_score": 0, "disgust": 4, "sadness": 1}
    scores = scored(
        task_of("emotion-tiny"), logits, [{name: row[at] for name, at in columns.items()} for row in levels]
    )
    for name, truth, guess in zip(NAMES, levels.T > 0, logits.T >= 0, strict=True):
        assert scores[f"{name}_wa"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(truth, guess))
        assert scores[f"{name}_f1"] == pytest.approx(sklearn.metrics.f1_score(truth, guess, average="weighted"))


def test_emotions_may_be_named_in_one_column():
    task = task_of("emotion-tiny")
    assert task.evaluator.scheme.target({"label": "Sadness; fear"}).tolist() == [0, 1, 0, 1, 0, 0]
    assert not task.evaluator.scheme.target({"label": "neutral"}).any()
    with pytest.raises(BadLabel, match="'bored' is not one of happy"):
        task.evaluator.scheme.target({"label": "happy|bored"})


def test_vqa_scores_follow_the_benchmark():
    for votes, expected in enumerate([0, 0.3, 0.6, 0.9, 1, 1]):
        people = ["Two."] * votes + ["the dog"] * (10 - votes)
        assert soft_scores({"answer": people}).get("2", 0) == pytest.approx(expected)
    given = ["A Red-Car!", "1,000", "2.5", "dont know", "a"]
    assert [normalised(each) for each in given] == ["red car", "1000", "2.5", "don't know", "a"]
    assert normalised("Cafe\u0301") == normalised("caf\u00e9")


def test_an_answer_outside_the_list_scores_nowhere():
    task = task_of("vqa-tiny", [{"answer": "yes"}] * 3 + [{"answer": "no|no|no|2"}, {"answer": "rare"}], answers=2)
    assert task.model.labels == ["yes", "rare"]
    assert task.evaluator.scheme.target({"answer": "no"}).tolist() == [0, 0]
    assert task.evaluator.scheme.target({"answer": [{"answer": "Yes", "score": 0.6}]}).tolist() == pytest.approx(
        [0.6, 0]
    )


class Table:
    """Query q scores candidate c as the table says. A clip with no samples has no query."""

    def __init__(self, scores):
        self.scores = scores

    def queries(self, batch):
        return [torch.full((clip.samples, 1), float(clip.row)) for clip in batch.clips]

    def candidates(self, batch):
        return [clip.origin[1] for clip in batch.clips]

    def relevance(self, candidate, queries, at_once):
        return self.scores[[int(each[0]) for each in queries], candidate]


def recall(table, samples=None, pictures=None):
    samples, pictures = samples or [2] * len(table), pictures or range(len(table))
    clips = [ClipInfo(row, 0, samples[row], origin=("file", pictures[row])) for row in range(len(table))]
    batches = [Batch(clips[at : at + 7], None, [], None) for at in range(0, len(clips), 7)]
    return ranking.recall(Table(table), batches, GivenRows.ranks, 3)


@given(seeds)
def test_recall_is_over_the_whole_set(seed):
    table = torch.randn(30, 30, generator=torch.Generator().manual_seed(seed)) + torch.eye(30)
    expected = {f"r{k}": sklearn.metrics.top_k_accuracy_score(range(30), table, k=k) for k in (1, 5, 10)}
    assert recall(table) == pytest.approx(expected)


def test_recall_with_ties_missing_queries_and_shared_pictures():
    assert recall(torch.ones(12, 12) + 1e-6 * torch.eye(12)) == {"r1": 0, "r5": 0, "r10": 0}
    assert recall(torch.full((12, 12), torch.nan))["r10"] == 0
    table = torch.tensor([[1.0, 0, 0, 0], [0, 1, 2, 0], [0, 0, 1, 0], [1, 0, 0, 0]])
    assert recall(table, samples=[1, 1, 0, 1], pictures=[0, 1, 2, 0]) == {"r1": 0.5, "r5": 0.75, "r10": 0.75}


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [1, 0, 2, 4, 3], [2, 4, 0, 1, 3]])
def test_story_ordering(order):
    truth = ordering.relations(torch.arange(5), torch.tensor(order)) - 1
    assert ordering.best_order(0.1 + 0.7 * torch.nn.functional.one_hot(truth, 3)) == order
    scores = ordering.order_metrics(order)
    assert scores["spearman"] == pytest.approx(np.corrcoef(order, range(5))[0, 1])
    assert scores["pairwise_accuracy"] == np.mean([a < b for a, b in itertools.combinations(order, 2)])
    assert scores["displacement"] == np.abs(np.array(order) - range(5)).mean()
