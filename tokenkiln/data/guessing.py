"""Guess from a file's first rows which `format` and `fields` fit it, for `tokenkiln inspect`.

A column's name says most. Where it says nothing, the column's values and its place do.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from tokenkiln.chat import spellings
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import Row, as_text, is_empty, normalize_name, objects
from tokenkiln.core.settings import Options
from tokenkiln.data.formats import FORMATS
from tokenkiln.data.formats.base import CHAT_FIELDS, column_names
from tokenkiln.data.formats.conversations import holds_messages
from tokenkiln.data.formats.labels import may_be_verdicts

Kind = Literal["chat", "text", "word", "number", "id", "nested", "empty"]

# What columns are usually called, the likeliest first.
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "request", "user", "human", "input", "source", "q")
_ANSWERS = (
    *("output", "completion", "response", "answer", "solution", "reply", "target", "assistant", "bot", "summary"),
    *("translation", "chosen", "answers", "sql", "a"),
)
_CONTEXTS = ("input", "context", "passage", "document", "article", "schema")
_DOCUMENTS = ("text", "content", "body", "document", "article")
_BAD_ANSWERS = (*spellings.REJECTING_COLUMNS, "worse", "negative", "loser")
_NO_CONTENT = ("id", "uid", "uuid", "idx", "index", "url", "link", "date", "time", "timestamp", "model", "unnamed")
_IDENTIFIER = re.compile(r"https?://\S+|\S+@\S+\.\w+|\d{4}-\d\d-\d\d[\dT :.+Z-]*|[\w.-]*\d[\w.-]*")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_PYTHON_CHAT = re.compile(r"\[\{'(?:role|content|from|value)': ")
_MOST_READINGS = 2

# Any of these names marks a table's header, or a JSON object as a row.
KNOWN_COLUMNS = sorted(
    {*_PROMPTS, *_ANSWERS, *_CONTEXTS, *_DOCUMENTS, "messages", "conversations", "rejected"} - {"source", "q", "a"}
)


@dataclass(frozen=True)
class Column:
    """A column of the first rows, and the kind of value that most of them have there."""

    name: str
    kind: Kind
    values: list[object]  # those that are not empty

    @property
    def words(self) -> list[str]:
        """Return the words of its name."""
        return re.findall(r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name)))

    @property
    def asks(self) -> bool:
        """Say whether most of its values are questions."""
        questions = sum(str(value).rstrip().endswith(("?", "\uff1f", "\u061f")) for value in self.values)
        return questions > len(self.values) / 2


def _kind_of(value: object) -> Kind:
    with suppress(DroppedRow):
        if holds_messages(value, "") and not objects(value, "")[0].keys().isdisjoint(spellings.ROLE):
            return "chat"
    if (text := as_text(value)) is None:
        return "nested"
    if _NUMBER.fullmatch(text := text.strip()):
        return "number"
    if len(text) < 300 and _IDENTIFIER.fullmatch(text) and text.isascii():
        return "id"
    is_long = len(text.split(maxsplit=3)) > 2 or len(text.encode(errors="replace")) > 20
    return "text" if is_long else "word"


def describe_columns(rows: Sequence[Row]) -> list[Column]:
    """Return every column that any row has, in order."""
    columns: list[Column] = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if not is_empty(row.get(name))]
        kinds = Counter(map(_kind_of, values)).most_common(1)
        kind = kinds[0][0] if kinds else "empty"
        counts_rows = len(values) > 3 and any(all(str(v) == str(n) for n, v in enumerate(values, at)) for at in (0, 1))
        columns.append(Column(name, "id" if counts_rows and not columns else kind, values))
    return columns


def looks_like_a_row(names: Sequence[str]) -> bool:
    """Say whether a table's first line is data, and not its header."""
    is_sentence = [
        (name.endswith(("?", ".", "!")) and len(name.split()) > 2) or len(name.split()) > 6 for name in names
    ]
    return any(is_sentence) and not set(map(normalize_name, names)) & set(KNOWN_COLUMNS)


def _named(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have one of these names, and then those with one as a word in their name."""
    whole = [column for name in names for column in columns if column.words == [name]]
    parts = [column for name in names if len(name) > 1 for column in columns if name in column.words]
    return list({column.name: column for column in [*whole, *parts]}.values())


def _entry(kind: str, **columns: Column | None) -> Options:
    """Return a source's keys. A column that the format finds by itself needs no entry in `fields`."""
    fields = {
        field: column.name
        for field, column in columns.items()
        if column and normalize_name(column.name) not in map(normalize_name, column_names(field, {}))
    }
    return {"format": kind} | ({"fields": fields} if fields else {})


def why_nothing_fits(columns: Sequence[Column]) -> str | None:
    """Say what to do with rows of a shape that any reading would train wrongly."""
    names = {normalize_name(column.name) for column in columns}
    if any(isinstance(value, str) and _PYTHON_CHAT.match(value) for column in columns for value in column.values[:1]):
        return 'its chats are printed Python lists, and not JSON. From pandas, use to_json(orient="records").'
    if "chosen" in names or any(column.kind == "chat" for column in columns):
        return None
    if names & {"role", "speaker"} and names & {"content", "text", "message", "utterance"}:
        return "each row is one message. Group them, so that a row has a conversation's list as `messages`."
    if "winner" in names:
        return "a column says which answer won. Save the two as `chosen` and `rejected`."
    if names & {"choices", "options"} or {"a", "b", "c"} <= names:
        return (
            "these are multiple-choice rows. As a task, they take `score: choice`. To train on them, join the question "
            "and its choices in one column, and name that in fields.prompt."
        )
    if looks_like_a_row([column.name for column in columns]) and all(len(each.values) == 1 for each in columns):
        return 'its keys look like data. Save it as a list of rows, such as [{"prompt": …, "answer": …}].'
    if not guess_readings(columns):
        return (
            "no column holds text or messages. If the rows lie deeper in a JSON object, add rows_at=DOTTED.PATH. "
            "If their text is nested, flatten them first, as pandas.json_normalize does."
        )
    return None


def guess_readings(columns: Sequence[Column]) -> list[Options]:
    """Return the `format` and `fields` that fit, the likeliest first. There are two where the rows leave a doubt."""
    unique = {repr(reading): reading for reading in _readings(columns)}
    readings = list(unique.values())[:_MOST_READINGS]
    if not readings or readings[0]["format"] in ("preference", "text"):
        return readings
    used = set(readings[0].get("fields", {}).values())
    for column in columns:
        if column.name not in used and may_be_verdicts(column.name, column.values):
            labelled = readings[0] | {"fields": readings[0].get("fields", {}) | {"label": column.name}}
            return [labelled, readings[0] | {"ignore_columns": [column.name]}]
    return readings


def _readings(columns: Sequence[Column]) -> Iterator[Options]:
    extras = {normalize_name(name) for field in CHAT_FIELDS if field != "label" for name in column_names(field, {})}
    usable = [
        each for each in columns if each.kind != "empty" and normalize_name(each.name) not in {*extras, "history"}
    ]
    usable = [each for each in usable if not set(each.words) & set(_NO_CONTENT)]
    by_name = {normalize_name(column.name): column for column in usable}
    bad = [each for each in _named(usable, _BAD_ANSWERS) if each.kind in ("chat", "text", "word")]
    usable = [each for each in usable if each not in bad]
    scalars = [column for column in usable if column.kind not in ("chat", "nested")]
    if {"chosen", "rejected"} <= by_name.keys():
        is_known = by_name["chosen"].kind == "chat" or by_name.keys() & set(FORMATS["preference"].fields[2:])
        others = [column for column in scalars if column.kind == "text" and column is not by_name["chosen"]]
        yield _entry("preference", prompt=None if is_known else next(iter(_named(others, _PROMPTS) or others), None))
    elif {"context", "prompts", "responses"} <= by_name.keys():
        yield _entry("context_qa")
    elif {"context", "question"} <= by_name.keys() and (answers := _named(usable, ("answers", *_ANSWERS))):
        yield _entry("context_qa", answers=answers[0])
    elif chats := [column for column in usable if column.kind == "chat"]:
        yield from _chat_readings(chats, usable)
    else:
        yield from _text_readings(scalars, bad)


def _chat_readings(chats: list[Column], usable: list[Column]) -> Iterator[Options]:
    whole, prompts = _named(chats, ("messages", "conversations")), _named(usable, _PROMPTS)
    answers = [column for column in _named(usable, _ANSWERS) if column not in prompts[:1] and column.kind != "nested"]
    if not whole and prompts and answers:
        yield _entry("prompt_answer", prompt=prompts[0], answer=answers[0])
        return
    for column in whole[:1] or chats:
        is_sharegpt = normalize_name(column.name) == "conversations"
        yield _entry("sharegpt") if is_sharegpt else _entry("messages", messages=column)


def _text_readings(columns: list[Column], bad: list[Column]) -> Iterator[Options]:
    texts = [column for column in columns if column.kind == "text"]
    answers = _named(columns, _ANSWERS)
    asking = [column for column in columns if column not in answers and column.kind in ("text", "word")]
    # `source` is a request only beside a `target`. Elsewhere it says where a row comes from.
    prompts = [each for each in _named(asking, _PROMPTS) if each.words != ["source"] or _named(answers, ["target"])]
    prompts = prompts or [column for column in _named(columns, _PROMPTS[:5]) if column not in answers]
    likely = [column for column in asking if column in texts]
    if answers:  # of a subject and a message, the longer one is the request
        likely.sort(key=lambda column: -sum(len(str(value)) for value in column.values))
    prompt = next(iter([*prompts, *(column for column in asking if column.asks), *likely, *asking]), None)
    others = [column for column in columns if column is not prompt]
    if prompt and answers:
        yield _exchange(prompt, answers[0], others)
        if bad:
            yield _entry("preference", prompt=prompt, chosen=answers[0], rejected=bad[0])
        yield from (_exchange(prompt, other, others) for other in answers[1:] if other.kind == "text")
        yield from (_exchange(other, answers[0], []) for other in likely if not prompts and other is not prompt)
        return
    documents = _named(texts, _DOCUMENTS)
    filled = [each for each in others if prompt and 2 * len(each.values) > len(prompt.values)]
    unnamed = [each for kind in ("text", "word", "number") for each in filled if each.kind == kind]
    if documents and not prompts:
        if labels := _named(unnamed, ("label", "class", "category", "sentiment", "intent")):
            yield _exchange(documents[0], labels[0], [])
        yield from (_entry(kind, text=documents[0]) for kind in ("text", "continuation"))
    elif prompt and unnamed:
        yield from (_exchange(prompt, other, others) for other in unnamed)
        if not (prompts or prompt.asks) and unnamed[0].kind == prompt.kind:  # only their order tells them apart
            yield _exchange(unnamed[0], prompt, [])
    elif document := prompt or next(iter(columns), None):
        yield _entry("text", text=document)


def _exchange(prompt: Column, answer: Column, others: list[Column]) -> Options:
    given = next((column for column in _named(others, _CONTEXTS) if len(column.words) == 1 and column != answer), None)
    if given or prompt.words == ["instruction"]:
        return _entry("alpaca", instruction=prompt, input=given, output=answer)
    return _entry("prompt_answer", prompt=prompt, answer=answer)
