"""The keys that say where the rows of a training source or an evaluation task are and how to read them.

docs/params.md explains each key.
"""

import codecs
from dataclasses import dataclass, field
from typing import Annotated, Literal

from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.pins import Pinned
from tokenkiln.core.settings import Choice, Count, Many, Natural, Origin, Range, Settings, require_one_origin

FileType = Choice[Literal["json", "jsonl", "csv", "tsv", "parquet", "arrow", "txt"]]


@dataclass(frozen=True, kw_only=True)
class SyntheticConfig(Settings):
    """The keys under `synthetic`, which makes up puzzles in place of reading a file."""

    n: Annotated[int, Range(1, 10_000_000)] = 200
    families: Many[Choice[Literal["sum", "reverse", "sort", "chain"]]] = field(
        default_factory=lambda: ["sum", "reverse", "sort", "chain"]
    )
    templates: Many[Choice[Literal["terse", "question", "command"]]] = field(
        default_factory=lambda: ["terse", "question", "command"]
    )
    depths: Many[Annotated[int, Range(1, 20)]] = field(default_factory=lambda: [1, 2, 3])
    seed: Natural = 0


@dataclass(frozen=True, kw_only=True)
class ReadingConfig(Settings):
    """The keys that say how to read rows from files."""

    name: str | None = None  # the subset of a Hub data set
    split: str | None = None
    limit: Count | None = None
    file_type: FileType | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    columns: Many[str] = field(default_factory=list)  # names for the columns of a table that has no header
    header_line: Count | None = None  # counted from 1. The lines above it are skipped
    multiline_cells: bool = False  # a quoted cell may span lines even if those look like rows
    rows_at: str | None = None  # a dotted path to the rows in a JSON object
    sample_by: Choice[Literal["line", "paragraph", "document"]] = "line"  # what makes one row in plain text
    synthetic: SyntheticConfig | None = None


@dataclass(frozen=True, kw_only=True)
class RowsConfig(Origin, ReadingConfig):
    """The keys that sources and tasks share: where their rows are, and how to read them."""


@dataclass(frozen=True)
class RowsPlan:
    """The pinned files to read rows from, how to read them, and the columns that the rows must have."""

    origin: Pinned
    reading: ReadingConfig
    columns: list[list[str]]  # a row must have every column of one of these lists
    renamed: dict[str, str] = field(default_factory=dict)  # a field → its column, which some row must have
    in_where: list[str] = field(default_factory=list)  # the columns that the `where` filter reads
    keys_in_where: list[str] = field(default_factory=list)  # the nested keys that it reads in them
    in_teacher_only: list[str] = field(default_factory=list)  # the columns that `teacher_only.system` reads
    is_a_guess: bool = False  # `columns` only help to find the rows, which need not have them


def validate_rows(key: str, rows: RowsConfig) -> None:
    """Raise an error if the keys for reading rows are invalid or contradict each other."""
    require_one_origin(key, rows, "repo", "path", "synthetic")
    try:
        codecs.lookup(rows.encoding)
    except LookupError:
        common = ["utf-8", "utf-16", "cp1252", "latin-1", "shift_jis", "gb18030"]
        raise KilnError(f'{key}.encoding: "{rows.encoding}" is not known. {nearest(rows.encoding, common)}') from None
    if rows.delimiter is not None and len(rows.delimiter) != 1:
        raise KilnError(f'{key}.delimiter: must be one character, such as ";" or "\\t" in double quotes.')
    if len(set(rows.columns)) < len(rows.columns):
        raise KilnError(f"{key}.columns: a name appears twice.")
    if rows.columns and rows.header_line:
        raise KilnError(f"{key}: columns is for a table with no header, so remove that key or header_line.")
    if rows.name and not rows.repo:
        raise KilnError(f"{key}.name: names a subset of a Hub data set, so it applies only with repo.")
    if (made := rows.synthetic) and not (made.families and made.templates and made.depths):
        raise KilnError(f"{key}.synthetic: families, templates and depths each need at least one entry.")
