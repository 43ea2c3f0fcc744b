"""Keep answers that a row marks as bad out of training.

A label such as `false` or `rejected` can only be a verdict, so its row is dropped. One such as 0 or "no" may as well
be a class. Only the whole column shows which: if it has nothing but such values, the user must say.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from tokenkiln.chat import spellings
from tokenkiln.chat.messages import Chat, Message
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import Row, as_text, cell, normalize_name, objects
from tokenkiln.data.formats.base import Fields, Sample

REJECTED = "labelled as a bad answer"
REJECTED_OR_CLASS = "labelled as a bad answer, or with what the answer says"

_WORDS = spellings.VERDICTS | spellings.VERDICTS_OR_CLASSES | {"1": True, "0": False, "-1": False}
_NUMBER = re.compile(r"(?:\+|(-))?0*([01])(?:[.,]0*)?")
_LONGEST_LABEL = 40
_LONGEST_CLASS = 8  # words in an answer that only states a class


def _spelt(value: object) -> str:
    """Bring a label into one spelling, such as 1 for "+1.0" and thumbs_up for "Thumbs up"."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = as_text(value)
    text = "a list or an object" if text is None else text.strip()[:_LONGEST_LABEL]
    if number := _NUMBER.fullmatch(text):
        return "0" if number[2] == "0" else f"{number[1] or ''}1"
    return text if text == "-" else normalize_name(text.rstrip(".!\N{VARIATION SELECTOR-16}"))


def drop_if_labelled_bad(row: Fields) -> None:
    """Raise DroppedRow if the row's `label` says that its answer is bad. One that may be a class is left unread."""
    column, label = row.column("label"), _spelt(row.get("label"))
    is_verdict = normalize_name(column or "") != "label" or "label" in row.options.fields
    is_good = (_WORDS if is_verdict else spellings.VERDICTS).get(label)
    answer = None if is_verdict or is_good is None else row.get("answer") or row.get("output")
    if label not in ("true", "false") and answer and label == _spelt(answer):
        is_good = None  # the row teaches a model to give this very label
    if is_good is False:
        words = re.findall(r"\w+", (as_text(answer) or "").lower())
        says_so = len(words) <= _LONGEST_CLASS and any(_WORDS.get(word) is False for word in words)
        reason = REJECTED_OR_CLASS if says_so else REJECTED
        raise DroppedRow(reason, f"{column} is {label}. If that means something else, add it to ignore_columns")
    if is_good is None and is_verdict and label not in spellings.NO_LABEL:
        raise DroppedRow("its label is neither good nor bad", f"{column} is {label}. To choose by it, use where")
    if is_good is None:
        row.put_back("label")


def require_no_class_dropped(key: str, reasons: Collection[str]) -> None:
    """Raise an error if all answers with a bad label say "no" or the like, so that the label may be their class."""
    if REJECTED_OR_CLASS in reasons and REJECTED not in reasons:
        raise KilnError(
            f"{key}: each answer whose label is false or bad says so itself, so label may be a class, or may mark bad "
            f"answers. To leave those out, {_remedy(key, 'label')}. To train all rows, set "
            f"{key}.ignore_columns: [label]."
        )


def _last_text(value: object) -> object:
    """Return the text of an answer, which may be the last of a list of messages."""
    with suppress(DroppedRow, IndexError, StopIteration):
        last = objects(value, "")[-1]
        return next(last[key] for key in spellings.CONTENT if key in last)
    return value


def answers_as_rejected(row: Row, column: str, samples: list[Sample]) -> bool:
    """Say whether a row's conversation ends with the answer that its preference pair rejects."""
    rejected, chat = _last_text(row[column]), samples[0] if samples else None
    if not (rejected and isinstance(chat, Chat) and chat.messages and chat.messages[-1]["content"] == rejected):
        return False
    return _last_text(cell(row, "chosen")) != rejected


@lru_cache(maxsize=4096)
def _good_when(name: str) -> bool | None:
    """Return which verdict marks a good answer in a column or a message's key, or None if it holds no verdicts."""
    last = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]))
    words = {last, *last.split("_")}
    if words.intersection(spellings.REJECTING_COLUMNS):
        return False
    return True if words.intersection(spellings.VERDICT_COLUMNS) else None


def may_be_verdicts(name: str, values: Iterable[object]) -> bool:
    """Say whether a column with these values could mark good answers, as well as hold classes."""
    labels = set(map(_spelt, values)) - set(spellings.NO_LABEL)
    is_plain = normalize_name(name) == "kto_tag" or (
        normalize_name(name) == "label" and labels <= {*spellings.VERDICTS}
    )
    return bool(_good_when(name) and labels) and labels <= _WORDS.keys() and not is_plain


def _possible_labels(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield a column, or the keys inside it such as meta.label, if its name suggests verdicts."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _possible_labels(f"{name}.{key}", inner)
    elif _good_when(name) is not None:
        yield name, value


@dataclass
class _Column:
    first_rows: dict[str, int] = field(default_factory=dict)  # each possible verdict → the first row that has it
    has_classes: bool = False  # some value is no verdict
    repeats_answers: bool = True  # each value is its row's answer, as in data that teaches to classify


class UnreadLabels:
    """The values of those unread columns and keys whose names suggest verdicts."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}

    def add_row(self, number: int, row: Row, samples: list[Sample], unread: Iterable[str]) -> None:
        """Note the labels among a row's unread columns, if the row gives a chat."""
        for name in unread:
            for place, value in _possible_labels(name, row[name]) if name in row else ():
                for chat in samples:
                    if isinstance(chat, Chat) and chat.messages:
                        self._add(place, number, value, chat.messages[-1])

    def add_messages(self, number: int, messages: list[Message], trained: Sequence[int], unread: Iterable[str]) -> None:
        """Note the labels among the unread keys of a chat's trained messages."""
        for name in unread:
            for i in trained if _good_when(name) is not None else ():
                self._add(name, number, messages[i].get(name.removeprefix("messages.")), messages[i])

    def _add(self, name: str, number: int, value: object, answer: Message) -> None:
        column, label = self._columns.setdefault(name, _Column()), _spelt(value)
        if label in _WORDS:
            column.first_rows.setdefault(label, number)
            column.repeats_answers &= label[0].isalpha() and label == _spelt(answer["content"])
        elif label not in spellings.NO_LABEL:
            column.has_classes = True

    def update(self, later: "UnreadLabels") -> None:
        """Add what later rows have."""
        for name, theirs in later._columns.items():
            column = self._columns.setdefault(name, _Column())
            column.first_rows = theirs.first_rows | column.first_rows
            column.has_classes |= theirs.has_classes
            column.repeats_answers &= theirs.repeats_answers

    def require_no_verdicts(self, key: str, ignored: Collection[str], in_where: Collection[str]) -> None:
        """Raise an error if a column may say that some answers are bad, and no setting says what it means."""
        for name, column in sorted(self._columns.items()):
            bad = [row for label, row in column.first_rows.items() if _WORDS[label] != _good_when(name)]
            is_plain = any(spellings.VERDICTS.get(label) is False for label in column.first_rows)  # as "incorrect" is
            whole = name if name.startswith("messages.") else name.partition(".")[0]
            if not bad or (column.has_classes and not is_plain) or column.repeats_answers or _is_among(whole, ignored):
                continue
            if len(column.first_rows) == 1 and _is_among(whole, in_where):  # the user has chosen these very rows
                continue
            raise KilnError(
                f"{key}: {name} has {'' if column.has_classes else 'only '}{' and '.join(sorted(column.first_rows))}, "
                "so it may be a class, or may mark "
                f"the answer in row {min(bad):,} as bad. To leave bad answers out, {_remedy(key, name)}. "
                f"To train all rows, set {key}.ignore_columns: [{whole}]."
            )


def _is_among(name: str, names: Iterable[str]) -> bool:
    return normalize_name(name) in map(normalize_name, names)


def _remedy(key: str, name: str) -> str:
    if name.startswith("messages."):
        return "give those messages weight: 0"
    if "." in name:
        return f'set {key}.where, as in "{"" if _good_when(name) else "not "}{name}"'
    if _good_when(name):
        return f"set {key}.fields: {{label: {name}}}"
    return f'set {key}.where, as in "not {normalize_name(name)}"'
