"""Turn a source's rows into samples with its format, and find the columns and keys that nothing reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenkiln.chat import spellings
from tokenkiln.chat.messages import NOT_TEXT, Chat, read_parts
from tokenkiln.chat.tools import read_tools, without_padding
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import (
    MALFORMED,
    Row,
    as_text,
    find_column,
    is_empty,
    normalize_name,
    text_of,
    to_json_text,
    unwrap_json,
)
from tokenkiln.data.formats import FORMATS
from tokenkiln.data.formats.base import CHAT_FIELDS, Fields, FormattingConfig, Passage, Sample, column_names
from tokenkiln.data.formats.labels import REJECTED, answers_as_rejected, drop_if_labelled_bad
from tokenkiln.data.row_template import RowTemplate

_MOST_LAYOUTS = 1000


@dataclass(frozen=True)
class _Layout:
    """What each column of a row is for. Most files have one set of columns, so this is worked out once."""

    fields: dict[str, list[str]]
    reported: list[str]  # all but those in `ignore_columns`, and those that teachers are told
    media: list[str]
    has_chat_fields: bool
    prompt_parts: list[str]  # columns that no field takes, though by their names they belong to the prompt
    rejected: str | None  # the column with a preference pair's bad answer


class Converter:
    """A function from rows to samples. With `answer_optional`, a model will write the answers, so a row needs none."""

    def __init__(self, options: FormattingConfig, answer_optional: bool = False) -> None:
        self._options, self._format, self._answer_optional = options, FORMATS[options.format], answer_optional
        self._ignored = {normalize_name(name) for name in options.ignore_columns}
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._for_teachers = teachers_system_prompt("teacher_only.system", options)

    def __call__(self, row: Row) -> tuple[list[Sample], set[str]]:
        """Return a row's samples, and the names of its columns and keys that no sample uses."""
        layout = self._layouts.get(tuple(row)) or self._lay_out(tuple(row))
        fields, samples = Fields(row, layout.fields, self._options, self._answer_optional), []
        try:
            is_simple = not (layout.media or layout.has_chat_fields)
            for sample in self._format.convert(fields) if is_simple else self._samples(row, fields, layout):
                samples.append(sample)
        except DroppedRow as dropped:
            samples.append(dropped)
        if self._for_teachers:
            _add_for_teachers(self._for_teachers(row), samples)
        for column in layout.reported:
            if column not in fields.taken and not is_empty(row[column]):
                fields.unread.add(column)
        for column in layout.prompt_parts:
            _require_in_prompt(column, row[column], samples, self._options.format)
        if layout.rejected and not self._answer_optional and answers_as_rejected(row, layout.rejected, samples):
            samples = [DroppedRow(REJECTED, f"its answer is the one in {layout.rejected}")]
        return samples, fields.unread

    def read_values(self, row: Row) -> list[object]:
        """Return the values of those columns of a row that the format has a field for."""
        try:
            layout = self._layouts.get(tuple(row)) or self._lay_out(tuple(row))
        except KilnError:  # a row that a filter leaves out need not fit the format
            return list(row.values())
        return [row[columns[0]] for columns in layout.fields.values() if columns]

    def is_ignored(self, name: str) -> bool:
        """Say whether `ignore_columns` lists this column or key."""
        return normalize_name(name) in self._ignored

    def _lay_out(self, columns: tuple[str, ...]) -> _Layout:
        renamed = self._options.fields
        free = [column for column in columns if not self.is_ignored(column)]
        reported, fields = list(free), {}
        # A column serves one field, and goes first to a field that the user has given it to.
        for name in dict.fromkeys((*renamed, *self._format.all_fields)):
            among = columns if name in renamed else free
            found = [find_column(among, spelling) for spelling in column_names(name, renamed)]
            fields[name] = [column for column in found if column is not None]
            free = [column for column in free if column not in fields[name]]
        if self._for_teachers:
            told = {find_column(columns, name) for name in self._for_teachers.columns.values()}
            free, reported = ([column for column in each if column not in told] for each in (free, reported))
        media = [column for column in free if normalize_name(column) in spellings.MEDIA and self._format.makes_chats]
        has_one_prompt = self._options.format in ("alpaca", "prompt_answer", "preference")
        parts = [column for column in free if normalize_name(column) in spellings.PART_OF_PROMPT and has_one_prompt]
        rejected = next((column for column in free if normalize_name(column) == "rejected"), None)
        layout = _Layout(fields, reported, media, any(fields.get(name) for name in CHAT_FIELDS), parts, rejected)
        if len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[columns] = layout
        return layout

    def _samples(self, row: Row, fields: Fields, layout: _Layout) -> Iterator[Sample]:
        for column in layout.media:
            if not is_empty(row[column]) and row[column] != "[]":
                raise DroppedRow(NOT_TEXT, f"it has {column}. If the text stands alone, add that to ignore_columns")
        if layout.has_chat_fields:
            drop_if_labelled_bad(fields)
        for sample in self._format.convert(fields):
            if layout.has_chat_fields and isinstance(sample, Chat | Passage):
                chat = sample if isinstance(sample, Chat) else sample.chat
                _add_system(fields, chat)
                _add_tools(fields, chat)
                _add_variables(fields, chat)
            yield sample


def teachers_system_prompt(key: str, options: FormattingConfig) -> RowTemplate | None:
    """Compile a source's `teacher_only.system`, if it has one. `key` names it in errors."""
    source = options.teacher_only.system
    return RowTemplate(key, source, options.fields) if source else None


def _add_for_teachers(value: object, samples: list[Sample]) -> None:
    system = to_json_text(value) if (text := as_text(value)) is None else text
    for sample in samples if system.strip() else ():
        if isinstance(sample, Chat | Passage):
            chat = sample if isinstance(sample, Chat) else sample.chat
            chat.teacher_only = replace(chat.teacher_only, system=system)


def _require_in_prompt(column: str, value: object, samples: list[Sample], kind: str) -> None:
    """Refuse a row whose answer would be trained without the text that it may be about."""
    if not (isinstance(value, str) and isinstance(chat := samples[0], Chat)):
        return
    if not any(value.strip() in message["content"] for message in chat.messages):
        raise KilnError(
            f'its "{column}" may belong to the prompt, but no field reads it. To put it after the request, use '
            f"format: {'preference' if kind == 'preference' else 'alpaca'} with fields: {{input: {column}}}. "
            "To train without it, add it to ignore_columns."
        )


def _add_system(row: Fields, chat: Chat) -> None:
    value = row.get("system")
    if isinstance(value, dict):  # a message, as in Gemini's API
        value = next((value[key] for key in spellings.CONTENT if key in value), value)
    system = read_parts(value, row.unread).text if isinstance(value, list) else text_of(value, "system", needed=False)
    if not system.strip():
        return
    if not (chat.messages and chat.messages[0]["role"] == "system"):
        chat.messages.insert(0, {"role": "system", "content": system})
    elif chat.messages[0]["content"].strip() != system.strip():
        row.put_back("system")


def _add_tools(row: Fields, chat: Chat) -> None:
    bare = row.options.format == "sharegpt" or normalize_name(row.column("tools") or "") == "functions"
    if tools := read_tools(row.get("tools"), wrap_bare=bare):
        chat.tools = without_padding(tools, chat.messages)


def _add_variables(row: Fields, chat: Chat) -> None:
    variables = unwrap_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise DroppedRow(MALFORMED, "chat_template_kwargs is not an object")
    chat.variables = {name: value for name, value in variables.items() if value is not None}
    documents = row.get("documents")
    if isinstance(documents, str) and documents.startswith("["):
        documents = unwrap_json(documents, "documents")
    if not isinstance(documents, list):
        row.put_back("documents")
    elif documents:
        chat.variables["documents"] = documents
