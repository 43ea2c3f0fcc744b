"""JSON Lines, and JSON documents that hold an array of rows."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from tokenkiln.config.plans import RowsPlan
from tokenkiln.rows.text_files import lines
from tokenkiln.rows.values import EXACT, TOO_DEEP, Located, Row, missing_columns, parse
from tokenkiln.util.errors import KilnError, nearest


def _broken(error: Exception, line: int) -> KilnError:
    if isinstance(error, RecursionError):
        return KilnError(f"line {line} {TOO_DEEP}")
    if isinstance(error, json.JSONDecodeError):
        return KilnError(f"line {line} is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")
    return KilnError(f"line {line} is not valid JSON: {error}.")


def read_jsonl(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    for number, line in enumerate(lines(file), 1):
        if line.startswith("["):
            raise KilnError(f"line {number} starts an array, not a row. If the file is one array, set file_type: json.")
        if not line.isspace():
            try:
                yield f"line {number}", parse(line.rstrip("\n"))
            except (ValueError, RecursionError) as error:
                raise _broken(error, number) from None


def read_json(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    """One document, or several in a row: many tools write JSON Lines under the name .json."""
    text = file.read()
    documents = _documents(text)
    first = list(islice(documents, 2))
    if len(first) == 1:
        yield from ((f"row {i}", row) for i, row in enumerate(_rows(first[0][1], plan), 1))
    else:
        yield from chain(first, documents)


def _documents(text: str) -> Iterator[Located]:
    line, counted, position = 1, 0, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, position), position
        try:
            document, position = EXACT.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _broken(error, getattr(error, "lineno", line)) from None
        yield f"line {line}", document


def _rows(document: Any, plan: RowsPlan) -> Iterator[Any]:
    if plan.reading.rows_at:
        for key in plan.reading.rows_at.split("."):
            if not isinstance(document, dict) or key not in document:
                keys = document if isinstance(document, dict) else ()
                raise KilnError(f'has no "{key}" for rows_at. {nearest(key, keys)}')
            document = document[key]
    elif isinstance(document, dict):
        document = _unwrapped(document, plan)
    for row in document if isinstance(document, list) else [document]:
        if isinstance(row, dict) and "paragraphs" in row and missing_columns(row, plan.columns):
            yield from _squad_questions(row)
        else:
            yield row


def _unwrapped(document: Row, plan: RowsPlan) -> object:
    """An object is one row, or holds the array of rows."""
    arrays = [
        key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if not missing_columns(document, plan.columns):
        if fitting := [key for key in arrays if not missing_columns(document[key][0], plan.columns)]:
            raise KilnError(
                f'could be one row, or hold its rows in "{fitting[0]}". '
                f"Set rows_at: {fitting[0]}, or put [ ] around the one row."
            )
        return document
    if len(arrays) > 1:
        raise KilnError(f"holds several arrays ({', '.join(arrays)}). Set rows_at to the one with the rows.")
    return document[arrays[0]] if arrays else document


def _squad_questions(article: Row) -> Iterator[Row]:
    """A row for each question, with the columns of the Hub's copy of SQuAD."""
    try:
        for paragraph in article["paragraphs"]:
            for qa in paragraph["qas"]:
                answers = {"text": [answer["text"] for answer in qa["answers"]]}
                about = {"id": qa.get("id"), "title": article.get("title"), "context": paragraph["context"]}
                yield about | {"question": qa["question"], "answers": answers}
    except (KeyError, TypeError) as error:
        raise KilnError(f'has "paragraphs" as SQuAD files do, but not their layout ({error!r}).') from None
