"""The generated text, once extracted and normalised, equals one of the gold answers."""

import re
import string

from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Record, Scorer

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _normalize(text: str, settings: Scoring) -> str:
    text = text.strip()
    for pattern in settings.ignore:
        text = re.sub(pattern, "", text)
    text = text.lower() if settings.ignore_case else text
    return (text.translate(_NO_PUNCTUATION) if settings.ignore_punctuation else text).strip()


def _extract(text: str, pattern: str, which: str) -> str | None:
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    match = matches[0 if which == "first" else -1]
    return next(filter(None, match.groups()), match[0])


def _score(item: Record, prediction: Record, settings: Scoring) -> Record:
    text = prediction["text"].strip()
    found = _extract(text, settings.extract, settings.extract_match) if settings.extract else text
    said = found is not None and _normalize(found, settings)
    correct = bool(said) and said in [_normalize(answer, settings) for answer in item["answers"]]
    return {
        "prediction": text,
        "correct": correct or found in item["answers"],
        **({"extracted": found} if settings.extract else {}),
    }


SCORER = Scorer("generate", _score)
