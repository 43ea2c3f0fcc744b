"""What a row format is given, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tokenkiln.config.schema import Formatting, Options
from tokenkiln.rows.formats import spellings
from tokenkiln.rows.values import EXACT, Row, as_text, too_deep
from tokenkiln.util.errors import DroppedRow

MALFORMED = "malformed"
NOT_TEXT = "content that is not text"

# Chat templates read any key that they like, so these stay the mappings that the user wrote.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(slots=True)
class Chat:
    messages: list[Message]  # `weight: 0` on one leaves it untrained
    tools: Tools = None
    variables: Options = field(default_factory=dict)  # this row's own for the template, such as `documents`
    group: str | None = None  # examples with the same group stay in one split
    cut: bool = False  # the last answer is incomplete, so no terminator may follow it
    trained: Sequence[int] = ()  # the messages to train. A format leaves this to `training.examples_of`


@dataclass(slots=True)
class Document:
    """Text that is trained as it is."""

    text: str


@dataclass(slots=True)
class Passage:
    """Text that is still to be cut, by tokens, into a prompt and its continuation. Those will end `chat`."""

    text: str
    chat: Chat = field(default_factory=lambda: Chat([]))


Sample = Chat | Document | Passage | DroppedRow


class Fields:
    """A row, read by a format's own field names. A column that the format never asks for is reported as unread."""

    __slots__ = ("_columns", "_row", "open_answer", "options", "taken", "unread")

    def __init__(self, row: Row, columns: Mapping[str, list[str]], options: Formatting, open_answer: bool) -> None:
        """`columns` has those of the row's columns that can stand for each field."""
        self._row, self._columns, self.options = row, columns, options
        self.open_answer = open_answer  # a model will write it, so the row needs none
        self.taken: set[str] = set()
        self.unread: set[str] = set()  # keys inside the columns that were taken

    def column(self, name: str) -> str | None:
        for column in self._columns.get(name, ()):
            if self._row[column] is not None:
                return column
        return None

    def get(self, name: str) -> Any:
        for column in self._columns.get(name, ()):
            if (value := self._row[column]) is not None:
                self.taken.add(column)
                return value
        return None

    def put_back(self, name: str) -> None:
        """For a field that was read, and turns out to have no use."""
        self.taken.discard(self.column(name) or "")

    def text(self, name: str, needed: bool = True) -> str:
        return text_of(self.get(name), name, needed)


@dataclass(frozen=True)
class RowFormat:
    fields: tuple[str, ...]
    required: tuple[tuple[str, ...], ...]  # a row must have every field of one of these
    convert: Callable[[Fields], Iterable[Sample]]
    makes_chats: bool = True  # then a row may have the fields in `CHAT_FIELDS` too
    answer_fields: tuple[str, ...] | None = None  # that `generate` makes optional. None if it has no prompts for that

    @property
    def all_fields(self) -> tuple[str, ...]:
        return (*self.fields, *CHAT_FIELDS) if self.makes_chats else self.fields

    def required_columns(self, renamed: Mapping[str, str], open_answer: bool = False) -> list[list[str]]:
        """Each set of columns that is enough, the usual one first."""
        optional = (self.answer_fields or ()) if open_answer else ()
        required = [[name for name in fields if name not in optional] for fields in self.required]
        options = (product(*(column_names(name, renamed) for name in fields)) for fields in required)
        return [list(columns) for option in options for columns in option]


CHAT_FIELDS = ("system", "tools", "chat_template_kwargs", "documents", "label")


def column_names(name: str, renamed: Mapping[str, str]) -> tuple[str, ...]:
    return (renamed[name],) if name in renamed else (name, *spellings.COLUMNS.get(name, ()))


def text_of(value: object, name: str, needed: bool = True) -> str:
    text = as_text(value)
    if text is None:
        raise DroppedRow(MALFORMED, f"{name} is a list or an object, not text")
    if needed and (not text or text.isspace()):
        raise DroppedRow(f"empty {name}")
    return text


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_flag(value: object) -> bool | None:
    """True or false as JSON, a spreadsheet or a number spells it. None for anything else."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(
        str(value).strip().lower()
    )


def take(mapping: Row, keys: Iterable[str]) -> Any:
    """Removes and gives the value of the first of these keys that has one."""
    for key in keys:
        if not is_empty(mapping.get(key)):
            return mapping.pop(key)
    return None


def unwrap_json(value: object, name: str) -> Any:
    """A list or an object, which CSV files and many data sets hold as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = EXACT.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise DroppedRow(MALFORMED, f"{name} is text, but not JSON") from None
    if isinstance(parsed, dict | list) and too_deep(parsed):
        raise DroppedRow(MALFORMED, f"{name} is nested too deeply")
    return parsed


def objects(value: object, name: str) -> list[Row]:
    """A list of objects. The list or its objects may be JSON text, and a single object needs no list around it."""
    value = unwrap_json(value, name)
    if value is None:
        return []
    items = [unwrap_json(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise DroppedRow(MALFORMED, f"{name} is not a list of objects")
    return items


def exchange(instruction: str, given: str, answer: str) -> list[Message]:
    """One user turn and its answer. The built-in templates lay out `instruction` and `input` themselves."""
    if instruction.strip() and given and not given.isspace():
        user = {"role": "user", "content": f"{instruction}\n\n{given}", "instruction": instruction, "input": given}
    else:
        user = {"role": "user", "content": instruction if instruction.strip() else given}
    return [user, {"role": "assistant", "content": answer}]
