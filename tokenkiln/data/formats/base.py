"""What a row format is given, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any, Literal

from tokenkiln.chat import spellings
from tokenkiln.chat.messages import Chat, Message
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import Row, normalize_name, text_of
from tokenkiln.core.settings import Choice, Count, Many, Options, Range, Settings, Switch

CHAT_FIELDS = ("system", "tools", "chat_template_kwargs", "documents", "label")


@dataclass(frozen=True, kw_only=True)
class ContinuationConfig(Settings):
    """The keys of `format: continuation`, which say where to cut a document."""

    cut: Choice[Literal["tokens", "words"]] = "tokens"
    prompt_fraction: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.3
    min_tokens: Annotated[int, Range(2)] = 8
    min_words: Count = 50
    max_words: Count = 1000
    instruction: str | None = None


@dataclass(frozen=True, kw_only=True)
class TeacherOnlyConfig(Settings):
    """A source's `teacher_only`: what its teachers and its writer are told, and a student is not."""

    system: str | None = None
    context: bool = False


@dataclass(frozen=True, kw_only=True)
class FormattingConfig(ContinuationConfig):
    """A source's keys that say how its rows become examples."""

    format: str
    fields: dict[str, str] = field(default_factory=dict)
    ignore_columns: Many[str] = field(default_factory=list)
    system: str | None = None
    train_on: Choice[Literal["assistant", "last", "all"]] = "assistant"
    split_turns: Switch = "auto"
    special_tokens: Choice[Literal["text", "parse"]] = "text"
    reasoning_as: str | None = None
    template_args: Options = field(default_factory=dict)
    teacher_only: TeacherOnlyConfig = TeacherOnlyConfig()

    @property
    def has_teacher_only(self) -> bool:
        """Say whether teachers get any text that a student does not."""
        return bool(self.teacher_only.system or self.teacher_only.context)

    @property
    def cuts_passages(self) -> bool:
        """Say whether each row is cut by its tokens into a prompt and a continuation."""
        return self.format == "continuation" and self.cut == "tokens"

    @property
    def reads_documents(self) -> bool:
        """Say whether each row is running text, which may be split at any token."""
        return self.format == "text" or self.cuts_passages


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

    __slots__ = ("_columns", "_row", "answer_optional", "options", "taken", "unread")

    def __init__(
        self, row: Row, columns: Mapping[str, list[str]], options: FormattingConfig, answer_optional: bool
    ) -> None:
        """Wrap a row. `columns` maps each field to the row's columns that can stand for it, the preferred first."""
        self._row, self._columns, self.options = row, columns, options
        self.answer_optional = answer_optional  # a model will write it, so the row needs none
        self.taken: set[str] = set()
        self.unread: set[str] = set()  # keys inside the columns that were taken

    def column(self, name: str) -> str | None:
        """Return the column that holds a field, or None. This does not count as reading it."""
        for column in self._columns.get(name, ()):
            if self._row[column] is not None:
                return column
        return None

    def get(self, name: str) -> Any:
        """Return a field's value or None, and count its column as read."""
        for column in self._columns.get(name, ()):
            if (value := self._row[column]) is not None:
                self.taken.add(column)
                return value
        return None

    def put_back(self, name: str) -> None:
        """Count a field's column as unread again, because the format has no use for its value."""
        self.taken.discard(self.column(name) or "")

    def unknown_sentence(self) -> str | None:
        """Return a column that has several words, and that is neither a field's nor in `ignore_columns`."""
        known = [*self.options.ignore_columns, *(column for own in self._columns.values() for column in own)]
        for column, value in self._row.items():
            is_sentence = isinstance(value, str) and len(value.split(maxsplit=2)) > 1
            if is_sentence and normalize_name(column) not in map(normalize_name, known):
                return column
        return None

    def text(self, name: str, needed: bool = True) -> str:
        """Return a field as text. Raise DroppedRow if it is not text, or is `needed` and blank."""
        return text_of(self.get(name), name, needed)


@dataclass(frozen=True)
class RowFormat:
    """A value of `format`: the fields that it reads from a row, and the function that converts them."""

    fields: tuple[str, ...]
    required: tuple[tuple[str, ...], ...]  # a row must have every field of one of these
    convert: Callable[[Fields], Iterable[Sample]]
    makes_chats: bool = True  # then a row may have the fields in `CHAT_FIELDS` too
    # The fields that a row may lack under `generate`. None if the format does not support `generate`.
    answer_fields: tuple[str, ...] | None = None

    @property
    def all_fields(self) -> tuple[str, ...]:
        """Return the format's own fields and, if it makes chats, those that any chat may have."""
        return (*self.fields, *CHAT_FIELDS) if self.makes_chats else self.fields

    def required_columns(self, renamed: Mapping[str, str], answer_optional: bool = False) -> list[list[str]]:
        """Return each set of columns that is enough for a row, the usual set first."""
        optional = (self.answer_fields or ()) if answer_optional else ()
        required = [[name for name in fields if name not in optional] for fields in self.required]
        options = (product(*(column_names(name, renamed) for name in fields)) for fields in required)
        return [list(columns) for option in options for columns in option]


def column_names(name: str, renamed: Mapping[str, str]) -> tuple[str, ...]:
    """Return the columns that can stand for a field: the one in `renamed`, or else its usual spellings."""
    return (renamed[name],) if name in renamed else (name, *spellings.COLUMNS.get(name, ()))


def exchange(instruction: str, given: str, answer: str) -> list[Message]:
    """Build one user message and its answer. The built-in templates lay out `instruction` and `input` themselves."""
    if instruction.strip() and given and not given.isspace():
        user = {"role": "user", "content": f"{instruction}\n\n{given}", "instruction": instruction, "input": given}
    else:
        user = {"role": "user", "content": instruction if instruction.strip() else given}
    return [user, {"role": "assistant", "content": answer}]
