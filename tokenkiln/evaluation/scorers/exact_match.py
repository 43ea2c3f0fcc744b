"""`score: exact_match`: the extracted answer equals a gold answer, as it is or once both are normalised."""

import string
from dataclasses import replace

from tokenkiln.core.limits import remove_matches
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig, extracted
from tokenkiln.evaluation.scorers.number import numbers_in

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CHANGED_NUMBER = "ignore_punctuation changes a number, as it turns -5 into 5 and 1.5 into 15, so use score: number"


def _normalize(text: str, settings: ScoringConfig) -> str:
    text = text.strip()
    for pattern in settings.ignore:
        text = remove_matches("ignore", pattern, text)
    text = text.lower() if settings.ignore_case else text
    return (text.translate(_NO_PUNCTUATION) if settings.ignore_punctuation else text).strip()


def _matches(found: str, answers: list[str], settings: ScoringConfig) -> bool:
    if found in answers:
        return True
    said = _normalize(found, settings)
    # A text that normalises to nothing would equal every gold answer that does so too.
    return bool(said) and said in [_normalize(answer, settings) for answer in answers]


def _changes_a_number(text: str, settings: ScoringConfig) -> bool:
    before = _normalize(text, replace(settings, ignore_punctuation=False))
    return numbers_in(before) != numbers_in(before.translate(_NO_PUNCTUATION))


def _agree(first: ScoredItem, second: ScoredItem, settings: ScoringConfig) -> bool:
    """Return whether two samples count as the same answer in a majority vote."""
    return _matches(first.extracted or first.prediction, [second.extracted or second.prediction], settings)


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    text = (prediction.text or "").strip()
    found = extracted(text, settings)
    scored = ScoredItem.of(item, text, correct=found is not None and _matches(found, item.answers, settings))
    if settings.extract:
        scored.extracted = found
    # Lost punctuation can only turn a wrong output into a right one, so a wrong output needs no warning.
    compared = [*item.answers, found] if scored.correct and found else item.answers
    if settings.ignore_punctuation and any(_changes_a_number(each, settings) for each in compared):
        scored.warning = _CHANGED_NUMBER
    return scored


SCORER = Scorer(request="generate", score=_score, agree=_agree)
