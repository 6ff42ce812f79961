"""Retrieval of a video or an image by its sound or text: TVLT's matching objective, over every pair."""

from collections.abc import Iterator

from ..batch import ClipInfo, ClipSettings
from ..models.tvlt import Tvlt
from .alignment import Alignment, AlignmentSettings
from .inputs import needs_of
from .matching import MatchEvaluator, Matching, MatchRanker
from .ranking import Ranker, recall
from .task import Answer, Evaluation, Evaluator, Objective, Rows, Task, TaskSpec


class RecallEvaluator(Evaluator):
    """Validates by the loss and scores by recall, which costs far more. Predictions are those of `predictor`."""

    metric = "matching_accuracy"  # where the task has such a term

    def __init__(self, ranker: Ranker, predictor: Evaluator | None = None) -> None:
        self.ranker = ranker
        self.predictor = predictor or Evaluator()

    def score(self, task: Task, rows: Rows) -> Evaluation:
        return Evaluation(recall(self.ranker, rows.clips(), rows.ranks, rows.micro_batch))

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        return self.predictor.predict(rows)


def build(model: Tvlt, settings: AlignmentSettings, _clips: ClipSettings) -> Task:
    ranker = MatchRanker(model, settings)
    evaluator = RecallEvaluator(ranker, MatchEvaluator(model))
    objectives: list[Objective] = [Matching(model, 1.0, True, settings.matching_drop_ratio, settings.hard_negatives)]
    if settings.contrastive_weight:
        objectives.append(Alignment(model, settings))
    return Task(model, objectives, evaluator, needs_of(model), ranker)


SPEC = TaskSpec(build, AlignmentSettings)
