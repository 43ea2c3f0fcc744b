"""What a row format is given, and what it gives back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenkiln.config.schema import Formatting
from tokenkiln.rows.values import EXACT, Row, as_text, cell, too_deep
from tokenkiln.util.errors import DroppedRow

MALFORMED = "malformed"

# Chat templates read any key that they like, so these stay the mappings that the user wrote.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: Tools = None
    group: str | None = None  # examples with the same group stay in one split
    cut: bool = False  # the last answer is incomplete, so no terminator may follow it


@dataclass(slots=True)
class Document:
    """Text that is trained as it is."""

    text: str


@dataclass(slots=True)
class Passage:
    """Text that is still to be cut, by tokens, into a prompt and its continuation."""

    text: str


Sample = Chat | Document | Passage | DroppedRow


class Fields:
    """A row, read by a format's own field names."""

    def __init__(self, row: Row, options: Formatting) -> None:
        self._row, self.options = row, options

    def get(self, name: str) -> Any:
        return cell(self._row, self.options.fields.get(name, name))

    def text(self, name: str, needed: bool = True) -> str:
        return text_of(self.get(name), name, needed)


@dataclass(frozen=True)
class RowFormat:
    fields: tuple[str, ...]
    required: tuple[tuple[str, ...], ...]  # a row must have every field of one of these
    convert: Callable[[Fields], Iterable[Sample]]


def text_of(value: object, name: str, needed: bool = True) -> str:
    text = as_text(value)
    if text is None:
        raise DroppedRow(MALFORMED, f"{name} is a list or an object, not text")
    if needed and (not text or text.isspace()):
        raise DroppedRow(f"empty {name}")
    return text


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


def exchange(instruction: str, given: str, answer: str) -> list[Message]:
    """One user turn and its answer. The built-in templates lay out `instruction` and `input` themselves."""
    if instruction.strip() and given and not given.isspace():
        user = {"role": "user", "content": f"{instruction}\n\n{given}", "instruction": instruction, "input": given}
    else:
        user = {"role": "user", "content": instruction if instruction.strip() else given}
    return [user, {"role": "assistant", "content": answer}]
