"""The quick way through local JSON Lines: many rows at once, giving the very lines that `read_rows` gives.

It words no faults. At the first it gives up, and `read_rows` starts again and finds it.
"""

import codecs
import re
from collections.abc import Iterator
from typing import IO

import msgspec

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import RowsPlan
from tokenkiln.rows import compression
from tokenkiln.rows.listing import file_type, is_archive
from tokenkiln.rows.values import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    Row,
    find_column,
    missing_columns,
    parse,
    serialize,
    too_deep,
)
from tokenkiln.util.errors import KilnError

_BLOCK_BYTES = 2**17
_LONG_LINE = 1000
_MINUS_ZERO = re.compile(rb"-0(?<=[:,\[\s]-0)[\s,\]}]")  # which would lose its sign
_NO_BRACKETS = bytes(code for code in range(256) if code not in b"[{\r\n")
_DECODER = msgspec.json.Decoder(dict, float_hook=lambda text: msgspec.Raw(text.encode()))  # 1.10 keeps its spelling
_ENCODER = msgspec.json.Encoder()


class Unusual(Exception):
    """These files need `read_rows`."""


def read_blocks(plan: RowsPlan, site: Site) -> Iterator[tuple[str, int, bytes]]:
    """A file's name, a number of rows, and their lines."""
    names, reading = list(plan.origin.files), plan.reading
    are_lines = names and all(not is_archive(name) and file_type(name, reading) == "jsonl" for name in names)
    if not are_lines or codecs.lookup(reading.encoding).name != "utf-8":
        raise Unusual
    if reading.limit or reading.columns or plan.keys_in_where:
        raise Unusual
    folder, unseen, is_empty = site.locate(plan.origin), {*plan.in_where, *plan.renamed.values()}, True
    try:
        for name in names:
            with (folder / name).open("rb") as file:
                for rows, lines in _blocks(compression.decompressed(name, file)):
                    for columns in set(map(tuple, rows)):
                        if missing_columns(columns, plan.columns):
                            raise Unusual
                        unseen = {column for column in unseen if not find_column(columns, column)}
                    is_empty = False
                    yield name, len(rows), lines
    except (*compression.ERRORS, OSError, ValueError, RecursionError, KilnError):
        raise Unusual from None
    if unseen or is_empty:
        raise Unusual
    site.locate(plan.origin)  # a file edited while it was read must not be filed under its old hash


def _blocks(file: IO[bytes]) -> Iterator[tuple[list[Row], bytes]]:
    while block := file.read(_BLOCK_BYTES) + file.readline(MAX_ROW_CHARS // 2):
        if len(block) >= MAX_ROW_CHARS // 2:
            raise Unusual
        rows, lines = _read(block)
        # A line's depth is at most the number of its brackets. For short lines, counting those is the quicker test.
        is_short = len(block) < _LONG_LINE * len(rows)
        may_be_deep = not is_short or max(map(len, block.translate(None, _NO_BRACKETS).splitlines())) > MAX_DEPTH
        if may_be_deep and any(map(too_deep, rows)):
            raise Unusual
        if rows:
            yield rows, lines


def _read(block: bytes) -> tuple[list[Row], bytes]:
    lines = block.splitlines()
    if not _MINUS_ZERO.search(block):
        try:
            rows = list(map(_DECODER.decode, lines))
            return rows, _ENCODER.encode_lines(rows)
        except msgspec.DecodeError:
            pass  # an empty line, a BOM or NaN, which `parse` takes
    rows = [parse(text) for line in lines if (text := line.removeprefix(codecs.BOM_UTF8)).strip()]
    if not all(isinstance(row, dict) for row in rows):
        raise Unusual
    return rows, b"".join(serialize(row) + b"\n" for row in rows)
