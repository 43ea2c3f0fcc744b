"""Read the rows of a source or a task: open each file, pick its reader, and check each row's columns and size."""

import codecs
import dataclasses
import io
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TextIO, cast

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.hub import hub_errors
from tokenkiln.core.json_values import (
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    Located,
    Row,
    cell,
    find_column,
    missing_columns,
    serialize,
    too_deep,
)
from tokenkiln.core.terminal import quoted
from tokenkiln.data import synthetic
from tokenkiln.data.config import RowsPlan
from tokenkiln.data.files import (
    DECOMPRESSION_ERRORS,
    advise_on_columns,
    advise_on_encoding,
    decompressed,
    file_type,
    files_with_rows,
    is_archive,
)
from tokenkiln.data.filters import nested_keys
from tokenkiln.data.hub_files import Opener, hub_files
from tokenkiln.data.json_files import read_json, read_jsonl
from tokenkiln.data.text_files import Header, read_table, read_text

_DAMAGED = "cannot be decompressed, so it is damaged or cut short"


@dataclass(frozen=True, slots=True)
class ReadRow:
    """A row, where it was found, and its line for rows.jsonl."""

    file: str
    place: str  # such as "line 7"
    row: Row
    json: bytes


def read_rows(plan: RowsPlan, ctx: RunContext, for_training: bool) -> Generator[ReadRow, None, None]:
    """Yield the plan's rows in order. `for_training` chooses between the two disjoint sets of synthetic puzzles."""
    origin, count = plan.origin, 0
    # Columns that no row has had so far, each with the setting that names it.
    unseen = dict.fromkeys(plan.in_where, "where") | dict.fromkeys(plan.in_teacher_only, "teacher_only.system")
    unseen |= {name: f"fields.{key}" for key, name in plan.renamed.items()}
    columns: dict[str, None] = {}
    unseen_keys = set(plan.keys_in_where)
    with hub_errors(origin.key, origin.repo) if origin.repo else nullcontext():
        for name, rows in _files(plan, ctx, for_training):
            before = count
            try:
                with closing(rows):
                    for place, row in rows:
                        yield (read := _checked(name, place, row, plan))
                        count += 1
                        if unseen and not read.row.keys() <= columns.keys():
                            columns |= dict.fromkeys(read.row)
                            unseen = {name: key for name, key in unseen.items() if not find_column(read.row, name)}
                        if unseen_keys:
                            unseen_keys -= set(nested_keys([cell(read.row, name) for name in plan.in_where]))
                        if count == plan.reading.limit:
                            break
            except UnicodeError:
                raise KilnError(
                    f"{origin.key}: {name} {advise_on_encoding(name, plan, after_others=before > 0)}"
                ) from None
            except KilnError as error:
                raise KilnError(f"{origin.key}: {name} {error}") from None
            if count == plan.reading.limit:
                break
    if origin.files:
        ctx.locate(origin)  # a file edited while it was read must not be filed under its old hash
    if count == 0:
        raise KilnError(f"{origin.key}: there are no rows in {origin.repo or ', '.join(origin.files)}.")
    if unseen:
        column, setting = next(iter(unseen.items()))
        hint = quoted(nearest(column, columns), "")
        raise KilnError(f'{origin.key}.{setting}: no row has a column "{column}". {hint}')
    if unseen_keys:
        name = min(unseen_keys)
        is_method = any(callable(getattr(kind, name, None)) for kind in (str, list, dict))
        raise KilnError(
            f'{origin.key}.where: no row has a key "{quoted(name)}" inside {", ".join(plan.in_where)}. '
            + (
                f"`{name}` is a method, so write `{name}()`: it needs its brackets."
                if is_method
                else "Check its spelling."
            )
        )


def _files(plan: RowsPlan, ctx: RunContext, for_training: bool) -> Iterator[tuple[str, Generator[Located, None, None]]]:
    if plan.reading.synthetic:
        rows = synthetic.generate(plan.reading.synthetic, for_training)
        yield "synthetic", ((f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    header = Header(plan.reading.columns, 0) if plan.reading.columns else None
    if plan.origin.repo:
        openers, card = hub_files(plan)
        plan, header = dataclasses.replace(plan, reading=card.applied_to(plan.reading)), header or card.header
    else:
        folder = ctx.locate(plan.origin)
        openers = {name: partial(_open_local, folder / name) for name in plan.origin.files}
    for name, opener in openers.items():
        members = _members(name, opener, plan) if is_archive(name) else [(name, opener)]
        for member, open_member in members:
            yield member, _read_file(member, open_member, plan, header)


def _members(name: str, opener: Opener, plan: RowsPlan) -> Iterator[tuple[str, Opener]]:
    """Yield the name of each data file in a zip archive, and a function that opens it."""
    try:
        with opener() as file, zipfile.ZipFile(file) as archive:
            entries = {entry.filename: entry for entry in archive.infolist() if not entry.is_dir()}
            for member in files_with_rows(
                plan.origin.key, name, sorted(entries), archive.open, plan.reading, plan.columns
            ):
                if entries[member].flag_bits & 1:
                    raise KilnError(f"{name} has a password. Unpack it first.")
                yield f"{name}/{member}", partial(archive.open, entries[member])
    except KilnError as error:
        raise KilnError(f"{plan.origin.key}: {error}") from None
    except zipfile.BadZipFile as error:
        raise KilnError(f"{plan.origin.key}: {name} {_DAMAGED}: {error}") from None


def _open_local(path: Path) -> IO[bytes]:
    return path.open("rb")


def _read_file(name: str, opener: Opener, plan: RowsPlan, header: Header | None) -> Generator[Located, None, None]:
    kind, encoding = file_type(name, plan.reading), plan.reading.encoding
    if kind is None:
        raise KilnError("is of no known kind. Set file_type.")
    if plan.reading.columns and kind not in ("csv", "tsv"):
        raise KilnError(f"is read as {kind}, and columns is for a table with no header. Remove it, or set file_type.")
    try:
        with opener() as packed:
            file = decompressed(name, packed)
            readers: dict[str, Callable[[TextIO, RowsPlan], Iterator[Located]]] = {
                "json": read_json,
                "jsonl": read_jsonl,
                "csv": partial(read_table, given=header),
                "tsv": partial(read_table, usual="\t", given=header),
                "txt": read_text,
            }
            if kind in readers:
                codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                yield from readers[kind](_as_text(file, codec), plan)
            else:
                from tokenkiln.data.arrow_files import read_columnar

                with nullcontext(file) if file is packed else tempfile.TemporaryFile() as seekable:
                    if seekable is not file:
                        shutil.copyfileobj(file, seekable)
                        seekable.seek(0)
                    yield from read_columnar(seekable, kind)
    except (*DECOMPRESSION_ERRORS, zipfile.BadZipFile) as error:
        raise KilnError(f"{_DAMAGED}: {quoted(error)}") from None
    except NotImplementedError as error:  # a zip archive's rarer methods, such as Deflate64
        raise KilnError(f"cannot be decompressed: {error}. Unpack it first.") from None
    except OSError as error:
        if name.lower().endswith(".bz2") and error.args == ("Invalid data stream",):  # bz2 has no exception of its own
            raise KilnError(f"{_DAMAGED}: {error}") from None
        raise


def _as_text(file: IO[bytes], codec: str) -> TextIO:
    buffered = io.BufferedReader(cast(io.RawIOBase, file))
    # UTF-16 decodes as UTF-8 or cp1252 without an error, with a NUL beside each letter.
    if b"\0" in buffered.peek(100)[:100] and b"\0" not in "a".encode(codec):
        raise UnicodeError
    return io.TextIOWrapper(buffered, encoding=codec)


def _checked(name: str, place: str, row: object, plan: RowsPlan) -> ReadRow:
    if not isinstance(row, dict):
        raise KilnError(f"{place} is not an object with named fields.")
    if not plan.is_a_guess and missing_columns(row, plan.columns):
        raise KilnError(f"{place} {advise_on_columns(name, list(row), plan)}")
    if too_deep(row):
        raise KilnError(f"{place} {TOO_DEEP}")
    line = serialize(row)
    if len(line) > MAX_ROW_CHARS and len(line.decode()) > MAX_ROW_CHARS:
        raise KilnError(f"{place} {TOO_LARGE}")
    return ReadRow(name, place, row, line)
