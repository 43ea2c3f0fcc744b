"""The most likely of an item's choices is a gold one."""

from statistics import fmean

from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    choices, logprobs = item.choices, prediction.logprobs
    best = choices[max(range(len(choices)), key=lambda i: logprobs[i])]
    best_per_character = choices[max(range(len(choices)), key=lambda i: logprobs[i] / max(len(choices[i]), 1))]
    scored = ScoredItem.of(item, best, correct=best in item.answers)
    scored.correct_norm, scored.logprobs = best_per_character in item.answers, logprobs
    return scored


def _summarize(scored: list[ScoredItem]) -> dict[str, float | None]:
    return {"accuracy_norm": fmean(bool(item.correct_norm) for item in scored)}


SCORER = Scorer(request="choices", score=_score, summarize=_summarize)
