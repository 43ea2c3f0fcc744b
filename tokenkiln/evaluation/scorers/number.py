"""The output's final number equals the gold one, however each is written."""

import re
from fractions import Fraction

from tokenkiln.evaluation.records import Prediction, ScoredItem, TaskItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig, Unscorable, extracted

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,100}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300}"
# A dash is a sign unless it joins two things, as in 3-5 or x-5.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-[$€£¥]?)?(?:(?P<whole>\d{1,300}) (?=\d{1,300}/[1-9]))?"
    rf"(?P<digits>{_DIGITS})(?:[eE](?P<power>[-+]?\d{{1,3}})\b|/(?P<under>[1-9]\d{{0,300}})(?![./]?\d))?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SAME_AS = {"\u2212": "-", "\u2013": "-", "{,}": ",", "\\$": "$", "\\,": "", "\\!": ""}
_UNIT = re.compile(r"\^\{?\\circ\}?|(?:(?<=\})|(?<=[ck ]m)|(?<=ft))\^\{?[23]\}?")  # degrees, \text{cm}^2 and m^2
# What makes a number only a part of a power, a root, a fraction of symbols, a multiple of pi or a time of day.
_BEFORE = re.compile(r"(?:\^[{(]?|\\sqrt\{?|sqrt\(|√\(?|frac\{|\}\{|(?:pi|π)/|\d:)$")
_AFTER = re.compile(r" ?(?:\^|\\sqrt|√|\\pi|π)|[²³]|:\d")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)")
_HASHES = re.compile(r"####[ \t*$€£¥]*(?=-?[$€£¥]?\.?\d)(?!\d+[.):] +\S)(.*)")  # and no heading, as in "#### 1. Add"


def number_in(text: str) -> Fraction | None:
    """Return an output's final number: the boxed one, the one after ####, or else the last. None if there is none."""
    text = _plain(text)
    if boxed := _BOXED.findall(text):
        numbers = _numbers(boxed[-1].rpartition("=")[2])
        return numbers[0] if len(numbers) == 1 else None
    if marked := _HASHES.findall(text):
        return next(iter(_numbers(marked[-1])), None)
    return next(reversed(_numbers(text)), None)


def gold_number(answer: str) -> Fraction | None:
    """Return a gold answer's number. Several numbers with no words around them, as in (2, 7), give None."""
    is_a_solution = re.search(r"[^\W\d_]{2}|[=#]", answer)
    return number_in(answer) if is_a_solution or len(numbers_in(answer)) == 1 else None


def numbers_in(text: str) -> list[Fraction | None]:
    """Return every number in a text, with None for one that is only part of an expression, such as a power."""
    return _numbers(_plain(text))


def _plain(text: str) -> str:
    for written, meant in _SAME_AS.items():
        text = text.replace(written, meant)
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    return _UNIT.sub("", _FRACTION.sub(r"\1/\2", text))


def _numbers(text: str) -> list[Fraction | None]:
    """Do the work of `numbers_in` on a text that `_plain` has cleaned."""
    values: list[Fraction | None] = []
    for found in _NUMBER.finditer(text):
        is_a_part = _BEFORE.search(text[max(found.start() - 6, 0) : found.start()]) or _AFTER.match(text, found.end())
        values.append(None if is_a_part else _value(found))
    return values


def _value(found: re.Match[str]) -> Fraction:
    value = Fraction(found["digits"].replace(",", "")) * Fraction(10) ** int(found["power"] or 0)
    value = value / int(found["under"] or 1) + int(found["whole"] or 0)
    return -value if found["minus"] else value


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    golds = [number for answer in item.answers if (number := gold_number(answer)) is not None]
    if not golds:
        raise Unscorable("its answer is not a number")
    text = (prediction.text or "").strip()
    said = number_in(extracted(text, settings) or "")
    scored = ScoredItem.of(item, text, correct=said in golds)
    scored.extracted = None if said is None else _written(said)
    return scored


def _written(number: Fraction) -> str:
    """Spell a number in one fixed way, such as 18, 0.25 or 1/3."""
    is_a_short_decimal = number.denominator > 1 and 10**6 % number.denominator == 0 and abs(number) < 10**9
    return str(float(number) if is_a_short_decimal else number)


SCORER = Scorer(request="generate", score=_score, max_new_tokens=256)
