"""The output's final number equals the gold one, however each is written."""

import re
from fractions import Fraction

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.results import ScoredItem
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Scorer, Unscorable, extracted

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,100}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300}"
# A dash is a sign unless it joins two things, as in 3-5 or x-5.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-[$€£¥]?)?(?P<digits>{_DIGITS})"
    r"(?:[eE](?P<power>[-+]?\d{1,3})\b|/(?P<under>[1-9]\d{0,300})(?![./]?\d))?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SAME_AS = {"\u2212": "-", "\u2013": "-", "{,}": ",", "\\$": "$", "\\,": "", "\\!": ""}
_MARKED = ("\\boxed{", "####")  # the number that follows one of these is the answer


def number_in(text: str) -> Fraction | None:
    for written, meant in _SAME_AS.items():
        text = text.replace(written, meant)
    text = _FRACTION.sub(r"\1/\2", text)
    for mark in _MARKED:
        if mark in text and (found := _NUMBER.search(text.rpartition(mark)[2].partition("\n")[0])):
            return _value(found)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _value(found: re.Match[str]) -> Fraction:
    value = Fraction(found["digits"].replace(",", "")) * Fraction(10) ** int(found["power"] or 0)
    return (-value if found["minus"] else value) / int(found["under"] or 1)


def _score(item: TaskItem, prediction: Prediction, settings: Scoring) -> ScoredItem:
    golds = [number for answer in item.answers if (number := number_in(answer)) is not None]
    if not golds:
        raise Unscorable("its answer holds no number")
    text = (prediction.text or "").strip()
    said = number_in(extracted(text, settings) or "")
    scored = ScoredItem.of(item, text, correct=said in golds)
    scored.extracted = None if said is None else _written(said)
    return scored


def _written(number: Fraction) -> str:
    """One spelling for each value: 18, 0.25 or 1/3."""
    is_a_short_decimal = number.denominator > 1 and 10**6 % number.denominator == 0 and abs(number) < 10**9
    return str(float(number) if is_a_short_decimal else number)


SCORER = Scorer("generate", _score)
