"""The generated text, once extracted and normalised, equals one of the gold answers."""

import re
import string

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.results import ScoredItem
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Scorer, extracted

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _normalize(text: str, settings: Scoring) -> str:
    text = text.strip()
    for pattern in settings.ignore:
        text = re.sub(pattern, "", text)
    text = text.lower() if settings.ignore_case else text
    return (text.translate(_NO_PUNCTUATION) if settings.ignore_punctuation else text).strip()


def _matches(found: str, answers: list[str], settings: Scoring) -> bool:
    if found in answers:
        return True
    said = _normalize(found, settings)
    # A text that normalises to nothing would equal every gold answer that does so too.
    return bool(said) and said in [_normalize(answer, settings) for answer in answers]


def _score(item: TaskItem, prediction: Prediction, settings: Scoring) -> ScoredItem:
    text = (prediction.text or "").strip()
    found = extracted(text, settings)
    scored = ScoredItem.of(item, text, correct=found is not None and _matches(found, item.answers, settings))
    if settings.extract:
        scored.extracted = found
    return scored


SCORER = Scorer("generate", _score)
