"""`score: judge`: a model weighs each answer. This starts an answer's record, and `judged.py` adds the verdict."""

from tokenkiln.evaluation.judges.prompt import output_of
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    return ScoredItem.of(item, output_of(prediction.answer, prediction.calls or ()), correct=False)


SCORER = Scorer(request="generate", score=_score, max_new_tokens=512, metric="score")
