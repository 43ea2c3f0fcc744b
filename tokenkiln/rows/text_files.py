"""CSV, TSV and plain text. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple, TextIO

from tokenkiln.config.plans import RowsPlan
from tokenkiln.rows.values import MAX_ROW_CHARS, TOO_LARGE, Located, fold
from tokenkiln.util.errors import KilnError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines


class Header(NamedTuple):
    """The columns of a table that does not name them itself."""

    names: list[str]
    lines_above_rows: int


def lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise KilnError(f"line {number} {TOO_LARGE}")
        yield line


def read_text(file: TextIO, plan: RowsPlan) -> Iterator[Located]:
    if plan.reading.sample_by == "document":
        yield "line 1", {"text": file.read(MAX_ROW_CHARS + 1)}
        return
    for blank, run in groupby(enumerate(lines(file), 1), key=lambda numbered: numbered[1].isspace()):
        if blank:
            continue
        if plan.reading.sample_by == "paragraph":
            numbers, texts = zip(*run, strict=True)
            yield f"line {numbers[0]}", {"text": "".join(texts).removesuffix("\n")}
        else:
            for number, line in run:
                yield f"line {number}", {"text": line.removesuffix("\n")}


def read_table(file: TextIO, plan: RowsPlan, usual: str = ",", given: Header | None = None) -> Iterator[Located]:
    csv.field_size_limit(MAX_ROW_CHARS)
    rest = lines(file)
    top = list(islice(rest, _HEADER_WITHIN))
    if not top:
        return
    if given:
        skipped, delimiter, spaced = given.lines_above_rows, plan.reading.delimiter or usual, False
    else:
        skipped, delimiter = _find_header(top, plan, usual)
        spaced = _is_spaced(top[skipped:], delimiter)
    reader = csv.reader(
        islice(chain(top, rest), skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        header = given.names if given else [name.strip() for name in next(reader)]
        if repeated := [name for i, name in enumerate(header) if name and name in header[:i]]:
            raise KilnError(f'line {line} names the column "{repeated[0]}" twice. Rename one of them.')
        named = max((i + 1 for i, name in enumerate(header) if name), default=0)
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(value.strip() for value in cells[named:]) or (len(cells) < named and "".join(cells).strip()):
                raise KilnError(
                    f"line {line} has {len(cells)} cells, but the header has {named}. "
                    f"Quote cells that hold {delimiter!r} or a line break, and remove lines that are not rows."
                )
            if "".join(cells).strip() and [value.strip() for value in cells] != header:
                yield f"line {line}", {name: value for name, value in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = (
            f'cannot be read as a table: {error}. A cell that starts with " must end with one, and double those inside.'
        )
        raise KilnError(f"line {line} {TOO_LARGE if 'field limit' in str(error) else problem}") from None


def _is_spaced(top: list[str], delimiter: str) -> bool:
    """Whether the header and the first row have a space after each delimiter, which is then no part of a cell."""
    columns = top[0].count(delimiter)
    first_two = [line for line in top if line.strip()][:2]
    return columns > 0 and all(line.count(f"{delimiter} ") >= columns for line in first_two)


def _find_header(top: list[str], plan: RowsPlan, usual: str) -> tuple[int, str]:
    """The header's line, counted from 0, and its delimiter. Any lines above it are a title.

    Each of the top lines is tried with each delimiter. The pair that names most of the wanted columns wins. Among
    equals, a line that looks like a table goes before one that does not, then the earliest, then the widest.
    """
    wanted = [set(map(fold, option)) for option in plan.columns]
    declared = re.fullmatch(r"sep=(.)\n", top[0])  # Excel's hint
    delimiters = plan.reading.delimiter or (declared[1] if declared else usual + _DELIMITERS)

    def fit(candidate: tuple[int, str]) -> tuple[float, bool, int, int]:
        number, delimiter = candidate
        cells = {fold(value) for value in next(csv.reader([top[number]], delimiter=delimiter), []) if value.strip()}
        found = max(len(option & cells) / max(len(option), 1) for option in wanted)
        return found, found > 0 or len(cells) > 1, -number, len(cells)

    return max(((number, delimiter) for number in range(len(top)) for delimiter in delimiters), key=fit)
