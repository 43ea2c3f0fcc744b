"""The output's final number equals the gold one, however each is written."""

from fractions import Fraction

from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig, Unscorable, extracted


def number_in(text: str) -> Fraction | None:
    """Return the value of an output's final answer, or None if it has none or that is not one number."""
    from tokenkiln.evaluation.answers import final, values

    return values.one_value(final.final_answer(text))


def gold_number(answer: str) -> Fraction | None:
    """Return a gold answer's number. Several numbers with no words around them, as in (2, 7), give None."""
    from tokenkiln.evaluation.answers import final, values

    return values.one_value(final.gold_answer(answer))


def numbers_in(text: str) -> list[Fraction | None]:
    """Return every number in a text, with None for an expression, such as a power."""
    from tokenkiln.evaluation.answers import values

    return values.all_values(text)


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
