"""Read rows from CSV, TSV and plain text files. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby, islice, product
from statistics import mode
from typing import NamedTuple, TextIO

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import MAX_ROW_CHARS, TOO_LARGE, Located, normalize_name
from tokenkiln.core.terminal import counted, quoted
from tokenkiln.data.config import RowsPlan
from tokenkiln.data.files import advise_on_columns
from tokenkiln.data.table_lines import RowShape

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
    top = list(islice(rest, _HEADER_WITHIN + (plan.reading.header_line or 0)))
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
    line = skipped + 1
    try:
        header = given.names if given else [name.strip() for name in next(reader)]
        if repeated := [name for i, name in enumerate(header) if name and name in header[:i]]:
            raise KilnError(f'line {line} names the column "{quoted(repeated[0])}" twice. Rename one of them.')
        named = max((i + 1 for i, name in enumerate(header) if name), default=0)
        names, shape = [normalize_name(name) for name in header], RowShape(named, delimiter, spaced)
        line = skipped + reader.line_num + 1
        consumed.clear()
        for cells in reader:
            if len(consumed) > 1 and not plan.reading.multiline_cells and shape.are_joined_rows(consumed):
                raise KilnError(
                    f"line {line} opens a quote that ends {counted(len(consumed) - 1, 'line')} later, but those lines "
                    'look like rows. Put each cell that has a " in quotes, and double the " inside it. '
                    f"If the cell does span lines, set {plan.origin.key}.multiline_cells: true."
                )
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

    def is_as_wide_as_rows(number: int, delimiter: str) -> bool:
        """Say whether a line has as many cells as most rows, and fills most of them."""
        with suppress(csv.Error):
            usual_width = mode([len(cells) for cells in csv.reader(top, delimiter=delimiter) if cells] or [0])
            return 1 < usual_width == len(_cells(top[number], delimiter)) < 2 * len(filled(number, delimiter))
        return False

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, bool, int, int]:
        found, width = matches(*candidate), len(filled(*candidate))
        if (
            found == 1 and not plan.reading.header_line and rows_above(*candidate)
        ):  # a row with a cell that happens to be "text"
            found = 0
        return found, plan.is_a_guess and is_as_wide_as_rows(*candidate), found > 0 or width > 1, -candidate[0], width

    key, given = plan.origin.key, plan.reading.header_line
    if given and given > len(top):
        raise KilnError(f"has only {counted(len(top), 'line')}, so {key}.header_line cannot be {given}.")
    number, delimiter = max(product([given - 1] if given else range(len(top)), delimiters), key=fit)
    names = filled(number, delimiter)
    if names and all(wanted) and not plan.is_a_guess and not matches(number, delimiter):
        problem, _, fix = advise_on_columns("", names, plan).partition("\n")
        raise KilnError(
            f"line {number + 1} {problem}\nIf the table has no header, name its columns in order, as in "
            f"{key}.columns: [{', '.join(plan.columns[0])}]. If its header is further down, set "
            f"{key}.header_line.\nIf this line is the header: {fix}"
        )
    shape = RowShape(len(names), delimiter, _is_spaced(top[number:], delimiter))
    if len(names) > 1:  # a spreadsheet pads a title with empty cells
        like_rows = [above for above in range(number) if len(filled(above, delimiter)) > 1 and shape.fits(top[above])]
    else:  # any line is like a row, so a title may have up to two
        like_rows = [above for above in range(number) if top[above].strip()][2:]
    if like_rows and not given:
        raise KilnError(
            f"line {like_rows[0] + 1} looks like a row, but stands above the header in line {number + 1}. Move the "
            f"header to the top or, to skip the lines above it, set {key}.header_line: {number + 1}."
        )
    return number, delimiter
