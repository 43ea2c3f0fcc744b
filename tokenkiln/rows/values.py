"""JSON values that keep their spelling, the limits on a row, and columns looked up as people type them."""

import json
import re
import uuid
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec
import orjson

from tokenkiln.util.errors import KilnError
from tokenkiln.util.text import quoted

MAX_ROW_CHARS = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"is larger than the limit of {MAX_ROW_CHARS:,} characters for a row. Split it."
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit."

_MINUS_ZERO = re.compile(rb"-0(?![0-9.eE])")
_NUMBER_TAG = uuid.uuid4().hex  # so that no text of a user's holds it
_TAGGED_NUMBER = re.compile(f'"{_NUMBER_TAG}([^"]*)"')

Row = dict[str, Any]
Located = tuple[str, object]  # where in a file, such as "line 7", and what stands there


class Number(float):
    """A JSON number that remembers how it was written: 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


EXACT = json.JSONDecoder(
    parse_float=Number,
    parse_int=lambda text: Number(text) if text == "-0" else int(text),
    parse_constant=lambda name: None if name == "NaN" else Number(name),  # pandas writes NaN for an empty cell
)


_QUICK = msgspec.json.Decoder(float_hook=Number)


def parse(line: str | bytes) -> Any:
    data = line if isinstance(line, bytes) else line.encode(errors="surrogatepass")
    if not _MINUS_ZERO.search(data):  # which the quick parser would turn into 0
        try:
            return _QUICK.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            pass  # it refuses NaN and lone surrogates, and the standard parser words real errors better
    return EXACT.decode(line if isinstance(line, str) else line.decode())


def serialize(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # a Number, a very large integer or a lone surrogate
        if isinstance(value, dict):
            return b"{%b}" % b",".join(serialize(str(key)) + b":" + serialize(item) for key, item in value.items())
        if isinstance(value, list):
            return b"[%b]" % b",".join(map(serialize, value))
        return (value.text if isinstance(value, Number) else json.dumps(value)).encode()


def to_json_text(value: object, **options: Any) -> str:
    """`json.dumps`, with numbers as they were written and by default without escaping letters."""
    options.setdefault("ensure_ascii", False)
    text = json.dumps(_tag_numbers(value), **options)
    return _TAGGED_NUMBER.sub(r"\1", text) if _NUMBER_TAG in text else text


def _tag_numbers(value: object) -> object:
    """`json` cannot be told how to write a float. So each one goes through as a string, and loses its quotes after."""
    if isinstance(value, dict):
        return {key: _tag_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tag_numbers(item) for item in value]
    return _NUMBER_TAG + value.text if isinstance(value, Number) else value


def too_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return room == 0 or any(too_deep(item, room - 1) for item in items if isinstance(item, dict | list))


def as_text(value: object) -> str | None:
    """A scalar as it was written. Null is empty; a list or an object is None."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict | list):
        return None
    return "" if value is None else str(value)


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return re.sub(r"[\s_\-]+", "_", name.strip()).casefold()


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column called `name`, whatever its letter case and spacing."""
    if name in columns:
        return name
    found = [column for column in columns if fold(column) == fold(name)]
    if len(found) > 1:
        raise KilnError(
            f'"{name}" could mean the column "{quoted(found[0])}" or "{quoted(found[1])}". Rename one of them.'
        )
    return found[0] if found else None


def cell(row: Row, name: str) -> Any:
    column = find_column(row, name)
    return None if column is None else row[column]


def missing_columns(columns: Iterable[str], options: list[list[str]]) -> list[str]:
    """What `columns` lacks of the option that it comes closest to."""
    if all(name in columns for name in options[0]):
        return []
    return min(([name for name in option if find_column(columns, name) is None] for option in options), key=len)


def _plain(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return {name: _plain(part) for name, part in msgspec.structs.asdict(value).items()}
    return [_plain(part) for part in value] if isinstance(value, list) else value


def to_line(record: msgspec.Struct) -> bytes:
    """Write a record as one line of JSON, in which numbers from a user's rows keep their spelling."""
    return serialize(_plain(record))
