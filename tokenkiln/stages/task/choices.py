"""Which choice an answer names: by its text, its letter or its number."""

import re
import string
from collections.abc import Sequence

from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.rows.values import EXACT, as_text
from tokenkiln.util.errors import KilnError

_MEANINGS = {"text": "text", "index": "index (from 0)", "index_from_1": "index (from 1)", "letter": "letter"}


def read_choices(value: object) -> list[str]:
    try:
        value = EXACT.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or len(value) < 2:
        raise KilnError(
            'choices must give a list of two or more, such as "{{ [a, b] }}" or "{{ options.split(\';\') }}".'
        )
    texts = [as_text(choice) for choice in value]
    if None in texts:
        raise KilnError("a choice is a list or an object, not text.")
    return [text or "" for text in texts]


def _label(answer: str) -> str:
    return answer.strip().strip("().").upper()


def _number(answer: str) -> int | None:
    found = re.fullmatch(r"([0-9]{1,9})(\.0+)?", _label(answer))  # a spreadsheet may have written 2 as 2.0
    return int(found[1]) if found else None


class AnswerReader:
    """One row cannot show whether its number counts from 0 or from 1, so all rows decide that together."""

    def __init__(self, key: str, answer_is: str, items: Sequence[TaskItem]) -> None:
        self._key, self.warning = key, ""
        self._ways = [answer_is] if answer_is != "auto" else ["text", self._counting(items), "letter"]

    def _counting(self, items: Sequence[TaskItem]) -> str:
        numbers = [
            (number, len(item.choices))
            for item in items
            for answer in item.answers
            if answer not in item.choices and (number := _number(answer)) is not None
        ]
        if not numbers or any(number == 0 for number, _ in numbers):
            return "index"
        if any(number == count for number, count in numbers):
            return "index_from_1"
        if any(_number(answer) == len(item.choices) for item in items for answer in item.answers):
            return "index_from_1"  # that answer is also a choice's text, and `chosen` refuses it if the two differ
        self.warning = (
            "no answer is 0 and none is the number of choices, so they may count from 1. They are read from 0. "
            f"Set {self._key}.answer_is to index or index_from_1"
        )
        return "index"

    def chosen(self, answer: str, choices: list[str]) -> str:
        number = _number(answer)
        readings = {
            "text": answer if answer in choices else None,
            "index": dict(enumerate(choices)).get(-1 if number is None else number),
            "index_from_1": dict(enumerate(choices, 1)).get(number or 0),
            "letter": dict(zip(string.ascii_uppercase, choices, strict=False)).get(_label(answer)),
        }
        found = {way: choice for way in self._ways if (choice := readings[way]) is not None}
        if len(set(found.values())) > 1:
            raise KilnError(f"the answer could be a choice's {' or its '.join(found)}. Set {self._key}.answer_is.")
        if not found:
            ways = " or ".join(_MEANINGS[way] for way in self._ways)
            advice = (
                f" If they count from 1, set {self._key}.answer_is: index_from_1." if number == len(choices) else ""
            )
            raise KilnError(f"the answer is not the {ways} of one of the {len(choices)} choices.{advice}")
        return next(iter(found.values()))
