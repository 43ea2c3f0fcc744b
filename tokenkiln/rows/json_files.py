"""JSON Lines, and JSON documents that hold an array of rows."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TextIO

from tokenkiln.config.plans import RowsPlan
from tokenkiln.rows import advice
from tokenkiln.rows.json_stream import JsonStream, TooLarge, broken_json
from tokenkiln.rows.text_files import lines
from tokenkiln.rows.values import TOO_LARGE, Located, Row, missing_columns, parse
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.terminal import warn
from tokenkiln.util.text import quoted


def read_jsonl(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    for number, line in enumerate(lines(file), 1):
        if line.startswith("["):
            raise KilnError(f"line {number} starts an array, not a row. If the file is one array, set file_type: json.")
        if not line.isspace():
            try:
                yield f"line {number}", parse(line.rstrip("\n"))
            except (ValueError, RecursionError) as error:
                raise broken_json(error, number) from None


def read_json(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    """One document, or several in a row: many tools write JSON Lines under the name .json."""
    stream, count = JsonStream(file), 0
    path = plan.reading.rows_at.split(".") if plan.reading.rows_at else []
    while first := stream.peek():
        line = stream.line
        if first == "[" and not plan.reading.rows_at:
            rows = stream.elements()
        else:
            try:
                document = stream.value()
            except TooLarge:
                if first != "{":
                    raise
                rows = _rows_of_a_large_object(stream, path, plan)
            else:
                if (count or stream.peek()) and not plan.reading.rows_at:
                    count += 1
                    yield f"line {line}", document
                    continue
                rows = _rows_of(document, plan)
        for row in rows:
            is_squad = isinstance(row, dict) and "paragraphs" in row and missing_columns(row, plan.columns)
            for each in _squad_questions(row) if is_squad else [row]:
                count += 1
                yield f"row {count}", each


def _rows_of(document: Any, plan: RowsPlan) -> Iterator[Any]:
    if plan.reading.rows_at:
        for key in plan.reading.rows_at.split("."):
            if not isinstance(document, dict) or key not in document:
                raise _no_such_key(key, document if isinstance(document, dict) else ())
            document = document[key]
    elif isinstance(document, dict):
        document = _unwrapped(document, plan)
    return iter(document if isinstance(document, list) else [document])


def _unwrapped(document: Row, plan: RowsPlan) -> object:
    """An object is one row, or holds the array of rows."""
    arrays = [
        key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if not missing_columns(document, plan.columns):
        if fitting := [quoted(key, "KEY") for key in arrays if not missing_columns(document[key][0], plan.columns)]:
            raise KilnError(
                f'could be one row, or hold its rows in "{fitting[0]}". '
                f"Set rows_at: {fitting[0]}, or put [ ] around the one row."
            )
        return document
    if len(arrays) > 1:
        raise _several_arrays(arrays)
    if not arrays:
        return document
    _say_skipped([key for key in document if key != arrays[0]], arrays[0], plan)
    return document[arrays[0]]


def _rows_of_a_large_object(stream: JsonStream, path: list[str], plan: RowsPlan) -> Iterator[Any]:
    """It is past the limit for a row, so it must hold the rows: under `path`, or else in its only array of objects."""
    line, keys, found = stream.line, [], None
    for key in stream.keys():  # noqa: SIM118
        keys.append(key)
        if len(path) > 1 and key == path[0] and stream.peek() == "{":
            found = key
            yield from _rows_of_a_large_object(stream, path[1:], plan)
        elif stream.peek() == "[" and path in ([], [key]):
            elements = stream.elements()
            if isinstance(first := next(elements, None), dict):
                if found is not None:
                    raise _several_arrays([found, key])
                found = key
                yield from chain([first], elements)
            deque(elements, maxlen=0)  # the rest of an array that holds no rows
        else:
            stream.skip()
    if found is None:
        raise _no_such_key(path[0], keys) if path else KilnError(f"line {line} {TOO_LARGE}")
    if not plan.reading.rows_at:
        _say_skipped([key for key in keys if key != found], found, plan)


def _no_such_key(key: str, keys: Iterable[str]) -> KilnError:
    return KilnError(f'has no "{key}" for rows_at. {quoted(nearest(key, keys), "")}')


def _several_arrays(keys: list[str]) -> KilnError:
    return KilnError(f"holds several arrays ({quoted(', '.join(keys))}). Set rows_at to the one with the rows.")


def _say_skipped(keys: list[str], array: str, plan: RowsPlan) -> None:
    if keys := [key for key in keys if key != "version"]:
        warn(
            f"{plan.origin.key}: only the rows in {quoted(array)} are read, and not {advice.listed(keys[:10])} beside "
            "them. Set rows_at to say that this is meant."
        )


def _squad_questions(article: Row) -> Iterator[Row]:
    """A row for each question, with the columns of the Hub's copy of SQuAD."""
    try:
        for paragraph in article["paragraphs"]:
            for qa in paragraph["qas"]:
                answers = {"text": [answer["text"] for answer in qa["answers"]]}
                about = {"id": qa.get("id"), "title": article.get("title"), "context": paragraph["context"]}
                yield about | {"question": qa["question"], "answers": answers}
    except (KeyError, TypeError) as error:
        raise KilnError(f'has "paragraphs" as SQuAD files do, but not their layout ({quoted(repr(error))}).') from None
