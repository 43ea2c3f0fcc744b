"""Which files a path means, and what kind each one is."""

import glob
import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tokenkiln.config.schema import Reading
from tokenkiln.rows import compression
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.terminal import warn

_TYPES = {name: name for name in ("json", "jsonl", "csv", "tsv", "parquet", "arrow", "txt")}  # by a file's ending
_TYPES |= {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "feather": "arrow", "text": "txt", "md": "txt"}
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_NAMES_SHOWN = 10
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)


def uncompressed(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_suffix("") if path.suffix.lower() in compression.OPENERS else path


def file_type(name: str, reading: Reading) -> str | None:
    return reading.file_type or _TYPES.get(uncompressed(name).suffix.lower()[1:])


def is_archive(name: str) -> bool:
    return name.lower().endswith(".zip")


def files_with_rows(key: str, holder: str, names: list[str], reading: Reading) -> list[str]:
    """Of the files in a folder or an archive, those to read. The user is told of the others, unless they are hidden."""
    chosen: list[str] = []
    skipped: list[str] = []
    for name in names:
        path = PurePosixPath(name)
        if any(part.startswith((".", "__MACOSX")) for part in path.parts):
            continue
        readable = file_type(name, reading) and not (is_archive(name) or path.suffix.lower() in _SPREADSHEETS)
        (chosen if readable and not _ABOUT_THE_DATA.match(path.name) else skipped).append(name)
    listed = ", ".join(skipped[:_NAMES_SHOWN])
    if len(skipped) > _NAMES_SHOWN:
        listed += f" and {len(skipped) - _NAMES_SHOWN:,} more"
    ending = PurePosixPath(skipped[0]).suffix if skipped else ""
    advice = (
        "To read such files, unpack it."
        if is_archive(holder)
        else f'To read such files, match them as in "{holder}/*{ending}".'
    )
    if not chosen:
        raise KilnError(
            f"{holder} holds no file of a known kind" + (f" (it has: {listed}). {advice}" if skipped else ".")
        )
    if skipped:
        warn(f"{key}: skipped in {holder}, as no rows or of no known kind: {listed}. {advice}")
    return chosen


def list_files(
    path: Path, key: str, reading: Reading, is_output: Callable[[Path, Path], bool]
) -> tuple[Path, list[Path]]:
    """A folder, and the data files under it in reading order. `is_output(file, folder)` leaves a match out."""
    if (path / "dataset_dict.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        split = reading.split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise KilnError(f'{path} has no split "{split}". Set split. {nearest(split, splits)}')
        return path, _saved_to_disk(path / split)
    if reading.split and path.exists():
        raise KilnError(f"split applies to Hub data sets and saved DatasetDicts, and {path.name} is neither.")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return path, _saved_to_disk(path)
    if path.is_file():
        folder, files = path.parent, [path]
    elif path.is_dir():
        names = [file.relative_to(path).as_posix() for file in _matching(path, "**/*") if not is_output(file, path)]
        folder, files = path, [path / name for name in files_with_rows(key, path.name, names, reading)]
    else:
        folder = next(parent for parent in path.parents if parent.is_dir() or not glob.has_magic(str(parent)))
        files = [file for file in _matching(folder, str(path.relative_to(folder))) if not is_output(file, folder)]
    for file in files:
        if uncompressed(file.name).suffix.lower() in (".tar", ".tgz"):
            raise KilnError(f"{file.name} is a tar archive, which is not read. Unpack it, and name its files.")
        if uncompressed(file.name).suffix.lower() in _SPREADSHEETS:
            raise KilnError(f'{file.name} is a spreadsheet. Save its sheet as "CSV UTF-8", and name that file.')
        if not (file_type(file.name, reading) or is_archive(file.name)):
            raise KilnError(
                f"{file.name} is of no known kind. Set file_type to one of {', '.join(sorted(set(_TYPES.values())))}."
            )
    return folder, files


def _saved_to_disk(folder: Path) -> list[Path]:
    return [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]


def _matching(folder: Path, pattern: str) -> list[Path]:
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    return [folder / name for name in names if (folder / name).is_file()]
