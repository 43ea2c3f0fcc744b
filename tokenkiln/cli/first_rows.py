"""Read a file's first rows for `tokenkiln inspect`, and find the keys that reading it needs."""

import dataclasses
import glob
import re
from contextlib import closing, suppress
from pathlib import Path

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import Row
from tokenkiln.core.settings import Options
from tokenkiln.core.terminal import muted, warn
from tokenkiln.data.config import RowsConfig
from tokenkiln.data.files import file_type, plan_rows
from tokenkiln.data.guessing import KNOWN_COLUMNS, looks_like_a_row
from tokenkiln.data.reader import read_rows
from tokenkiln.pipeline.standalone import Standalone
from tokenkiln.preparation.config import SourceConfig

_MOST_ROWS, _MOST_BYTES = 300, 2**18
_KEY_TO_SET = re.compile(r"set (?:sources\.\w+\.)?(file_type|header_line): (json|\d+)\b")
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}


@dataclasses.dataclass(frozen=True)
class FirstRows:
    """A file's first rows, and the keys with which they were read."""

    keys: Options
    rows: list[Row]
    is_whole: bool
    kind: str | None  # the last file's type
    files: list[str]  # all that a local path names
    files_read: int


def first_rows(standalone: Standalone, name: str, given: Options) -> FirstRows:
    """Read a few rows, and read them again with each key that they turn out to need."""
    try:
        first = _read(standalone, name, given)
    except KilnError as error:
        if not (advice := _KEY_TO_SET.search(str(error))):
            raise
        warn(f"{error} The entry below has that key.")
        first = _read(standalone, name, given | {advice[1]: int(advice[2]) if advice[2].isdigit() else advice[2]})
    if path := _training_files(first):
        warn("the folder has several splits, so the entry names only the training files.")
    with muted():  # what reading warns of has been printed once
        if path:
            first = _read(standalone, name, first.keys | {"path": path})
        if first.kind == "txt" and "sample_by" not in given:
            first = _in_whole_texts(standalone, name, first)
        is_table = first.kind in ("csv", "tsv")
        if is_table and not first.keys.keys() & {"columns", "header_line"} and looks_like_a_row(list(first.rows[0])):
            names = [f"column_{number}" for number in range(1, len(first.rows[0]) + 1)]
            first = _read(standalone, name, first.keys | {"columns": names})
    return first


def _training_files(first: FirstRows) -> str | None:
    """Return a path for the training split alone, if a folder has a held-out one beside it."""
    words = {file: set(re.findall(r"[a-z]+", file.lower())) for file in first.files}
    training = [file for file in first.files if "train" in words[file]]
    if not training or not any(own & _HELD_OUT for file, own in words.items() if file not in training):
        return None
    if glob.has_magic(folder := first.keys["path"]):
        return None
    if len(training) == 1:
        return str(Path(folder, training[0]))
    # The word is in the files' names, or in those of their folders.
    if [file for file in first.files if "train" in Path(file).name] == training:
        return str(Path(folder, "**/*train*"))
    if [file for file in first.files if "train" in Path(file).parts[:-1]] == training:
        return str(Path(folder, "**/train/**/*"))
    raise KilnError(f"{folder} has several splits. Give a glob for its training files alone, in quotes.")


def _in_whole_texts(standalone: Standalone, name: str, by_line: FirstRows) -> FirstRows:
    """Read Markdown and a folder of short texts by the file, and text with blank lines by the paragraph."""
    is_markdown = any(file.lower().endswith(".md") for file in by_line.files)
    with suppress(KilnError):  # such as a paragraph that is too large
        if is_markdown or by_line.files_read > 1:
            return _read(standalone, name, by_line.keys | {"sample_by": "document"})
        by_paragraph = _read(standalone, name, by_line.keys | {"sample_by": "paragraph"})
        has_blank_lines = len(by_paragraph.rows) > by_paragraph.files_read
        if has_blank_lines and any("\n" in row["text"].strip() for row in by_paragraph.rows):
            return by_paragraph
    return by_line


def _read(standalone: Standalone, name: str, keys: Options) -> FirstRows:
    known = {part.name for part in dataclasses.fields(RowsConfig)}
    reading = {key: value for key, value in keys.items() if key in known}
    rows, size, files, is_whole = list[Row](), 0, set[str](), True
    # The limit lets a file on the Hub be read without downloading it all.
    with standalone.planning(name, {"format": "text", "limit": _MOST_ROWS + 1} | reading) as planning:
        source = planning.entries("sources", SourceConfig)[name]
        plan = plan_rows(f"sources.{name}", source, [[column] for column in KNOWN_COLUMNS], {}, planning)
        with closing(read_rows(dataclasses.replace(plan, is_a_guess=True), planning.run_context, True)) as found:
            for read in found:
                if len(rows) == _MOST_ROWS or size > _MOST_BYTES:
                    is_whole = False
                    break
                rows.append(read.row)
                files.add(read.file)
                size += len(read.json)
    return FirstRows(keys, rows, is_whole, file_type(read.file, source), list(plan.origin.files), len(files))
