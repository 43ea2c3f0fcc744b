"""Read rows from CSV, TSV and plain text files. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, groupby, islice, product
from typing import NamedTuple, TextIO

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import MAX_ROW_CHARS, TOO_LARGE, Located, normalize_name
from tokenkiln.core.terminal import quoted, warn
from tokenkiln.data.config import RowsPlan
from tokenkiln.data.files import advise_on_columns

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
_LONGEST_NAME = 200


class Header(NamedTuple):
    """The columns of a table that does not name them itself."""

    names: list[str]
    lines_above_rows: int


def lines(file: TextIO) -> Iterator[str]:
    """Yield a file's lines, and raise an error for a line that is past the limit for a row."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise KilnError(f"line {number} {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # files that were joined keep a BOM each


def read_text(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    """Yield a row for each line, for each paragraph or for the whole file, as `sample_by` says."""
    if plan.reading.sample_by == "document":
        yield "line 1", {"text": file.read(MAX_ROW_CHARS + 1)}
        return
    for blank, run in groupby(enumerate(lines(file), 1), key=lambda numbered: numbered[1].isspace()):
        if blank:
            continue
        if plan.reading.sample_by == "paragraph":
            first, paragraph = 0, io.StringIO()
            for number, line in run:
                first = first or number
                paragraph.write(line)
                if paragraph.tell() > MAX_ROW_CHARS:
                    raise KilnError(f"line {first} starts a paragraph that {TOO_LARGE}")
            yield f"line {first}", {"text": paragraph.getvalue().removesuffix("\n")}
        else:
            for number, line in run:
                yield f"line {number}", {"text": line.removesuffix("\n")}


def read_table(file: TextIO, plan: RowsPlan, usual: str = ",", given: Header | None = None) -> Iterator[Located]:
    """Yield each row of a table with its place. `usual` is the delimiter to try first."""
    csv.field_size_limit(MAX_ROW_CHARS)
    rest = lines(file)
    top = list(islice(rest, _HEADER_WITHIN))
    if not top:
        return
    if given:
        skipped, spaced = given.lines_above_rows, False
        delimiter = plan.reading.delimiter or _delimiter_for(top[skipped:], len(given.names), usual)
    else:
        skipped, delimiter = _find_header(top, plan, usual)
        spaced = _is_spaced(top[skipped:], delimiter)
    consumed: list[str] = []  # the lines of the row that was read last

    def feed() -> Iterator[str]:
        size = 0
        for text in islice(chain(top, rest), skipped, None):
            size = size + len(text) if consumed else len(text)
            if size > 2 * MAX_ROW_CHARS:  # quoting can double a row
                raise KilnError(f"line {line} {TOO_LARGE}")
            consumed.append(text)
            yield text

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line, warned = skipped + 1, False
    try:
        header = given.names if given else [name.strip() for name in next(reader)]
        if repeated := [name for i, name in enumerate(header) if name and name in header[:i]]:
            raise KilnError(f'line {line} names the column "{quoted(repeated[0])}" twice. Rename one of them.')
        named = max((i + 1 for i, name in enumerate(header) if name), default=0)
        names = [normalize_name(name) for name in header]
        line = skipped + reader.line_num + 1
        consumed.clear()
        for cells in reader:
            if len(consumed) > 1 and all(_is_a_row(text, named, delimiter) for text in consumed):
                problem = (
                    f"line {line} opens a quote that ends {len(consumed) - 1} lines later, but each of those lines "
                    'looks like a row. Put each cell that has a " in quotes, and double the " inside it.'
                )
                if delimiter == "\t":
                    raise KilnError(f"{problem} If the cell does span lines, save the file as JSON Lines.")
                if len(consumed) > 2 and not warned:  # prose has commas too, so here it may well be one cell
                    warned = True
                    warn(f"{plan.origin.key}: {problem} It is read as one cell.")
            consumed.clear()
            if any(value.strip() for value in cells[named:]) or (len(cells) < named and "".join(cells).strip()):
                raise KilnError(
                    f"line {line} has {len(cells)} cells, but {'columns' if given else 'the header'} has {named}. "
                    f"Quote cells that hold {delimiter!r} or a line break, and remove lines that are not rows."
                )
            if "".join(cells).strip() and not _repeats_header(cells, names, line):
                yield f"line {line}", {name: value for name, value in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = (
            f'cannot be read as a table: {error}. A cell that starts with " must end with one, and double those inside.'
        )
        raise KilnError(f"line {line} {TOO_LARGE if 'field limit' in str(error) else problem}") from None


def _is_a_row(line: str, columns: int, delimiter: str) -> bool:
    """Say whether a line has a row's number of cells. A line of tab-indented code does not count."""
    return columns > 1 and line.count(delimiter) == columns - 1 and not line.startswith(delimiter)


def _repeats_header(cells: list[str], names: list[str], line: int) -> bool:
    """Say whether a row is the header again, as it is where several files were joined."""
    if len(cells[0]) > _LONGEST_NAME or sorted(
        found := [normalize_name(value[:_LONGEST_NAME]) for value in cells]
    ) != sorted(names):
        return False
    if found != names:
        raise KilnError(f"line {line} repeats the header with its columns in another order. Split the file there.")
    return True


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _delimiter_for(top: list[str], columns: int, usual: str) -> str:
    """Return the first delimiter that gives the first row of a table with no header this many cells."""
    for delimiter in usual + _DELIMITERS:
        rows = (cells for cells in csv.reader(top, delimiter=delimiter) if "".join(cells).strip())
        if len(next(rows, [])) == columns:
            return delimiter
    return usual


def _is_spaced(top: list[str], delimiter: str) -> bool:
    """Say whether the header and the first row have a space after each delimiter, which is then no part of a cell."""
    columns = top[0].count(delimiter)
    first_two = [line for line in top if line.strip()][:2]
    return columns > 0 and all(line.count(f"{delimiter} ") >= columns for line in first_two)


def _find_header(top: list[str], plan: RowsPlan, usual: str) -> tuple[int, str]:
    """Return the header's line, counted from 0, and its delimiter. Any lines above the header are a title.

    Each of the top lines is tried with each delimiter. The pair that names the most wanted columns wins. Among
    equals, a line that looks like a table goes before one that does not, then the earliest, then the widest.
    """
    wanted = [set(map(normalize_name, option)) for option in plan.columns]
    declared = re.fullmatch(r"sep=(.)\n", top[0])  # Excel's hint
    delimiters = plan.reading.delimiter or (declared[1] if declared else usual + _DELIMITERS)

    def filled(number: int, delimiter: str) -> list[str]:
        return [value.strip() for value in _cells(top[number], delimiter) if value.strip()]

    def matches(number: int, delimiter: str) -> int:
        return max(len(option & set(map(normalize_name, filled(number, delimiter)))) for option in wanted)

    def rows_above(number: int, delimiter: str) -> int:
        """Lines that are as wide as this one. In a table of one column a title is, so one of them is let pass."""
        width = len(filled(number, delimiter))
        as_wide = sum(len(filled(above, delimiter)) >= width for above in range(number))
        return as_wide if width > 1 else max(as_wide - 1, 0)

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        found, width = matches(*candidate), len(filled(*candidate))
        if found == 1 and rows_above(*candidate):  # a row with a cell that happens to be "text"
            found = 0
        return found, found > 0 or width > 1, -candidate[0], width

    number, delimiter = max(product(range(len(top)), delimiters), key=fit)
    key, names = plan.origin.key, filled(number, delimiter)
    if names and all(wanted) and not matches(number, delimiter):
        problem, _, fix = advise_on_columns("", names, plan).partition("\n")
        raise KilnError(
            f"line {number + 1} {problem}\nIf the table has no header, name its columns in order, as in "
            f"{key}.columns: [{', '.join(plan.columns[0])}]. If its header is further down, remove the lines above "
            f"that.\nIf this line is the header: {fix}"
        )
    if rows_above(number, delimiter):
        warn(f"{key}: the {number} lines above a header are skipped, though some look like rows.")
    return number, delimiter
